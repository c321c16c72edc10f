"""Writes the nodes that know where in the signal a call is: how far it has come, and where it ends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import values
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build, lengths
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.terms import Term
from onnxfit.streaming import protocol
from onnxfit.streaming.lengths import Length

_COUNTER = ir.DataType.INT64


class States:
    """The tensors that one call hands to the next. They are zeros at first."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.carried: dict[ir.Value, ir.Value] = {}

    def new(self, kind: ir.DataType | None, shape: Sequence[int]) -> ir.Value:
        assert kind is not None
        return self._editor.add_input(self._editor.model.graph, "carried", ir.TensorType(kind), tuple(shape))

    def advanced(self, step: Callable[[Term], Term]) -> tuple[Term, Term]:
        """A counter before and after this call."""
        before = Term(self._editor, self.new(_COUNTER, [1]))
        after = step(before)
        self.carried[before.value] = after.value
        return before, after


class Extent(NamedTuple):
    """How many frames before a call's own, and after them, the tensors of one length are read."""

    back: int
    ahead: int


class Clock:
    """Positions are counted from the call's first frame, at a delay of 0, so none grows with the signal's length.

    Each node is written when it is first needed.
    """

    def __init__(self, editor: Editor, states: States, chunk: int, extents: Mapping[Length, Extent]) -> None:
        self._editor = editor
        self._states = states
        self._chunk = chunk
        self._extents = extents
        kind = ir.TensorType(_COUNTER)
        self.real_frames = editor.add_input(editor.model.graph, protocol.CHUNK_FRAMES, kind, (1,))
        self.first = functools.cache(self._first)
        self.end = functools.cache(self._end)
        self._long_mask = functools.cache(self._write_long_mask)
        self.mask = functools.cache(self._mask)

    def frames(self, length: Length) -> int:
        """How many a tensor has in each call."""
        return int(self._chunk * length.rate)

    @functools.cached_property
    def calls(self) -> Term:
        """How many came before this one. The count stops once the start of the signal is out of reach."""
        enough = self._editor.integers([max(far.back // self.frames(n) for n, far in self._extents.items()) + 1])
        return self._states.advanced(lambda n: n.like(lengths.minimum(self._editor, (n + 1).value, enough)))[0]

    @functools.cached_property
    def has_begun(self) -> Term:
        """Whether this is a later call than the first."""
        return self.calls > [0]

    def positions(self, length: Length) -> Term:
        """Of the call's frames, counted from the start of the signal."""
        count = self.frames(length)
        return self._states.advanced(lambda done: done + count)[0] + np.arange(count)

    @functools.cached_property
    def _input_end(self) -> Term:
        """Until the signal ends, the end of the chunk."""
        _, missing = self._states.advanced(lambda missing: missing + self._chunk - self.real_frames)
        return [self._chunk] - missing

    def _first(self, length: Length) -> Term:
        """The position of the signal's first frame."""
        return self.calls * [-self.frames(length)]

    def _end(self, length: Length) -> Term:
        """The position after its last frame, if the input were to end now."""
        end = self._input_end
        if length.period == 1:
            return end * [length.growth] + length.offsets
        rest = end.op("Mod", [length.period])
        return (end - rest) / [length.period] * [length.growth] + end.like(length.offsets).op("Gather", rest)

    def _mask(self, length: Length, frames: range, units: int, kind: ir.DataType, ends: bool) -> ir.Value:
        """1 for those of these positions that lie in the signal, with `units` axes of length 1 after them.

        Without `ends`, only its start counts.
        """
        if kind is ir.DataType.BOOL:  # few accelerators slice bools
            return self._inside(length, frames, units, ends).value
        back = self._extents[length].back
        every = self._long_mask(length, units, kind, ends)
        span = Span(back + frames.start, back + frames.stop)
        return every if len(frames) == values.known_shape(every)[0] else build.slice_(self._editor, every, {0: span})

    def _write_long_mask(self, length: Length, units: int, kind: ir.DataType, ends: bool) -> ir.Value:
        """All the masks of one length are parts of this one."""
        back, ahead = self._extents[length]
        return self._inside(length, range(-back, self.frames(length) + ahead), units, ends).cast(kind).value

    def _inside(self, length: Length, frames: range, units: int, ends: bool) -> Term:
        positions = np.arange(frames.start, frames.stop).reshape(-1, *[1] * units)
        has_begun = self.first(length) < positions + 1
        return has_begun & (self.end(length) > positions) if ends else has_begun
