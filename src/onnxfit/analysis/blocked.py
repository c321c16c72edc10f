"""What float convolutions cost in ONNX Runtime's blocked layout, which holds channels in blocks of one vector.

Times are in the unit of `times`.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxfit.analysis.times import PASS, REORDER
from onnxfit.linear import LinearLayer

# A blocked convolution reads channels in multiples of this.
ALIGNMENT = 4

# For each element that a plain convolution copies, once for each tap, before its matrix product.
_UNFOLD = 11
_DEPTHWISE_TAP = 1.5
# How much slower the kernel is that reads plain channels and writes blocked ones.
_FROM_PLAIN = 1.4


@dataclass(frozen=True)
class Kernel:
    """A convolution, as far as its time goes."""

    inputs: int
    outputs: int
    taps: int = 1
    group: int = 1

    @staticmethod
    def of(conv: LinearLayer) -> Kernel:
        return Kernel(conv.inputs, conv.outputs, conv.taps, conv.group)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.group == self.inputs == self.outputs

    def plain_time(self) -> float:
        """For each position of the output."""
        return self.inputs * self.outputs * self.taps / self.group + self.unfolding_time() + PASS * self.outputs

    def unfolding_time(self) -> float:
        """The part of that which copies the window."""
        return _UNFOLD * self.inputs * self.taps if self.taps > 1 or self.group > 1 else 0


@dataclass(frozen=True)
class Machine:
    """`fewest_outputs` is how many channels it takes to keep the arithmetic units busy."""

    block: int
    fewest_outputs: int

    def padded(self, channels: int) -> int:
        return -(-channels // self.block) * self.block

    def fills_blocks(self, channels: int) -> bool:
        return channels % self.block == 0

    def writes_blocks(self, kernel: Kernel) -> bool:
        if kernel.group == 1:
            return kernel.inputs < self.block or kernel.inputs % ALIGNMENT == 0
        if kernel.is_depthwise:
            return kernel.inputs % ALIGNMENT == 0
        return self.fills_blocks(kernel.inputs // kernel.group) and self.fills_blocks(kernel.outputs // kernel.group)

    def reads_blocks(self, kernel: Kernel) -> bool:
        return self.writes_blocks(kernel) and (kernel.group > 1 or kernel.inputs >= self.block)

    def time(self, kernel: Kernel) -> float:
        """For each position of the output."""
        if not self.writes_blocks(kernel):
            return kernel.plain_time()
        written = self.padded(kernel.outputs)
        if kernel.is_depthwise:
            return written * (PASS + _DEPTHWISE_TAP * (kernel.taps - 1))
        if self.reads_blocks(kernel):
            work = kernel.taps * self.padded(kernel.inputs) / kernel.group * max(written, self.fewest_outputs)
            return max(work, PASS * written)
        return kernel.taps * kernel.inputs * max(written, self.fewest_outputs) * _FROM_PLAIN + PASS * written

    def time_among_blocks(self, kernel: Kernel) -> float:
        """With the reorders that it needs if its neighbours are blocked."""
        reordered = 0 if self.reads_blocks(kernel) else kernel.inputs
        reordered += 0 if self.writes_blocks(kernel) else kernel.outputs
        return self.time(kernel) + REORDER * reordered


AVX2 = Machine(block=8, fewest_outputs=20)
AVX512 = Machine(block=16, fewest_outputs=16)
