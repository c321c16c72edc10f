"""Lets the heads of a group read the same keys and values, where exporters copy them for each head."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, since
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.rewrite.matching import OneOf, Op
from onnxfit.rewrite.optimizer import Context, Decision, Declined, Optimizer, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.shapes import infer
from onnxfit.transformers.recognition import known_dims

_SWAP_LAST_TWO = (0, 1, 3, 2)
_REPEATED = Op("Reshape", Op("Expand", "shared", "shape").named("copies"), ...).named("repeated")
_OPERAND = OneOf(_REPEATED, Op("Transpose", _REPEATED, perm=_SWAP_LAST_TWO).named("transposed"))


class ShareKeyHeads(Tunable, Optimizer):
    """Stacks the queries of a group of heads, so that their keys and values are not copied for each head."""

    name = "share-key-heads"
    stage = Stage.FUSION
    default = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        """In a walk of its own, since attention is no longer recognised once its first product is regrouped."""
        for node in list(nodes.walk(graph)):
            is_product = nodes.op(node) == "MatMul" and node.graph is not None and infer.is_sound(node)
            if is_product and (decision := _product(node, context)) is not None:
                yield decision


@dataclass(frozen=True)
class Repeat:
    """[batch, groups, 1, rows, columns], copied along its third axis, as [batch, groups * copies, rows, columns].

    `shape` is the Expand's, and is set only if that may also stretch other axes.
    """

    shared: ir.Value
    groups: int
    copies: int
    shape: ir.Value | None
    is_transposed: bool


def repeat_of(value: ir.Value) -> Repeat | None:
    node = nodes.private_source(value, "Reshape", "Transpose")
    if node is None or (found := _OPERAND.match(node)) is None:
        return None
    shared, copied, repeated = (values.dims(found[name]) for name in ("shared", "copies", "repeated"))
    if shared is None or copied is None or repeated is None or (len(shared), len(copied)) != (5, 5):
        return None
    groups, copies = copied[1:3]
    if not isinstance(groups, int) or not isinstance(copies, int) or shared[1:3] != (groups, 1) or copies < 2:
        return None
    is_transposed = found.get("transposed") is not None
    if shared[3:] == copied[3:] and repeated == (shared[0], groups * copies, *shared[3:]) and shared[0] == copied[0]:
        return Repeat(found["shared"], groups, copies, None, is_transposed)
    # The Reshape takes as many elements as the Expand was asked for, so that gave just those lengths, or none.
    asked = values.contents(found["shape"])
    if asked is None or tuple(asked) != (repeated[0], groups, copies, *repeated[2:]) or repeated[1] != groups * copies:
        return None
    return Repeat(found["shared"], groups, copies, found["shape"], is_transposed)


def _product(node: ir.Node, context: Context) -> Decision:
    if (repeat := repeat_of(nodes.required(node, 1))) is None:
        return None
    left = nodes.required(node)
    heads = repeat.groups * repeat.copies
    known = values.dims(left)
    if known is None or len(known) != 4 or known[1] != heads:
        return Declined(node, "the queries may have another number of heads")
    if repeat.shape is not None and context.opset < since.ALLOW_ZERO:
        return Declined(node, "the Expand may stretch more than the heads")

    def write(editor: Editor) -> ir.Value:
        rows = known_dims(left)[2]
        lengths = Lengths(editor, Sources([*editor.graph.inputs, left], editor.opset))
        # A 0 copies a length. Where there are no rows, that is the right one too.
        stacked = editor.op("Reshape", left, lengths.vector([0, repeat.groups, rows * repeat.copies, 0]))
        product = editor.copy(node, [stacked, _once(editor, repeat)]).outputs[0]
        return editor.op("Reshape", product, lengths.vector([0, heads, rows, 0]))

    return Selection.replacing(node, write)


def _once(editor: Editor, repeat: Repeat) -> ir.Value:
    x = build.squeeze(editor, repeat.shared, [2])
    is_transposed = repeat.is_transposed
    if repeat.shape is not None:
        axes = [0, 1, 3, 4]
        unsqueezed = nodes.source(repeat.shared, *families.RESHAPING)
        if unsqueezed is not None and nodes.source(unsqueezed.inputs[0], "Transpose") is not None:
            # A stock session lets a MatMul absorb a Transpose only if that comes right before it.
            x = build.transpose(editor, x, _SWAP_LAST_TWO)
            axes = [0, 1, 4, 3]
            is_transposed = not is_transposed
        shape = editor.op("Gather", repeat.shape, editor.integers(axes))
        x = editor.op("Reshape", editor.op("Expand", x, shape), shape, allowzero=1)
    return build.transpose(editor, x, _SWAP_LAST_TWO) if is_transposed else x
