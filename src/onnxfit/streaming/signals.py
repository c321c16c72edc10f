"""What is known of a streamed tensor, and what a node reads of one.

A frame is one position on the streamed axis. If a tensor has `n` frames in each call, then call `k` has its frames
from `k * n - delay` on. Those before 0 and past its length hold garbage, which no frame of a result may depend on.
A negative delay leaves out some frames, which `preludes` computes.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnxfit.changes.refusals import RefusedError
from onnxfit.streaming.lengths import Length


class Repeat(enum.Enum):
    EDGE = enum.auto()
    MIRROR = enum.auto()


# What stands for the frames outside a signal: a number, or frames from inside it.
Border: TypeAlias = float | Repeat


class Padding(NamedTuple):
    """A tensor is `source` with a border around it, of which `before` frames come first."""

    source: ir.Value
    before: int
    border: Border


@dataclass(frozen=True)
class Signal:
    """`origins` are the streamed inputs that it comes from."""

    axis: int
    length: Length
    delay: int = 0
    origins: frozenset[str] = frozenset()
    # Whether its garbage is finite, so that a product with 0 clears it.
    is_finite: bool = False
    # Whether all its frames are equal, so that it has any delay at no cost.
    is_steady: bool = False
    padding: Padding | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Read:
    """In call `k`, the frames of `value` from `k * n + start` up to `(k + 1) * n + stop`.

    Frames of the result depend on up to `before` frames before the signal and `after` behind it, which are `border`.
    """

    value: ir.Value
    start: int
    stop: int
    border: Border = 0.0
    before: int = 0
    after: int = 0


Reads: TypeAlias = Mapping[int, Read]


class CannotStreamError(RefusedError):
    """`streamed` are the tensors that were found to stream before it."""

    streamed: Container[ir.Value] = ()

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(node, reason)
        self.node = node
