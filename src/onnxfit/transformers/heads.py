"""Finds the number of heads where a Reshape leaves it to -1."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import parameters
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection
from onnxfit.shapes import infer


class SettleHeads(Optimizer):
    """Replaces the -1 of a Reshape into heads by the only number with which the rest of the graph can run.

    In `x.view(batch, tokens, -1, width)` the exporter may read batch and tokens from another input than x came
    from. Then only a later product or cache shows how many heads there are.
    """

    name = "settle-heads"

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        for current in nodes.graphs(graph):
            members = [node for node in current if infer.is_sound(node)]
            if not (open_reshapes := list(filter(_leaves_heads_open, members))):
                continue
            equations = list(dict.fromkeys(equation for node in members for equation in _equations(node)))
            solutions = [(node, _solved(node, equations)) for node in open_reshapes]
            yield from (_with_length(node, length) for node, length in solutions if length is not None)


@dataclass(frozen=True)
class _Equation:
    """Two lengths that are equal whenever the graph runs."""

    left: Dim
    right: Dim


def _open_axis(node: ir.Node) -> int | None:
    target = values.contents(node.inputs[1]) if nodes.op(node) == "Reshape" and len(node.inputs) > 1 else None
    return None if target is None or -1 not in target.tolist() else int(target.tolist().index(-1))


def _leaves_heads_open(node: ir.Node) -> bool:
    after = values.dims(node.outputs[0]) if node.outputs else None
    if after is None or len(after) != 4 or _open_axis(node) != 2 or values.dims(node.inputs[0]) is None:
        return False
    joined = nodes.source(node.inputs[1], "Concat")
    return not isinstance(after[2], int) and joined is not None and any(map(_holds_minus_one, joined.inputs))


def _holds_minus_one(part: ir.Value | None) -> bool:
    held = values.integers(part)
    return held is not None and -1 in held


def _equations(node: ir.Node) -> Iterator[_Equation]:
    op = nodes.op(node)
    if op not in ("MatMul", "Concat", "Reshape"):
        return
    shapes = [known for value in node.inputs if (known := values.dims(value))]
    after = values.dims(node.outputs[0])
    if len(shapes) < len(node.inputs) or after is None:
        return
    pairs: list[tuple[Dim, Dim]]
    if op == "MatMul":
        pairs = [(shapes[0][-1], shapes[1][-2:][0])]
    elif op == "Concat":
        joined = parameters.axis_of(node)
        filled = [shape for shape in shapes if 0 not in shape]
        pairs = [(shape[axis], after[axis]) for shape in filled for axis in range(len(after)) if axis != joined]
    else:
        pairs = [(symbolic.product(shapes[0]), symbolic.product(after))]
    yield from (_Equation(left, right) for left, right in pairs if left != right)


def _solved(reshape: ir.Node, equations: list[_Equation]) -> int | None:
    before = values.dims(reshape.inputs[0])
    after = values.dims(reshape.outputs[0])
    assert before is not None
    assert after is not None
    total = symbolic.product(before)
    others = symbolic.product((*after[:2], after[3]))
    for equation in equations:
        for left, right in ((equation.left, equation.right), (equation.right, equation.left)):
            heads = _constant_ratio(after[2], 1, left, right) or _constant_ratio(total, others, left, right)
            if heads is not None:
                return heads
    return None


def _constant_ratio(dividend: Dim, divisor: Dim, left: Dim, right: Dim) -> int | None:
    """dividend / divisor, for a divisor that is not 0, given that left equals right."""
    if right == 0 or not any(isinstance(symbolic.quotient(a, b), int) for a, b in ((right, divisor), (divisor, right))):
        return None  # the equation could hold as 0 = 0
    ratio = symbolic.quotient(dividend * right, divisor * left)
    return ratio if isinstance(ratio, int) and ratio > 0 else None


def _with_length(reshape: ir.Node, length: int) -> Selection:
    def write(editor: Editor) -> ir.Value:
        joined = nodes.source(reshape.inputs[1], "Concat")
        assert joined is not None
        parts = []
        for part in nodes.present(joined):
            held = values.integers(part)
            parts.append(part if held is None else editor.integers(length if n == -1 else n for n in held))
        return editor.copy(reshape, [reshape.inputs[0], editor.copy(joined, parts).outputs[0]]).outputs[0]

    return Selection.replacing(reshape, write)
