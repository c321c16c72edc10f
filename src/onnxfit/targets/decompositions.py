"""Rewrites ops that a target refuses in terms of ops that it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters, since
from onnxfit.ops.parameters import Span
from onnxfit.qdq import quantization
from onnxfit.rewrite import build, einsum, formulas, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.terms import Term
from onnxfit.targets import respellings


class Decompose(NodeOptimizer):
    """Rewrites an op that the target refuses as ops that it takes."""

    name = "decompose"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {**dict.fromkeys((*RECIPES, *FOR_ACCELERATORS), _decompose), **respellings.RULES}

    def repairs(self, node: ir.Node, context: Context) -> bool:
        return self.rewrites(node, context)


def _number(node: ir.Node, name: str) -> float:
    return float(patterns.attribute_or_default(node, name))


def _reduced(op: str, x: Term, node: ir.Node) -> Term:
    axes = parameters.reduced_axes(node)
    assert axes is not None
    return x.reduce(op, axes, nodes.attribute(node, "keepdims", 1))


def _total(x: Term, node: ir.Node) -> Term:
    return sum(map(x.like, nodes.present(node)[1:]), x)


def _layer_norm(x: Term, node: ir.Node) -> Term:
    first = parameters.axis_of(node, -1)
    assert first is not None
    axes = range(first, len(values.known_dims(x.value)))
    return x.like(formulas.layer_norm(x.editor, node.inputs, axes, parameters.epsilon(node)))


def _gemm(x: Term, node: ir.Node) -> Term:
    def factor(index: int, flag: str) -> Term:
        return x.like(nodes.required(node, index)).transpose((1, 0) if _number(node, flag) else (0, 1))

    product = factor(0, "transA") @ factor(1, "transB") * _number(node, "alpha")
    bias = nodes.operand(node, 2)
    return product if bias is None else product + x.like(bias) * _number(node, "beta")


def _as_reshape(x: Term, node: ir.Node) -> Term:
    return x.like(build.reshape(x.editor, x.value, values.known_shape(node.outputs[0])))


def _has_axes(node: ir.Node) -> bool:
    return bool(parameters.reduced_axes(node))


@dataclass(frozen=True)
class Recipe:
    """A formula for a node, from its first input. It writes the ops that `needs` lists.

    With `refused_as_listed`, it also helps where the target lists the op and a condition fails.
    """

    needs: str
    formula: Callable[[Term, ir.Node], Term]
    applies: Callable[[ir.Node], bool] = lambda _: True
    refused_as_listed: bool = False

    def write(self, editor: Editor, node: ir.Node) -> ir.Value:
        return self.formula(Term(editor, nodes.required(node)), node).value


def _is_static(node: ir.Node) -> bool:
    """With at least one axis, and none empty."""
    shape = values.static_shape(node.outputs[0])
    return shape is not None and shape != () and 0 not in shape


def _is_plain_norm(node: ir.Node) -> bool:
    """In float32, over known axes, and without its statistics as outputs."""
    is_single = values.dtype(node.inputs[0]) is ir.DataType.FLOAT
    return is_single and len(nodes.results(node)) == 1 and parameters.axis_of(node, -1) is not None


_SOFTPLUS = "Abs Mul Exp Add Sub Log Relu"
_EXPONENTIAL = "Min Div Exp Sub Mul Relu Add"

RECIPES = {
    "ReduceL1": Recipe("Abs ReduceSum", lambda x, n: _reduced("ReduceSum", x.op("Abs"), n), _has_axes),
    "ReduceSumSquare": Recipe("Mul ReduceSum", lambda x, n: _reduced("ReduceSum", x * x, n), _has_axes),
    "ReduceL2": Recipe("Mul ReduceSum Sqrt", lambda x, n: _reduced("ReduceSum", x * x, n).op("Sqrt"), _has_axes),
    "ReduceLogSum": Recipe("ReduceSum Log", lambda x, n: _reduced("ReduceSum", x, n).op("Log"), _has_axes),
    "GlobalAveragePool": Recipe("ReduceMean", partial(_reduced, "ReduceMean"), _has_axes),
    "GlobalMaxPool": Recipe("ReduceMax", partial(_reduced, "ReduceMax"), _has_axes),
    "Softsign": Recipe("Abs Add Div", lambda x, _: x / (x.op("Abs") + 1)),
    "Softplus": Recipe(_SOFTPLUS, lambda x, _: formulas.softplus(x)),
    "Mish": Recipe(f"{_SOFTPLUS} Tanh", lambda x, _: x * formulas.softplus(x).op("Tanh")),
    "Swish": Recipe("Mul Sigmoid", lambda x, n: x * (x * _number(n, "alpha")).op("Sigmoid")),
    "HardSigmoid": Recipe(
        "Mul Add Clip", lambda x, n: formulas.hard_sigmoid(x, _number(n, "alpha"), _number(n, "beta"))
    ),
    "HardSwish": Recipe("Mul Add Clip", lambda x, _: x * formulas.hard_sigmoid(x, 1 / 6, 0.5)),
    "Elu": Recipe(_EXPONENTIAL, lambda x, n: formulas.exponential_unit(x, _number(n, "alpha"))),
    "Celu": Recipe(
        _EXPONENTIAL,
        lambda x, n: formulas.exponential_unit(x, _number(n, "alpha"), _number(n, "alpha")),
        lambda node: _number(node, "alpha") > 0,
    ),
    "Selu": Recipe(_EXPONENTIAL, lambda x, n: formulas.exponential_unit(x, _number(n, "alpha")) * _number(n, "gamma")),
    "LeakyRelu": Recipe("Relu Sub Mul Add", lambda x, n: formulas.leaky(x, _number(n, "alpha"))),
    "PRelu": Recipe("Relu Sub Mul Add", lambda x, n: formulas.leaky(x, nodes.required(n, 1))),
    "Gelu": Recipe(
        "Div Erf Tanh Add Mul", lambda x, n: formulas.gelu(x, by_tanh=nodes.attribute(n, "approximate") == "tanh")
    ),
    "Reciprocal": Recipe("Div", lambda x, _: 1 / x),
    "Neg": Recipe("Mul", lambda x, _: x * -1),
    "Sum": Recipe("Add", _total, refused_as_listed=True),
    "Mean": Recipe("Add Div", lambda x, n: _total(x, n) / len(n.inputs), refused_as_listed=True),
    "Gemm": Recipe("MatMul Mul Add Transpose", _gemm, lambda node: not quantization.dq_of(node.inputs[0])),
    "LayerNormalization": Recipe("ReduceMean Sub Mul Add Sqrt Div", _layer_norm, _is_plain_norm),
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), Recipe("Reshape", _as_reshape, _is_static)),
}


def _space_to_depth(x: Term, node: ir.Node) -> Term:
    size = nodes.attribute(node, "blocksize")
    spans = [Span(start, parameters.TO_THE_END, size) for start in range(size)]
    parts = [build.slice_(x.editor, x.value, {2: rows, 3: columns}) for rows in spans for columns in spans]
    return x.like(build.concat(x.editor, parts, 1))


def _is_image_maximum(node: ir.Node) -> bool:
    shape = values.static_shape(node.inputs[0])
    is_image = shape is not None and len(shape) == 4 and 0 not in shape
    return is_image and parameters.reduced_axes(node) == [2, 3] and bool(nodes.attribute(node, "keepdims", 1))


def _is_more_than_a_layer(gemm: ir.Node) -> bool:
    """Whether it scales a product by constant weights, or adds a tensor that is computed."""
    addend = nodes.operand(gemm, 2)
    is_scaled = _number(gemm, "alpha") != 1 or _number(gemm, "beta") != 1
    return values.is_constant(gemm.inputs[1]) and (is_scaled or not (addend is None or quantization.is_weight(addend)))


def _minimum(x: Term, node: ir.Node) -> Term:
    return -(-x).op("Max", *(-x.like(value) for value in nodes.present(node)[1:]))


# These are tried first. They need ops that are no more basic, but that an accelerator is more likely to have.
FOR_ACCELERATORS = {
    "Einsum": Recipe("MatMul Mul Reshape Transpose", einsum.as_matmuls, einsum.is_products, refused_as_listed=True),
    "Gemm": Recipe("MatMul Mul Add", _gemm, _is_more_than_a_layer, refused_as_listed=True),
    "Min": Recipe("Neg Max", _minimum),
    "Mish": Recipe("Softplus Tanh Mul", lambda x, _: x * x.op("Softplus").op("Tanh")),
    "ReduceMax": Recipe("GlobalMaxPool", lambda x, _: x.op("GlobalMaxPool"), _is_image_maximum),
    "SpaceToDepth": Recipe(
        "Slice Concat", _space_to_depth, lambda node: nodes.opset(node) >= since.SLICE_INPUTS and _is_static(node)
    ),
}


def is_decomposable(node: ir.Node, context: Context) -> bool:
    """Whether `decompose` would rewrite the node, once the target refuses it."""
    return Decompose().rewrites(node, context)


def _decompose(node: ir.Node, context: Context) -> Decision:
    recipes = [table[nodes.op(node)] for table in (FOR_ACCELERATORS, RECIPES) if nodes.op(node) in table]
    decisions = [_by_recipe(recipe, node, context) for recipe in recipes]
    return next((decision for decision in decisions if isinstance(decision, Selection)), decisions[-1])


def _by_recipe(recipe: Recipe, node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    target = context.target
    if (target.lists(nodes.op(node)) and not recipe.refused_as_listed) or target.refusal(node) is None:
        return None
    is_real = values.dtype(x) in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    if not recipe.applies(node) or not (is_real or recipe.needs == "Reshape"):
        return Declined(node, "its type, shape or attributes have no exact decomposition")
    if missing := [op for op in recipe.needs.split() if not context.can_write(op) or not target.takes(op, x)]:
        return Declined(node, f"the target would not take its {missing[0]} either")
    return Selection.replacing(node, lambda editor: recipe.write(editor, node))
