"""Spells out what an older opset cannot say, with nodes of the present opset that it can."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.changes import schemas
from onnxfit.changes.opsets import splicing
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import families, parameters, permutations, since
from onnxfit.rewrite import build, formulas
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import ANY_OP, Context, Decision, NodeOptimizer, Rule, Selection
from onnxfit.rewrite.terms import Term
from onnxfit.shapes import rules
from onnxfit.targets import decompositions

Writer: TypeAlias = Callable[[Editor], ir.Value | Sequence[ir.Value]]


@dataclass(frozen=True)
class SpellOut(NodeOptimizer):
    """What it cannot spell it leaves, to be named later."""

    name = "opset"
    version: int = 0

    def rules(self) -> Mapping[str, Rule]:
        return {ANY_OP: self._rule}

    def _rule(self, node: ir.Node, _: Context) -> Decision:
        if nodes.opset(node) <= self.version or (write := self._writer(node)) is None:
            return None

        def apply(editor: Editor) -> None:
            new = write(editor.before(node))
            splicing.replace(editor, node, [new] if isinstance(new, ir.Value) else new)

        return Selection((node,), apply)

    def _writer(self, node: ir.Node) -> Writer | None:
        for feature in _FEATURES:
            is_lost = node.op_type in feature.ops and schemas.crosses(node, self.version, feature.first_opset)
            if is_lost and (write := feature.rule(node)) is not None:
                return write
        if (older := schemas.schema_at(node, self.version)) is None:
            return _recipe(node) or _function_body(node)
        if schemas.refused_type(node, older) is not None and node.op_type in _FOR_TYPES:
            return _FOR_TYPES[node.op_type](node)
        return None


def _recipe(node: ir.Node) -> Writer | None:
    if node.op_type == "Mish":  # its definition is shorter than its recipe, and every opset has Softplus
        return None
    recipe = decompositions.RECIPES.get(node.op_type)
    if recipe is None or not recipe.applies(node) or values.dtype(node.inputs[0]) not in families.FLOATS:
        return None
    return lambda editor: recipe.write(editor, node)


def _function_body(node: ir.Node) -> Writer | None:
    """The standard defines many ops in terms of others."""
    schema = normalize.schema(node.op_type, nodes.opset(node))
    if schema is None or nodes.bodies(node) or any(value.type is None for value in nodes.present(node)):
        return None
    plain = [n for n in schema.function_opset_versions if n <= nodes.opset(node)]  # type: ignore[attr-defined]
    by_types = [n for n in schema.context_dependent_function_opset_versions if n <= nodes.opset(node)]  # type: ignore[attr-defined]
    if by_types:
        types = [splicing.type_proto(value).SerializeToString() for value in node.inputs]
        proto = ir.serde.serialize_node(node).SerializeToString()
        data = schema.get_context_dependent_function_with_opset_version(max(by_types), proto, types)  # type: ignore[attr-defined]
    elif plain:
        data = schema.get_function_with_opset_version(max(plain))  # type: ignore[attr-defined]
    else:
        return None
    body = onnx.FunctionProto.FromString(data)
    if not body.node or any(entry.HasField("g") for inner in body.node for entry in inner.attribute):
        return None
    stated = (entry.default_value for entry in schema.attributes.values() if entry.default_value.type)
    arguments = {**{entry.name: ir.serde.deserialize_attribute(entry) for entry in stated}, **node.attributes}
    wanted = [name for name, value in zip(body.output, node.outputs) if value.name]
    return lambda editor: splicing.splice(editor, body.node, dict(zip(body.input, node.inputs)), wanted, arguments)


def _shape(node: ir.Node) -> Writer | None:
    if not node.attributes:
        return None
    span = parameters.Span(nodes.attribute(node, "start", 0), nodes.attribute(node, "end", parameters.TO_THE_END))
    return lambda editor: build.slice_(editor, editor.op("Shape", node.inputs[0]), {0: span})


def _softmax(node: ir.Node) -> Writer | None:
    """The old op takes in all the axes from its own on."""
    x = nodes.required(node)
    known = values.dims(x)
    axis = parameters.axis_of(node, -1)
    if nodes.attribute(node, "axis", -1) == -1 or (known and axis is not None and set(known[axis + 1 :]) <= {1}):
        return None
    if known is None or axis is None:
        return lambda editor: _softmax_of_any_rank(editor, node)
    to_last = (*(other for other in range(len(known)) if other != axis), axis)

    def write(editor: Editor) -> ir.Value:
        along_last = editor.copy(node, [build.transpose(editor, x, to_last)], axis=-1).outputs[0]
        return build.transpose(editor, along_last, permutations.inverse(to_last))

    return write


def _softmax_of_any_rank(editor: Editor, node: ir.Node) -> ir.Value:
    x = nodes.required(node)
    axis = nodes.attribute(node, "axis")
    shape = editor.op("Shape", x)
    length = editor.op("Gather", shape, editor.integers([axis]))
    three_axes = build.concat(editor, [editor.integers([0]), length, editor.integers([-1])], 0)
    rows = editor.op("Flatten", x, axis=axis)
    turned = editor.op("Transpose", editor.op("Reshape", rows, three_axes), perm=[0, 2, 1])
    along_last = editor.copy(node, [turned], axis=-1).outputs[0]
    return editor.op("Reshape", editor.op("Transpose", along_last, perm=[0, 2, 1]), shape)


def _uneven_split(node: ir.Node) -> Writer | None:
    if "num_outputs" not in node.attributes:
        return None
    x = nodes.required(node)
    axis = nodes.attribute(node, "axis", 0)
    count = len(node.outputs)
    sizes = rules.split_sizes(node)
    if sizes is not None and None not in sizes and len(set(sizes)) == 1:
        return None

    def write(editor: Editor) -> Sequence[ir.Value]:
        length = editor.op("Gather", editor.op("Shape", x), editor.integers([axis]))
        each = editor.op("Div", editor.op("Add", length, editor.integers([count - 1])), editor.integers([count]))
        ends = [editor.op("Mul", each, editor.integers([index])) for index in range(count + 1)]
        return [editor.op("Slice", x, *ends[index : index + 2], editor.integers([axis])) for index in range(count)]

    return write


def _computed_split(node: ir.Node) -> Writer | None:
    sizes = nodes.operand(node, 1)
    if sizes is None or values.is_constant(sizes):
        return None

    def write(editor: Editor) -> Sequence[ir.Value]:
        axes = editor.integers([nodes.attribute(node, "axis", 0)])
        start = editor.integers([0])
        parts = []
        for index in range(len(node.outputs)):
            end = editor.op("Add", start, editor.op("Gather", sizes, editor.integers([index])))
            parts.append(editor.op("Slice", node.inputs[0], start, end, axes))
            start = end
        return parts

    return write


def _on_every_axis(editor: Editor, given: ir.Value, others: ir.Value, places: Sequence[int], count: int) -> ir.Value:
    """A vector of `count` elements that has `given` at `places`, and those of `others` elsewhere."""
    order = [count + places.index(place) if place in places else place for place in range(count)]
    return editor.op("Gather", build.concat(editor, [others, given], 0), editor.integers(order))


def _pad_axes(node: ir.Node) -> Writer | None:
    axes = parameters.listed(node, "axes", 3)
    rank = values.rank(node.inputs[0])
    if not axes or rank is None:
        return None
    places = [side + axis for side in (0, rank) for axis in parameters.positive(axes, rank)]

    def write(editor: Editor) -> Sequence[ir.Value]:
        pads = _on_every_axis(editor, nodes.required(node, 1), editor.integers([0] * 2 * rank), places, 2 * rank)
        return editor.copy(node, [node.inputs[0], pads, node.inputs[2]]).outputs

    return write


def _resize_axes(node: ir.Node) -> Writer | None:
    x = nodes.required(node)
    rank = values.rank(x)
    crops = nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    stretches = nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if "axes" not in node.attributes or rank is None or crops or not stretches:
        return None
    axes = parameters.positive(nodes.attribute(node, "axes"), rank)

    def write(editor: Editor) -> Sequence[ir.Value]:
        if (sizes := parameters.resize_sizes(node)) is not None:
            inputs = [x, None, None, _on_every_axis(editor, sizes, editor.op("Shape", x), axes, rank)]
        else:
            ones = editor.constant(np.ones(rank), np.float32)
            inputs = [x, None, _on_every_axis(editor, nodes.required(node, 2), ones, axes, rank)]
        return editor.copy(node, inputs, axes=None).outputs

    return write


def _triangle(node: ir.Node) -> Writer | None:
    x = nodes.required(node)
    kind = values.dtype(x)
    if kind is None or kind is ir.DataType.STRING:
        return None

    def write(editor: Editor) -> ir.Value:
        shape = Term(editor, x).shape()
        return formulas.triangle(node, shape.gather(-2), shape.gather(-1)).value

    return write


def _group_norm(node: ir.Node) -> Writer | None:
    """As InstanceNormalization over the groups, which runtimes know as a pattern."""
    x = nodes.required(node)
    if (rank := values.rank(x)) is None:
        return None
    groups = nodes.attribute(node, "num_groups")

    def write(editor: Editor) -> ir.Value:
        grouped = editor.op("Reshape", x, editor.integers([0, groups, -1]))
        unit = [editor.constant_like(x, np.full(groups, number)) for number in (1, 0)]
        normal = editor.op("InstanceNormalization", grouped, *unit, epsilon=nodes.attribute(node, "epsilon"))
        result = editor.op("Reshape", normal, editor.op("Shape", x))
        for op, value in zip(("Mul", "Add"), nodes.present(node)[1:]):
            result = editor.op(op, result, build.unsqueeze(editor, value, range(1, rank - 1)))
        return result

    return write


def _half_layer_norm(node: ir.Node) -> Writer | None:
    """Its statistics are taken in float32."""
    if values.dtype(node.inputs[0]) is not ir.DataType.FLOAT16 or len(nodes.results(node)) > 1:
        return None
    return _by_way_of(ir.DataType.FLOAT, node)


def _by_way_of(kind: ir.DataType, node: ir.Node) -> Writer | None:
    """The op on another type, which holds every value of its inputs."""
    own = values.dtype(node.inputs[0])
    if own is None:
        return None

    def write(editor: Editor) -> ir.Value:
        inputs = [editor.op("Cast", x, to=int(kind)) if values.dtype(x) is own else x for x in node.inputs]
        result = editor.copy(node, inputs).outputs[0]
        return editor.op("Cast", result, to=int(own)) if values.dtype(node.outputs[0]) is own else result

    return write


def _as_int32(node: ir.Node) -> Writer | None:
    kind = values.dtype(node.inputs[0])
    is_short = kind is not None and (kind is ir.DataType.BOOL or (kind.is_integer() and kind.bitwidth < 32))
    return _by_way_of(ir.DataType.INT32, node) if is_short else None


def _extreme(editor: Editor, comparison: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return editor.op("Where", editor.op(comparison, a, b), a, b)


def _integer_extremes(node: ir.Node) -> Writer | None:
    """Min, Max, Clip and Relu."""
    if (widened := _as_int32(node)) is not None:
        return widened

    def write(editor: Editor) -> ir.Value:
        result = nodes.required(node)
        if node.op_type == "Relu":
            return _extreme(editor, "Greater", result, editor.constant_like(result, 0))
        for position, other in enumerate(node.inputs[1:], 1):
            is_floor = node.op_type == "Max" or (node.op_type == "Clip" and position == 1)
            result = result if other is None else _extreme(editor, "Greater" if is_floor else "Less", result, other)
        return result

    return write if values.dtype(node.inputs[0]) in (ir.DataType.INT32, ir.DataType.INT64) else None


def _mixed_power(node: ir.Node) -> Writer | None:
    base = nodes.required(node)
    kind = values.dtype(base)
    if kind is None or kind not in families.FLOATS:
        return None
    return lambda editor: editor.op("Pow", base, editor.op("Cast", node.inputs[1], to=int(kind)))


def _zeros_in_target(node: ir.Node) -> Writer | None:
    """The result has no elements."""
    shape = values.static_shape(node.outputs[0])
    if not nodes.attribute(node, "allowzero") or shape is None or symbolic.product(shape) != 0:
        return None
    return lambda editor: editor.constant_like(node.outputs[0], np.zeros(shape))


def _open_length_in_target(node: ir.Node) -> Writer | None:
    """Without `allowzero`, a -1 cannot be solved once the batch is empty."""
    target = values.contents(node.inputs[1])
    after = values.dims(node.outputs[0])
    if not nodes.attribute(node, "allowzero") or target is None or after is None or -1 not in target.tolist():
        return None
    axis = target.tolist().index(-1)
    if not isinstance(length := after[axis], int) or length == 0:
        return None

    def write(editor: Editor) -> Sequence[ir.Value]:
        gap = editor.integers(length + 1 if other == axis else 0 for other in range(len(after)))
        return editor.copy(node, [node.inputs[0], editor.op("Add", node.inputs[1], gap)]).outputs

    return write


class _Feature(NamedTuple):
    """Something that these ops gained with an opset. The rule declines a node that does not use it."""

    ops: Collection[str]
    first_opset: int
    rule: Callable[[ir.Node], Writer | None]


_FEATURES = (
    _Feature(families.SOFTMAX, since.SOFTMAX_ON_ONE_AXIS, _softmax),
    _Feature({"Split"}, since.SPLIT_INPUT, _computed_split),
    _Feature({"Reshape"}, since.ALLOW_ZERO, _zeros_in_target),
    _Feature({"Reshape"}, since.ALLOW_ZERO, _open_length_in_target),
    _Feature({"Trilu"}, since.TRILU, _triangle),
    _Feature({"Shape"}, since.SHAPE_BOUNDS, _shape),
    _Feature({"LayerNormalization"}, since.LAYER_NORM, _half_layer_norm),
    _Feature({"Pad"}, since.PAD_AND_RESIZE_AXES, _pad_axes),
    _Feature({"Resize"}, since.PAD_AND_RESIZE_AXES, _resize_axes),
    _Feature({"Split"}, since.SPLIT_COUNT, _uneven_split),
    _Feature({"GroupNormalization"}, since.GROUP_NORM_BY_CHANNEL, _group_norm),
)
# For a node whose op took its element type only later.
_FOR_TYPES: dict[str, Callable[[ir.Node], Writer | None]] = {
    **dict.fromkeys(("Min", "Max", "Clip", "Relu"), _integer_extremes),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Equal", "ReduceMax", "ReduceMin"), _as_int32),
    "Pow": _mixed_power,
}
