"""Plays one signal through a streamed model, in pieces of any length."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from onnxfit.errors import UsageError
from onnxfit.graph.tensors import Array
from onnxfit.runtime.base import Feeds, Outputs
from onnxfit.streaming.protocol import CHUNK_FRAMES, NEXT, Protocol


class Player:
    """`zeros` has each state. `filler` stands in the frames past the signal's end."""

    def __init__(self, protocol: Protocol, run: Callable[[Feeds], Outputs], zeros: Feeds, filler: float = 0) -> None:
        self._protocol = protocol
        self._run = run
        self._filler = filler
        self._states = dict(zeros)
        self._fixed: dict[str, Array] = {}
        self._first = next(iter(protocol.inputs))
        self._waiting: dict[str, list[Array]] = {name: [] for name in protocol.inputs}
        self._received = dict.fromkeys(protocol.inputs, 0)
        self._calls = 0
        # Frames that are computed, but not yet known to lie in the signal.
        self._held: dict[str, list[Array]] = {name: [] for name in protocol.outputs}
        self._given = dict.fromkeys(protocol.outputs, 0)
        self._others: Outputs = {}

    def push(self, pieces: Mapping[str, Array]) -> Outputs:
        """Returns the outputs that have new frames. An input that is not streamed holds until it is given again."""
        for name, piece in pieces.items():
            if name in self._waiting:
                self._waiting[name].append(piece)
                self._received[name] += piece.shape[self._protocol.inputs[name].axis]
            else:
                self._fixed[name] = piece
        inputs = self._protocol.inputs
        while all(self._received[name] >= (self._calls + 1) * port.frames for name, port in inputs.items()):
            self._call()
        return self._taken(self._calls * inputs[self._first].frames)

    def finish(self) -> Outputs:
        """Ends the signal, and returns the frames that were still to come."""
        protocol = self._protocol
        total = self._received[self._first]
        if not any(self._received.values()):
            return {}
        if (problem := misfit(protocol, self._received)) is not None:
            raise UsageError(problem)
        while any(self._calls * p.frames < p.delay + p.length.at(total) for p in protocol.outputs.values()):
            self._call()
        return self._taken(total)

    def _call(self) -> None:
        feeds = {name: self._next_chunk(name) for name in self._waiting}
        chunk = self._protocol.inputs[self._first].frames
        real = np.array([min(max(self._received[self._first] - self._calls * chunk, 0), chunk)], np.int64)
        results = self._run({**self._fixed, **feeds, CHUNK_FRAMES: real, **self._states})
        self._states = {name: results.pop(NEXT + name) for name in self._states}
        for name, port in self._protocol.outputs.items():
            early = max(port.delay - self._calls * port.frames, 0)
            self._held[name].append(_parted(results.pop(name), early, port.axis)[1])
        self._others = results
        self._calls += 1

    def _next_chunk(self, name: str) -> Array:
        port = self._protocol.inputs[name]
        chunk, rest = _parted(_joined(self._waiting[name], port.axis), port.frames, port.axis)
        self._waiting[name] = [rest]
        if missing := port.frames - chunk.shape[port.axis]:
            room = [(0, missing * (axis == port.axis)) for axis in range(chunk.ndim)]
            chunk = np.pad(chunk, room, constant_values=self._filler)
        return np.ascontiguousarray(chunk)

    def _taken(self, frames: int) -> Outputs:
        """The frames of each output that a signal with this many has."""
        taken = dict(self._others)
        for name, port in self._protocol.outputs.items():
            if self._held[name]:
                due = max(int(port.length.at(frames)) - self._given[name], 0)
                taken[name], rest = _parted(_joined(self._held[name], port.axis), due, port.axis)
                self._held[name] = [rest]
                self._given[name] += taken[name].shape[port.axis]
        return taken


def misfit(protocol: Protocol, lengths: Mapping[str, int]) -> str | None:
    """Why inputs with these numbers of frames are no signal of the model's. None if they are one."""
    first = next(iter(protocol.inputs))
    total = lengths[first]
    if total < protocol.shortest:
        return f"the signal has {total} frames, and the model needs at least {protocol.shortest}"
    for name, port in protocol.inputs.items():
        if lengths[name] != port.length.at(total):
            return f"{total} frames of '{first}' go with {port.length.at(total)} of '{name}', not {lengths[name]}"
    return None


def _joined(parts: list[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _parted(array: Array, count: int, axis: int) -> tuple[Array, Array]:
    before = (slice(None),) * axis
    return array[(*before, slice(count))], array[(*before, slice(count, None))]
