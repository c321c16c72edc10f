"""What each tensor was computed from, which decides how closely it can be expected to agree."""

from __future__ import annotations

import enum
from collections.abc import Iterable

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, loops

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
READS_ONLY_SHAPE = frozenset({"Shape", "Size"})
# A near tie that falls the other way changes their outputs outright.
_DECIDING = (
    families.ARG_REDUCE
    | (families.COMPARISON - {"Equal"})
    | {"TopK", "NonMaxSuppression", "Hardmax", "Round", "Floor", "Ceil", "Sign", "ThresholdedRelu", "Mod"}
)
_SELECTING = frozenset({"NonMaxSuppression", "NonZero", "Compress", "Unique"})
_QUANTIZING = families.QUANTIZE | {"DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
_QUANTIZING_PREFIXES = tuple(
    f"com.microsoft:{start}" for start in ("QLinear", "QGemm", "QAttention", "QEmbed", "QOrdered", "DynamicQuantize")
)


class Trait(enum.Flag):
    NONE = 0
    DATA = enum.auto()  # the elements of an input, not only its shape
    HALF = enum.auto()
    QUANTIZED = enum.auto()
    DECIDED = enum.auto()
    RANDOM = enum.auto()
    SELECTED = enum.auto()  # even its shape follows the data


class Traits:
    """By name, so that they hold for a copy of the model too."""

    def __init__(self, model: ir.Model) -> None:
        self._found: dict[str | None, Trait] = {}
        for value in model.graph.inputs:
            self._found[value.name] = Trait.DATA | _of_type(value)
        self._follow(model.graph)

    def __getitem__(self, name: str | None) -> Trait:
        return self._found.get(name, Trait.NONE)

    def _union(self, members: Iterable[ir.Value]) -> Trait:
        found = Trait.NONE
        for value in members:
            found |= self[value.name]
        return found

    def _follow(self, graph: ir.Graph) -> None:
        for node in graph:
            found = self._union(nodes.reads(node))
            for body in nodes.bodies(node):
                counters = loops.FIRST_INPUT if nodes.op(node) == "Loop" else 0
                self._found.update(dict.fromkeys((value.name for value in body.inputs[counters:]), found))
                self._follow(body)
                found |= self._union(body.outputs)
            if nodes.op(node) in READS_ONLY_SHAPE and Trait.SELECTED not in found:
                found = Trait.NONE
            if families.is_random(node):
                found |= Trait.DATA | Trait.RANDOM
            if Trait.DATA in found:
                found |= _added_by(node)
            for value in nodes.results(node):
                self._found[value.name] = found | _of_type(value)


def quantizes(node: ir.Node) -> bool:
    return nodes.op(node) in _QUANTIZING or nodes.op(node).startswith(_QUANTIZING_PREFIXES)


def decides(node: ir.Node) -> bool:
    """Whether the node turns floats into a choice."""
    if not any(map(is_float, nodes.present(node))):
        return False
    return nodes.op(node) in _DECIDING or (nodes.op(node) == "Cast" and not is_float(node.outputs[0]))


def is_float(value: ir.Value) -> bool:
    return values.dtype(value) in families.FLOATS or values.dtype(value) in HALF_TYPES


def _added_by(node: ir.Node) -> Trait:
    added = Trait.NONE
    if quantizes(node):
        added |= Trait.QUANTIZED
    if decides(node):
        added |= Trait.DECIDED
    if nodes.op(node) in _SELECTING:
        added |= Trait.SELECTED
    return added


def _of_type(value: ir.Value) -> Trait:
    return Trait.HALF if values.dtype(value) in HALF_TYPES else Trait.NONE
