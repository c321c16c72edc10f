"""What the user asked to have changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

# None leaves an axis as it is, and a string also names it.
OpenShape: TypeAlias = tuple[int | str | None, ...]

DEFAULT_MAX_ERROR = 0.05


class Levels(NamedTuple):
    """The floats that become 0 and 255 in a uint8 image."""

    low: float = 0.0
    high: float = 1.0


@dataclass(frozen=True)
class Ends:
    """New element types of inputs and outputs."""

    input_types: frozenset[ir.DataType] = frozenset()
    output_types: frozenset[ir.DataType] = frozenset()
    output_range: Levels = field(default_factory=Levels)
    output_alpha: bool = False

    def __bool__(self) -> bool:
        return bool(self.input_types or self.output_types or self.output_alpha)


@dataclass(frozen=True)
class Changes:
    """`sizes` are by input name, or under '' for the only input that fits. `dims` are by a dynamic length's name.

    `inputs` are the inner tensors to start at. `max_error` bounds the loss of float16.
    """

    inputs: tuple[str, ...] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    batch: int | str | None = None
    sizes: Mapping[str, OpenShape] = field(default_factory=dict)
    opset: int | None = None
    precision: ir.DataType | None = None
    max_error: float = DEFAULT_MAX_ERROR
    ends: Ends = field(default_factory=Ends)
