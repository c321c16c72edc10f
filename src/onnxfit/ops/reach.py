"""How far along an axis an op reads. Positions along the axis are called rows."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from fractions import Fraction

from onnxfit.ops.windows import Window


class Border(enum.Enum):
    """What can stand in for the rows outside the image."""

    UNREAD = enum.auto()
    ZERO = enum.auto()
    EDGE = enum.auto()
    MIRROR = enum.auto()  # rows further in, which the window does not cover
    NOTHING = enum.auto()  # only the op's own padding is right


class Direction(enum.Enum):
    DOWN = enum.auto()  # each output row reads the window
    UP = enum.auto()  # each input row writes the window


@dataclass(frozen=True)
class Reach:
    """How output rows depend on input rows."""

    window: Window = Window(1, 1, 0, 0)  # noqa: RUF009
    direction: Direction = Direction.DOWN
    border: Border = Border.UNREAD

    @property
    def upward(self) -> bool:
        return self.direction is Direction.UP

    @property
    def scale(self) -> Fraction:
        return Fraction(self.window.stride) if self.upward else Fraction(1, self.window.stride)

    def rows_read(self, written: range) -> range:
        """Not clipped to the image."""
        if not self.upward:
            return self.window.rows_read(written)
        stride = self.window.stride
        pad = self.window.pad_before
        first = -((max(self.window.size, stride) - 1 - pad - written.start) // stride)
        return range(first, (written.stop - 1 + pad) // stride + 1)

    def fewest_written(self, given: int) -> int:
        """The least that the output's length can be, for an input of this length."""
        window = self.window
        padding = window.pad_before + window.pad_after
        if self.upward:
            return (given - 1) * window.stride + window.size - padding
        return (given + padding - window.size) // window.stride + 1

    def lag(self, input_lag: int) -> int:
        """How many rows the output trails by, when the input arrives this many rows late."""
        window = self.window
        if self.upward:
            return max(0, input_lag * window.stride + window.pad_before)
        return max(0, -((window.pad_before - window.size - input_lag) // window.stride) - 1)


POINTWISE = Reach()
