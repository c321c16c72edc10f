"""What the descriptions of ops share: reading their inputs' dims, with the checks that go with it."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TypeAlias

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.ops.index_map import IndexMap
from onnxfit.ops.misfit import MisfitError

Describe: TypeAlias = Callable[[ir.Node], IndexMap | None]

ANY_RANK = range(1 << 10)
NOT_SCALAR = ANY_RANK[1:]


def input_dims(node: ir.Node, index: int = 0, ranks: Container[int] = ANY_RANK) -> Dims | None:
    """Of an input that the op needs."""
    value = nodes.operand(node, index)
    if value is None:
        raise MisfitError(f"input {index} is missing")
    known = values.dims(value)
    if known is not None and len(known) not in ranks:
        raise MisfitError(f"input {index} cannot have rank {len(known)}")
    return known


def input_type(node: ir.Node, index: int) -> ir.DataType | None:
    return values.dtype(nodes.operand(node, index))


def count_attribute(node: ir.Node, name: str) -> int:
    """An attribute that the op needs, and that counts something."""
    count = nodes.attribute(node, name)
    if not isinstance(count, int) or count < 1:
        raise MisfitError(f"{name} has to be a positive number")
    return count


def microsoft(names: str) -> list[str]:
    """The keys of ONNX Runtime's own ops."""
    return [f"com.microsoft:{name}" for name in names.split()]
