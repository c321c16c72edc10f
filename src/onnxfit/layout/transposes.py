"""Local rewrites of Transposes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.layout import shuffles
from onnxfit.layout.shuffles import Shuffle
from onnxfit.ops import families, permutations, since
from onnxfit.ops.permutations import Perm, permuted
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage

_SHUFFLING = (*families.RESHAPING, "Transpose")
_LONGEST_RUN = 8
# ncnn has no tensor of a higher rank.
_PORTABLE_RANK = 4


@dataclass(frozen=True)
class MergeTransposes(NodeOptimizer):
    """Collapses runs of Transposes and Reshapes to the fewest Transposes, or to a Reshape.

    Compilers know attention and its windows by their ranks. So only with `any_rank` is a Transpose respelled just to
    lower its rank, or are several merged into one of a rank over 4.
    """

    name = "merge-transposes"

    any_rank: bool = False

    def rules(self) -> Mapping[str, Rule]:
        run = partial(_run, any_rank=self.any_rank)
        return {
            **dict.fromkeys(families.RESHAPING, run),
            "Transpose": lambda node, context: _pair(node) or run(node, context),
        }


def _pair(node: ir.Node) -> Decision:
    inner = nodes.source(node.inputs[0], "Transpose")
    first = None if inner is None else permutations.perm_of(inner)
    second = permutations.perm_of(node)
    if inner is None or first is None or second is None:
        return None
    x = nodes.required(inner)
    perm = permuted(first, second)
    if inner.graph is not node.graph and not permutations.is_identity(perm):
        return None  # the cut weighs how often each graph runs
    if not permutations.moves_data(second, values.dims(inner.outputs[0])) and not values.sole_reader(inner.outputs[0]):
        return None
    return Selection.replacing(node, lambda editor: build.transpose(editor, x, perm))


def _run(node: ir.Node, context: Context, *, any_rank: bool) -> Decision:
    run = [node]
    while len(run) < _LONGEST_RUN and (inner := nodes.private_source(run[-1].inputs[0], *_SHUFFLING)):
        run.append(inner)
    if (end := values.dims(node.outputs[0])) is None or not context.can_write("Reshape"):
        return None
    perm = permutations.perm_of(node) if len(run) == 1 else None
    if perm and permutations.moves_data(perm, values.dims(node.inputs[0])):
        return None
    while any(nodes.op(member) == "Transpose" for member in run):
        if (decision := _shortened(run, end, context, any_rank=any_rank)) is not None:
            return decision
        run.pop()
    return None


class _Cost(NamedTuple):
    """Compared in this order."""

    transposes: int
    nodes: int
    rank: int


def _shortened(run: list[ir.Node], end: Dims, context: Context, *, any_rank: bool) -> Selection | None:
    """`run` lists the nodes from the last to the first."""
    x = nodes.required(run[-1])
    start = values.dims(x)
    transposes = [node for node in reversed(run) if nodes.op(node) == "Transpose"]
    steps = [
        Shuffle(dims, perm)
        for n in transposes
        if (dims := values.dims(n.inputs[0])) and (perm := permutations.perm_of(n))
    ]
    if start is None or len(steps) < len(transposes) or (whole := shuffles.combine(start, steps)) is None:
        return None
    if len(whole.perm) < 2:
        if not build.can_reshape(start, end):
            return None
        return Selection.replacing(run[0], lambda editor: build.reshape(editor, x, end))
    highest = max(len(step.perm) for step in steps)

    def is_allowed(shuffle: Shuffle) -> bool:
        rank = len(shuffle.perm)
        return (any_rank or rank <= max(highest, _PORTABLE_RANK)) and not context.target.refuses_rank(rank)

    def cost(shuffle: Shuffle) -> _Cost:
        reshapes = (shuffle.view != start) + (shuffle.result != end)
        return _Cost(transposes=1, nodes=1 + reshapes, rank=len(shuffle.perm))

    spellings = shuffles.spellings(whole, start, end)
    options = [option for option in spellings if _is_writable(option, start, end) and is_allowed(option)]
    rank_to_beat = highest if any_rank or context.target.refuses_rank(highest) else 0
    if not options or cost(best := min(options, key=cost)) >= _Cost(len(steps), len(run), rank_to_beat):
        return None
    return Selection.replacing(run[0], lambda editor: _write(editor, x, [best], end))


def _is_writable(shuffle: Shuffle, start: Dims, end: Dims) -> bool:
    return build.can_reshape(start, shuffle.view) and build.can_reshape(shuffle.result, end)


def _write(editor: Editor, x: ir.Value, steps: list[Shuffle], end: Dims) -> ir.Value:
    for step in steps:
        x = editor.op("Transpose", build.reshape(editor, x, step.view), perm=step.perm)
    return build.reshape(editor, x, end)


class LowerTransposeRank(NodeOptimizer):
    """Rewrites a Transpose whose rank the target refuses as Reshapes and Transposes of lower rank."""

    name = "lower-transpose-rank"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Transpose": _too_high}


def _too_high(node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    perm = permutations.perm_of(node)
    if perm is None or not context.target.refuses_rank(len(perm)):
        return None
    if (start := values.static_shape(x)) is None or (whole := shuffles.combine(start, [Shuffle(start, perm)])) is None:
        return Declined(node, "its shape is not static")
    steps = _axis_by_axis(whole) if context.target.refuses_rank(len(whole.perm)) else [whole]
    if any(context.target.refuses_rank(len(step.perm)) for step in steps):
        return Declined(node, "the target takes no Transpose of rank 4")
    return Selection.replacing(node, lambda editor: _write(editor, x, steps, permuted(start, perm)))


def _axis_by_axis(whole: Shuffle) -> list[Shuffle]:
    """Moving one axis forward is a Transpose of rank 4 at most."""
    order = list(range(len(whole.perm)))
    steps = []
    for position, axis in enumerate(whole.perm):
        if (now := order.index(axis)) != position:
            view = permuted(whole.view, tuple(order))
            move: Perm = (*range(position), now, *(a for a in range(position, len(order)) if a != now))
            step = shuffles.combine(view, [Shuffle(view, move)])
            assert step is not None
            steps.append(step)
            order.insert(position, order.pop(now))
    return steps


class AbsorbTransposes(NodeOptimizer):
    """Lets Gemm's transA and transB take over the Transpose of a matrix before or after it."""

    name = "absorb-transposes"
    stage = Stage.LAYOUT

    def rules(self) -> Mapping[str, Rule]:
        return {"Gemm": _transposed_operand, "MatMul": _transposed_operand, "Transpose": _transposed_product}


