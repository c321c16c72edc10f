"""Lets the heads of a group read the same keys and values, where exporters copy them for each head."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, since
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.rewrite.optimizer import Context, Decision, Declined, Optimizer, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.shapes import infer
from onnxfit.transformers import repeats
from onnxfit.transformers.repeats import HEADS, RANK, Repeat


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


def _product(node: ir.Node, context: Context) -> Decision:
    if isinstance(repeat := repeats.of(nodes.required(node, 1)), str):
        return Declined(node, repeat)
    if repeat is None or repeat.perm[HEADS] != repeat.axis:
        return None
    left = nodes.required(node)
    heads = repeat.groups * repeat.copies
    known = values.dims(left)
    if known is None or len(known) != RANK or known[HEADS] != heads:
        return Declined(node, "the queries may have another number of heads")
    if repeat.shape is not None and context.opset < since.ALLOW_ZERO:
        return Declined(node, "the Expand may stretch more than the heads")
    if isinstance(shapes := _shape_readers(node, repeat, context.opset), str):
        return Declined(node, shapes)

    def apply(editor: Editor) -> None:
        for reader in shapes:
            lengths = Lengths(editor.before(reader), _sources(repeat, reader, editor.opset))
            editor.replace_node(reader, lengths.vector(_read_by(reader)))
        rows = known[2]
        # Where the model's inputs give the number of rows, all layers share the nodes that compute it.
        sources = Sources(editor.model.graph.inputs, editor.opset)
        if not sources.give(rows):
            sources.add(left)
        lengths = Lengths(editor.before(node), sources)
        # A 0 copies a length. Where there are no rows, that is the right one too.
        stacked = editor.op("Reshape", left, lengths.vector([0, repeat.groups, rows * repeat.copies, 0]))
        product = editor.copy(node, [stacked, repeat.once(editor)]).outputs[0]
        editor.replace_node(node, editor.op("Reshape", product, lengths.vector([0, heads, rows, 0])))

    return Selection((node,), apply)


def _shape_readers(product: ir.Node, repeat: Repeat, opset: int) -> list[ir.Node] | str:
    """The Shape nodes that have to do without the copies, or why the copies are needed anyway."""
    found: list[ir.Node] = []
    for copies in (node.outputs[0] for node in repeat.path):
        others = [reader for reader in copies.consumers() if reader is not product and reader not in repeat.path]
        if copies.is_graph_output() or any(nodes.op(reader) != "Shape" for reader in others):
            return "the copies of its keys or values have other readers"
        found += map(_last_use_of_lengths, others)
    for reader in found:
        is_known = values.contents(reader.outputs[0]) is not None
        if not is_known or not all(map(_sources(repeat, reader, opset).give, _read_by(reader))):
            return "the shape of the copies is read, and does not follow from that of the keys"
    return found


def _last_use_of_lengths(shape: ir.Node) -> ir.Node:
    """The last vector in a chain of nodes that pick from a shape. As a rule it holds the number of keys alone."""
    last = node = shape
    while (reader := values.sole_reader(node.outputs[0])) is not None and nodes.op(reader) in families.MOVING:
        if len(reader.outputs) != 1 or values.contents(reader.outputs[0]) is None:
            break
        node = reader
        last = node if values.rank(node.outputs[0]) == 1 else last
    return last


def _read_by(shape: ir.Node) -> list[Dim]:
    held = values.contents(shape.outputs[0])
    assert held is not None
    return list(held)


def _sources(repeat: Repeat, reader: ir.Node, opset: int) -> Sources:
    """Lengths are read before any Transpose, which a stock session can then leave to its MatMul."""
    assert reader.graph is not None
    x = repeat.shared
    while (move := nodes.source(x, "Transpose", "Unsqueeze")) is not None:
        x = nodes.required(move)
    return Sources([x, *reader.graph.inputs], opset)
