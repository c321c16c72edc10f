"""Constants that turn infinite on a device that runs a float32 model in float16."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Exactness, NodeOptimizer, Rule, Selection

LARGEST = float(np.finfo(np.float16).max)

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


@dataclass(frozen=True)
class ClampFills(NodeOptimizer):
    """Replaces a constant that float16 cannot hold, such as a mask's fill of -3.4e38, by one of size `limit`.

    The default is large enough to mask, and small enough that two masks and a score still add up in float16.
    """

    name = "clamp-fills"
    exactness = Exactness.LOSSY
    default = False

    limit: float = 30_000.0

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(_LOOKED_AT, self._clamped)

    def _clamped(self, node: ir.Node, _: Context) -> Decision:
        found = list(overflows(node))
        limit = min(abs(self.limit), LARGEST)

        def clamp(held: Array) -> Array:
            return np.where(_is_beyond(held), np.copysign(limit, held), held)

        def apply(editor: Editor) -> None:
            for overflow in found:
                clamped = editor.before(node).derived([nodes.required(node, overflow.index)], clamp)
                editor.set_input(node, overflow.index, clamped)

        return Selection((node,), apply) if found else None
