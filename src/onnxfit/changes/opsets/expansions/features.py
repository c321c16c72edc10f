"""The form of an expansion."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnxfit.rewrite.terms import Term

# It gets the node's first input, and returns what takes the place of each output.
Writer: TypeAlias = Callable[[Term], Term | Sequence[Term | ir.Value]]
Expansion: TypeAlias = Callable[[ir.Node], Writer | None]


class Feature(NamedTuple):
    """Something that these ops gained with an opset. The expansion declines a node that does not use it."""

    ops: Collection[str]
    first_opset: int
    expansion: Expansion