def _is_plain_product(node: ir.Node, context: Context) -> bool:
    """Before opset 11 Gemm needs a bias. A quantized product has to keep its operands in their roles."""
    if any(values.rank(value) != 2 or quantization.dq_of(value) for value in node.inputs[:2]):
        return False
    writable = nodes.op(node) == "Gemm" or (context.opset >= since.GEMM_WITHOUT_BIAS and context.can_write("Gemm"))
    return writable and values.dtype(node.outputs[0]) in families.FLOATS and context.target.allows("Gemm", "transA", 1)


def _swaps(node: ir.Node | None) -> bool:
    return node is not None and permutations.perm_of(node) == (1, 0)


def _transposed_operand(node: ir.Node, context: Context) -> Decision:
    for index, flag in enumerate(("transA", "transB")):
        transpose = nodes.source(node.inputs[index], "Transpose")
        if transpose is not None and _swaps(transpose) and _is_plain_product(node, context):
            inputs = [transpose.inputs[0] if i == index else value for i, value in enumerate(node.inputs)]
            return _as_gemm(node, inputs, {**node.attributes, flag: 1 - nodes.attribute(node, flag, 0)})
    return None


def _transposed_product(node: ir.Node, context: Context) -> Decision:
    product = nodes.private_source(node.inputs[0], "Gemm", "MatMul")
    if product is None or not _swaps(node) or not _is_plain_product(product, context):
        return None
    if (bias := nodes.operand(product, 2)) is not None and not values.is_constant(bias):
        return Declined(node, "the Gemm's bias is not constant, and would need a Transpose of its own")
    flags = {new: 1 - nodes.attribute(product, old, 0) for new, old in (("transA", "transB"), ("transB", "transA"))}

    def write(editor: Editor) -> ir.Value:
        turned = None if bias is None else weights.transposed(editor, bias, (1, 0))
        return editor.op("Gemm", product.inputs[1], product.inputs[0], turned, **{**product.attributes, **flags})

    return Selection.replacing(node, write)


def _as_gemm(node: ir.Node, inputs: list[ir.Value | None], attributes: Mapping[str, object]) -> Selection:
    return Selection.replacing(node, lambda editor: editor.op("Gemm", *inputs, **attributes))
