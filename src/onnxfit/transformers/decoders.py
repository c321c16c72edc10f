"""Rewrites for a language model: what its layers have in common is made once, and stored once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tensors, values
from onnxfit.ops import families
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable

_COMPARED_ROWS = 1024
# Well above the growth that `fold-constants` allows itself, or that pass would store the table twice again.
_SMALLEST_SHARE = 0.02


class ShareMasks(Tunable, NodeOptimizer):
    """Turns a mask of truth values into numbers once, where every layer does that to its own slice of it."""

    name = "share-masks"
    stage = Stage.FUSION  # a split would rather have the smaller mask
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(("Cast", "Not", "Where"), _converted)


def _converted(node: ir.Node, _: Context) -> Decision:
    if (cut := _prefix_read_by(node)) is None:
        return None
    mask = nodes.required(cut)
    readers = (reader for other in mask.consumers() for result in other.outputs for reader in result.consumers())
    alike = [reader for reader in readers if _prefix_read_by(reader) and _is_same_function(reader, node)]
    if len(alike) < 2:
        return None

    def apply(editor: Editor) -> None:
        assert node.graph is not None
        whole = editor.after(mask, node.graph).copy(node, [mask, *node.inputs[1:]]).outputs[0]
        for reader in alike:
            own = _prefix_read_by(reader)
            assert own is not None
            editor.replace_node(reader, editor.before(reader).copy(own, [whole, *own.inputs[1:]]).outputs[0])

    return Selection(tuple(alike), apply)


def _prefix_read_by(node: ir.Node) -> ir.Node | None:
    """The Slice that cuts the node's mask to the length of the keys. That is as a rule all of it."""
    cut = nodes.source(nodes.operand(node, 0), "Slice")
    if cut is None or values.dtype(cut.outputs[0]) is not ir.DataType.BOOL or cut.graph is not node.graph:
        return None
    is_prefix = values.integers(nodes.operand(cut, 1)) == [0] and not values.is_constant(cut.inputs[2])
    is_uniform = all(values.scalar(x) is not None and values.rank(x) in (0, 1) for x in node.inputs[1:])
    return cut if is_prefix and is_uniform and not values.is_constant(cut.inputs[0]) else None


def _is_same_function(a: ir.Node, b: ir.Node) -> bool:
    """Equal constants have been merged by now."""
    is_same_type = values.dtype(a.outputs[0]) is values.dtype(b.outputs[0])
    return a.graph is b.graph and a.op_type == b.op_type and a.inputs[1:] == b.inputs[1:] and is_same_type


class TieEmbeddings(NodeOptimizer):
    """Stores a table of embeddings once, where a layer holds the same weights transposed."""

    name = "tie-embeddings"
    stage = Stage.FUSION
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"MatMul": _head}


def _head(node: ir.Node, context: Context) -> Decision:
    weight = nodes.required(node, 1)
    if not values.is_constant(weight) or values.rank(weight) != 2 or values.dtype(weight) not in families.FLOATS:
        return None
    if (table := next((table for table in _tables(node) if _is_transposed(table, weight)), None)) is None:
        return None
    if values.nominal_bytes(table) < _SMALLEST_SHARE * context.weight_bytes:
        return Declined(node, "the table is too small a share of the weights")
    if weight.is_graph_output():
        return None

    def apply(editor: Editor) -> None:
        """A session transposes it once, while loading. A Gemm would need a Reshape, which copies the logits."""
        assert table.graph is not None
        editor.replace(weight, build.transpose(editor.after(table, table.graph), table, (1, 0)))

    return Selection((node,), apply)


def _tables(layer: ir.Node) -> Iterator[ir.Value]:
    """The constants in the layer's reach whose rows are looked up."""
    weight = nodes.required(layer, 1)
    assert weight.graph is not None
    wanted = values.known_shape(weight)[::-1]
    for table in weight.graph.initializers.values():
        is_alike = values.is_constant(table) and values.static_shape(table) == wanted
        if is_alike and any(nodes.op(reader) == "Gather" and index == 0 for reader, index in table.uses()):
            yield table


def _is_transposed(table: ir.Value, weight: ir.Value) -> bool:
    if values.dtype(table) is not values.dtype(weight) or values.nominal_bytes(table) <= tensors.SMALL_BYTES:
        return False
    rows, columns = values.known_array(table), values.known_array(weight)
    bands = (slice(start, start + _COMPARED_ROWS) for start in range(0, len(rows), _COMPARED_ROWS))
    return all(np.array_equal(rows[band], columns[:, band].T) for band in bands)
