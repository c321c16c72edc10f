"""Writes the frames that each node reads: the kept ones and the new ones, with a border outside the signal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.ops.parameters import Span
from onnxfit.qdq import quantization
from onnxfit.rewrite import build, lengths
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.terms import Term
from onnxfit.streaming.clock import Clock, Extent, States
from onnxfit.streaming.lengths import Length
from onnxfit.streaming.signals import Read, Repeat, Signal

# The types for which every runtime has a Where.
_SELECTABLE = families.FLOATS | {ir.DataType.INT32, ir.DataType.INT64}
_CHEAP_AND_KEEP_ZERO = ("Relu", "LeakyRelu", "PRelu", "Elu")


class _Buffer(NamedTuple):
    """A tensor's frames from position `start` on. It may be known to be zero before the signal, and behind it."""

    frames: ir.Value
    start: int
    is_zero_before: bool
    is_zero_after: bool


class Writer:
    """`chunks` has this call's frames of each streamed tensor. All the readers of a tensor share a buffer."""

    def __init__(
        self,
        editor: Editor,
        signals: Mapping[ir.Value, Signal],
        reads: Iterable[Read],
        preludes: Mapping[ir.Value, Array],
        chunk: int,
    ) -> None:
        self.editor = editor
        self.states = States(editor)
        self.chunks: dict[ir.Value, ir.Value] = {}
        self._signals = signals
        self._reads: defaultdict[ir.Value, list[Read]] = defaultdict(list)
        self._buffers: dict[ir.Value, _Buffer] = {}
        self._preludes = preludes
        delays: defaultdict[Length, list[int]] = defaultdict(lambda: [0])
        for signal in signals.values():
            delays[signal.length].append(signal.delay)
        for read in reads:
            self._reads[read.value].append(read)
            delays[signals[read.value].length].append(-_earliest(read))
        self._activations = {value: node for value in signals if (node := self._activation_of_kept(value))}
        for value, node in reversed(self._activations.items()):
            self._reads[nodes.required(node)] += self._reads[value]
        self.clock = Clock(
            editor, self.states, chunk, {length: Extent(max(d), -min(d)) for length, d in delays.items()}
        )

    def shape(self, value: ir.Value) -> list[int]:
        """Of a streamed tensor in one call."""
        signal = self._signals[value]
        fixed = [dim if isinstance(dim, int) else 0 for dim in values.known_dims(value)]
        fixed[signal.axis] = self.clock.frames(signal.length)
        return fixed

    def part(self, x: ir.Value, axis: int, frames: range) -> ir.Value:
        if frames == range(values.known_shape(x)[axis]):
            return x
        return self._on_grid(x, build.slice_(self.editor, x, {axis: Span(frames.start, frames.stop, frames.step)}))

    def read(self, read: Read) -> ir.Value:
        signal = self._signals[read.value]
        if signal.is_steady and not (read.before or read.after) and read.start == read.stop:
            return self.chunks[read.value]
        buffer = self._buffer(read.value)
        wanted = range(read.start, self.clock.frames(signal.length) + read.stop)
        if isinstance(read.border, Repeat) and (read.before or read.after):
            return self._repeated(buffer, signal, read, wanted)
        x = self.part(buffer.frames, signal.axis, range(wanted.start - buffer.start, wanted.stop - buffer.start))
        is_zero = read.border == 0
        lacks_after = read.after > 0 and not (is_zero and buffer.is_zero_after)
        if lacks_after or (read.before and not (is_zero and buffer.is_zero_before)):
            assert not isinstance(read.border, Repeat)
            return self.masked(x, signal, wanted, read.border, ends=lacks_after)
        return x

    def _is_kept(self, value: ir.Value) -> bool:
        return any(_earliest(read) < -self._signals[value].delay for read in self._reads[value])

    def _activation_of_kept(self, value: ir.Value) -> ir.Node | None:
        """In `x + conv(relu(x))`, the frames of `x` are kept anyway, so the Relu runs on those and needs no state."""
        node = value.producer()
        if node is None or nodes.op(node) not in _CHEAP_AND_KEEP_ZERO or node.inputs[0] not in self._signals:
            return None
        x = nodes.required(node)
        is_plain = all(map(values.is_constant, node.inputs[1:])) and quantization.dq_of(x) is None
        return node if is_plain and self._is_kept(value) and self._is_kept(x) else None

    def _buffer(self, value: ir.Value) -> _Buffer:
        if value not in self._buffers:
            if (node := self._activations.get(value)) is None:
                self._buffers[value] = self._new_buffer(value, self._signals[value])
            else:
                before = self._buffer(nodes.required(node))
                (frames,) = self.editor.copy(node, [before.frames, *node.inputs[1:]]).outputs
                self._buffers[value] = before._replace(frames=frames)
        return self._buffers[value]

    def _new_buffer(self, value: ir.Value, signal: Signal) -> _Buffer:
        """Zeros are put into the new frames, once for all readers, wherever it is known by then that they belong."""
        x = self.chunks[value]
        count = self.clock.frames(signal.length)
        zeroing = [read for read in self._reads[value] if read.border == 0]
        ends = any(read.after for read in zeroing) and signal.delay >= signal.length.end_delay
        starts = any(read.before for read in zeroing) and signal.delay > 0
        if starts or ends:
            x = self.masked(x, signal, range(-signal.delay, count - signal.delay), 0, ends=ends)
        start = min(-signal.delay, *map(_earliest, self._reads[value]))
        if kept := -signal.delay - start:
            shape = self.shape(value)
            shape[signal.axis] = kept
            state = self.states.new(values.dtype(x), shape)
            earlier = self._on_grid(x, self._with_prelude(state, value, range(start, -signal.delay)))
            joined = self._on_grid(x, build.concat(self.editor, [earlier, x], signal.axis))
            tail = (x, range(count - kept, count)) if kept <= count else (joined, range(count, count + kept))
            self.states.carried[state] = self.part(tail[0], signal.axis, tail[1])
            x = joined
        return _Buffer(x, start, starts or ends or signal.delay <= 0, ends)

    def _with_prelude(self, state: ir.Value, value: ir.Value, frames: range) -> ir.Value:
        """`frames` are the positions that the state holds in the first call."""
        if frames.stop <= 0:
            return state
        axis = self._signals[value].axis
        known = self._preludes[value].take(range(max(frames.start, 0), frames.stop), axis)
        initial = np.pad(known, [(max(-frames.start, 0) * (other == axis), 0) for other in range(known.ndim)])
        return _selected(Term(self.editor, state), self.clock.has_begun, initial) if initial.any() else state

    def masked(self, x: ir.Value, signal: Signal, frames: range, fill: float, *, ends: bool) -> ir.Value:
        """With `fill` before the signal, and with `ends` also behind it. `frames` are the positions that `x` holds."""
        kind = values.dtype(x)
        assert kind is not None
        units = len(values.known_dims(x)) - signal.axis - 1
        term = Term(self.editor, x)
        if fill == 0 and signal.is_finite and kind in families.FLOATS:  # a Mul takes a third of a Where's time
            return self._on_grid(x, (term * self.clock.mask(signal.length, frames, units, kind, ends)).value)
        inside = term.like(self.clock.mask(signal.length, frames, units, ir.DataType.BOOL, ends))
        chosen = _selected(term, inside, fill)
        return self._on_grid(x, chosen) if fill == 0 else chosen

    def _repeated(self, buffer: _Buffer, signal: Signal, read: Read, wanted: range) -> ir.Value:
        """Gathers frames from inside the signal for the positions outside it."""
        editor = self.editor
        at = Term(editor, editor.constant(np.array(wanted), np.int64))
        mirrors = read.border is Repeat.MIRROR
        if read.before:
            first = self.clock.first(signal.length)
            at = first + (at - first).op("Abs") if mirrors else at.like(lengths.maximum(editor, at.value, first.value))
        if read.after:
            last = self.clock.end(signal.length) - [1]
            at = last - (last - at).op("Abs") if mirrors else at.like(lengths.minimum(editor, at.value, last.value))
        held = values.known_shape(buffer.frames)[signal.axis]
        index = lengths.maximum(editor, (at - [buffer.start]).value, editor.integers([0]))
        index = lengths.minimum(editor, index, editor.integers([held - 1]))
        return self._on_grid(buffer.frames, editor.op("Gather", buffer.frames, index, axis=signal.axis))

    def _on_grid(self, like: ir.Value, x: ir.Value) -> ir.Value:
        """Frames of a quantized tensor are quantized again, which is exact, so that their reader stays in its group."""
        dq = quantization.dq_of(like)
        if dq is None or nodes.op(dq) != "DequantizeLinear" or nodes.operand(dq, 2) is None:
            return x
        if not quantization.is_per_tensor(dq) or values.dtype(dq.inputs[0]) is ir.DataType.INT32:
            return x
        return self.editor.op("DequantizeLinear", self.editor.op("QuantizeLinear", x, *dq.inputs[1:]), *dq.inputs[1:])


def _selected(term: Term, condition: Term, otherwise: float | Array) -> ir.Value:
    selectable = term if term.dtype in _SELECTABLE else term.cast(ir.DataType.FLOAT)
    return selectable.where(condition, otherwise).cast(term.dtype).value


def _earliest(read: Read) -> int:
    """A border that repeats frames reaches back from behind the signal."""
    return read.start - (2 * read.after if isinstance(read.border, Repeat) else 0)
