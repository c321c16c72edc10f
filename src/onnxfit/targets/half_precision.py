"""Constants that turn infinite on a device that runs a float32 model in float16."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tensors, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Exactness, NodeOptimizer, Optimizer, Rule, Selection, Stage
from onnxfit.targets import masks

LARGEST = float(np.finfo(np.float16).max)
# Large enough to mask, and small enough that two masks and a score still add up in float16.
_FILL = 30_000.0
_FLOOR = 20_000.0

# The ops that bring in a mask's fill. Layers are left out, since reading all their weights would be slow.
_MASKING = ("Where", "Add", "Sub", "Mul", "Expand", "Pad", "Concat", "Equal", "Trilu", "Slice")
_LOOKED_AT = frozenset(_MASKING) | families.BROADCASTING - {"Min", "Max"}


@dataclass(frozen=True)
class Overflow:
    index: int
    number: float


def overflows(node: ir.Node) -> Iterator[Overflow]:
    """The constant inputs that hold a finite number beyond float16. As a bound of a range, it would do no harm."""
    for index, value in enumerate(node.inputs if nodes.op(node) in _LOOKED_AT else ()):
        if values.dtype(value) is ir.DataType.FLOAT and (held := values.array(value)) is not None:
            beyond = held[_is_beyond(held)]
            if beyond.size:
                yield Overflow(index, float(beyond[np.abs(beyond).argmax()]))


def _is_beyond(held: Array) -> Array:
    return np.asarray(np.isfinite(held) & (np.abs(held) > LARGEST))


def _clamped(held: Array, limit: float = _FILL) -> Array:
    return np.where(_is_beyond(held), np.copysign(limit, held), held).astype(held.dtype)


class ClampMasks(Optimizer):
    """Brings a mask's fill into the range of float16, where it does nothing but hide positions from a Softmax.

    In float32 the fill swallows the scores of a row that is masked throughout. A floor under the sum does the same.
    A mask that all queries share gets none, so the result changes for a sample that is nothing but padding.
    """

    name = "clamp-masks"
    exactness = Exactness.LOSSY
    stage = Stage.LOWERING
    default = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection]:
        filled = masks.filled(graph, LARGEST)
        uses = [
            (node, index)
            for node in nodes.walk(graph)
            for index, value in enumerate(node.inputs)
            if value in filled and (held := masks.held(value)) is not None and _is_beyond(held).any()
        ]

        def apply(editor: Editor) -> None:
            reached = masks.onward(nodes.required(node, index) for node, index in uses)
            for softmax in [node for node in nodes.walk(graph) if _may_be_swallowed(node, reached)]:
                floored = build.clip(editor.before(softmax), nodes.required(softmax), -_FLOOR, math.inf)
                editor.set_input(softmax, 0, floored)
            for node, index in uses:
                editor.set_input(node, index, _clamped_fill(editor.before(node), nodes.required(node, index)))

        if uses:
            yield Selection(tuple(dict.fromkeys(node for node, _ in uses)), apply)


def _may_be_swallowed(softmax: ir.Node, masked: set[ir.Value]) -> bool:
    """Whether a mask is added to its scores that may hide everything from one query, and not from another."""
    added = nodes.source(softmax.inputs[0], "Add") if nodes.op(softmax) == "Softmax" else None
    for mask in masked.intersection(added.inputs if added else ()):
        if (held := values.array(mask)) is not None and held.ndim:
            if _is_beyond(held).all(-1).any():
                return True
        elif (known := values.dims(mask)) is None or known[-2:-1] not in ((), (1,)):
            return True
    return False


def _clamped_fill(editor: Editor, fill: ir.Value) -> ir.Value:
    if (node := fill.producer()) is None:
        return editor.derived([fill], _clamped)
    return editor.copy(
        node, node.inputs, value=tensors.as_tensor(_clamped(node.attributes["value"].value.numpy()))
    ).outputs[0]


@dataclass(frozen=True)
class ClampFills(NodeOptimizer):
    """Replaces a constant that float16 cannot hold, such as a mask's fill of -3.4e38, by one of size `limit`."""

    name = "clamp-fills"
    exactness = Exactness.LOSSY
    default = False

    limit: float = _FILL

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(_LOOKED_AT, self._clamped)

    def _clamped(self, node: ir.Node, _: Context) -> Decision:
        found = list(overflows(node))
        clamp = partial(_clamped, limit=min(abs(self.limit), LARGEST))

        def apply(editor: Editor) -> None:
            for overflow in found:
                clamped = editor.before(node).derived([nodes.required(node, overflow.index)], clamp)
                editor.set_input(node, overflow.index, clamped)

        return Selection((node,), apply) if found else None
