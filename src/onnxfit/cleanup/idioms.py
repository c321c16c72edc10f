"""Roundabout spellings that exporters are known for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.cleanup import barriers
from onnxfit.graph import nodes, tags, tensors, values
from onnxfit.ops import families, parameters, since
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection
from onnxfit.shapes import rules as shape_rules

_MAX_SIBLINGS = 64
_FILL_TYPES = (
    families.FLOATS | {ir.DataType.BOOL} | {kind for kind in ir.DataType if kind.is_integer() and kind.bitwidth >= 8}
)
_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)
_KEEPS_A_FILL = families.MOVING - {"Split"} | {"Cast", "ReduceSum"}


class SimplifyIdioms(NodeOptimizer):
    """Rewrites Slices that tile an axis as a Split, and drops needless sequences, Expands and Reshapes."""

    name = "idioms"

    def rules(self) -> Mapping[str, Rule]:
        return {
            **dict.fromkeys(_KEEPS_A_FILL, _moved_fill),
            **dict.fromkeys(families.BROADCASTING - {"PRelu"}, _expanded_operand),
            **dict.fromkeys(("Squeeze", "Unsqueeze"), lambda n, c: _moved_fill(n, c) or _keepdims(n)),
            "Slice": lambda n, c: _open_reversal(n) or _moved_fill(n, c) or _tiling_slices(n, c),
            "Reshape": lambda n, c: _moved_fill(n, c) or _flattened_product(n),
            "If": lambda n, _: barriers.branches_of_two_shapes(n),
            "SequenceAt": _sequence_element,
            "ConcatFromSequence": _sequence_concat,
            "Range": _scalar_bounds,
            "ScatterND": _full_overwrite,
        }


def _moved_fill(node: ir.Node, _: Context) -> Decision:
    """A tensor of one value that is too large to store is still one after it is moved about."""
    fill = nodes.source(node.inputs[0], "ConstantOfShape")
    shape = values.static_shape(node.outputs[0])
    kind = values.dtype(node.outputs[0])
    if fill is None or shape is None or kind is None:
        return None
    element = parameters.fill_element(fill)
    if nodes.op(node) in ("Cast", "ReduceSum"):
        exact = (0, 1) if nodes.op(node) == "Cast" else (0,)
        if element.item() not in exact or kind not in _FILL_TYPES:
            return None
    value = tensors.as_tensor(element.astype(kind.numpy()).reshape(1))
    return Selection.replacing(node, lambda editor: editor.op("ConstantOfShape", editor.integers(shape), value=value))


def _expanded_operand(node: ir.Node, _: Context) -> Decision:
    if nodes.opset(node) < since.BROADCASTING_VARIADICS:
        return None
    for index, value in enumerate(node.inputs):
        if (expand := nodes.private_source(value, "Expand")) is None:
            continue
        inputs = [expand.inputs[0] if position == index else other for position, other in enumerate(node.inputs)]
        result = shape_rules.broadcast([values.dims(other) for other in inputs])
        if result is not None and tuple(result) == values.dims(node.outputs[0]):
            return _with_inputs(node, inputs)
    return None


def _with_inputs(node: ir.Node, inputs: list[ir.Value | None]) -> Selection:
    return Selection.replacing(node, lambda editor: editor.copy(node, inputs).outputs)


def _keepdims(node: ir.Node) -> Decision:
    reduction = nodes.private_source(node.inputs[0], *families.REDUCE, *families.ARG_REDUCE)
    axes = parameters.listed(node, "axes", 1)
    keep = int(nodes.op(node) == "Unsqueeze")
    if reduction is None or not axes or nodes.attribute(reduction, "keepdims", 1) == keep:
        return None
    rank = values.rank(node.outputs[0] if keep else node.inputs[0])
    if rank is None or sorted(parameters.positive(axes, rank)) != parameters.reduced_axes(reduction):
        return None
    return Selection.replacing(node, lambda editor: editor.copy(reduction, reduction.inputs, keepdims=keep).outputs)


def _flattened_product(node: ir.Node) -> Decision:
    """TensorFlow's tensordot flattens its input to a matrix and back, which hides the axes from the layout cut."""
    matmul = nodes.private_source(node.inputs[0], "MatMul")
    after = values.dims(node.outputs[0])
    if matmul is None or not after or any(values.rank(value) != 2 for value in matmul.inputs):
        return None
    rows = nodes.required(matmul)
    turn = nodes.private_source(rows, "Transpose")  # merge-transposes may have put it after the flattening
    flatten = nodes.source(rows if turn is None else turn.inputs[0], "Reshape", "Flatten")
    if flatten is None or after[-1] != values.known_dims(matmul.inputs[1])[1]:
        return None
    x = nodes.required(flatten)
    unflattened = (*after[:-1], values.known_dims(rows)[1])
    if turn is None and values.dims(x) == unflattened:
        return Selection.replacing(node, lambda editor: editor.op("MatMul", x, matmul.inputs[1]))
    if turn is None or values.rank(x) != len(after) or not build.can_reshape(values.dims(rows), unflattened):
        return None
    return Selection.replacing(node, lambda e: e.op("MatMul", build.reshape(e, rows, unflattened), matmul.inputs[1]))


class _Interval(NamedTuple):
    """What a Slice takes of the one axis that it cuts."""

    axis: int
    taken: range


def _interval(node: ir.Node) -> _Interval | None:
    spans = parameters.slice_spans(node)
    known = values.dims(node.inputs[0])
    if nodes.op(node) != "Slice" or spans is None or len(spans) != 1 or known is None:
        return None
    ((axis, span),) = spans.items()
    length = known[axis]
    return _Interval(axis, span.indices(length)) if isinstance(length, int) and span.step == 1 else None


def _tiling_slices(node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    if tags.part(node):  # each part of a split takes its rows only when its turn comes
        return None
    if not 1 < values.use_count(x) <= _MAX_SIBLINGS or (own := _interval(node)) is None or quantization.dq_of(x):
        return None
    axis = own.axis
    parts = {}
    for reader in x.consumers():
        if nodes.op(reader) == "Slice" and reader.graph is node.graph and reader.inputs[0] is x:
            found = _interval(reader)
            if found is not None and found.axis == axis and found.taken:
                parts[found.taken] = reader
    ordered = sorted(parts, key=lambda part: part.start)
    ends = [0, *(part.stop for part in ordered)]
    if len(parts) < 2 or ends != [*(part.start for part in ordered), values.known_dims(x)[axis]]:
        return None
    if values.is_constant(x) or not context.target.takes("Split", x):
        return Declined(node, "it cuts a weight, or the target does not take Split")

    def apply(editor: Editor) -> None:
        assert node.graph is not None
        sizes = [end - start for start, end in itertools.pairwise(ends)]
        for part, value in zip(ordered, build.split(editor.after(x, node.graph), x, axis, sizes)):
            editor.replace_node(parts[part], value)

    return Selection((node, *parts.values()), apply)


def _sequence_element(node: ir.Node, _: Context) -> Decision:
    maker = nodes.source(node.inputs[0], "SequenceConstruct", "SplitToSequence")
    position = values.scalar(node.inputs[1])
    if maker is None or position is None:
        return None
    index = int(position)
    if nodes.op(maker) == "SequenceConstruct":
        in_range = -len(maker.inputs) <= index < len(maker.inputs)
        return Selection.bypassing(node, nodes.present(maker)[index]) if in_range else None
    x = nodes.required(maker)
    axis = parameters.axis_of(maker)
    split = nodes.operand(maker, 1)
    drops_axis = not nodes.attribute(maker, "keepdims", 1)
    if drops_axis and split is not None:
        return Declined(node, "runtimes disagree on keepdims=0 beside a split")
    sizes = [1] if split is None else values.integers(split)
    if axis is None or not sizes or not isinstance(length := values.known_dims(x)[axis], int):
        return Declined(node, "the pieces of the sequence are not known")
    if values.rank(split):
        ends = list(itertools.accumulate(sizes))
    else:  # one size for every piece
        ends = [*range(sizes[0], length, max(sizes[0], 1)), length]
    if not -len(ends) <= index < len(ends):
        return None
    span = parameters.Span([0, *ends][index % len(ends)], ends[index])
    dropped = [axis] if drops_axis else []
    return Selection.replacing(
        node, lambda editor: build.squeeze(editor, build.slice_(editor, x, {axis: span}), dropped)
    )


def _sequence_concat(node: ir.Node, _: Context) -> Decision:
    if (maker := nodes.source(node.inputs[0], "SequenceConstruct")) is None:
        return None
    axis = nodes.attribute(node, "axis")
    added = [axis] if nodes.attribute(node, "new_axis") else []
    return Selection.replacing(
        node,
        lambda e: build.concat(e, [build.unsqueeze(e, value, added) for value in nodes.present(maker)], axis),
    )


def _full_overwrite(node: ir.Node, _: Context) -> Decision:
    """`x[:] = y`"""
    shape = values.static_shape(node.inputs[0])
    indices = values.static_shape(node.inputs[1])
    if not shape or indices != (shape[0], 1) or nodes.attribute(node, "reduction", "none") != "none":
        return None
    overwrites_all = values.integers(node.inputs[1]) == list(range(shape[0]))
    return Selection.bypassing(node, nodes.required(node, 2)) if overwrites_all else None


def _scalar_bounds(node: ir.Node, _: Context) -> Decision:
    """Runtimes take a one-element vector for a bound, but the checker refuses it once it can see the shape."""
    if not any(values.dims(value) == (1,) for value in node.inputs):
        return None

    def write(editor: Editor) -> ir.Value:
        bounds = (build.squeeze(editor, v, [0] if values.dims(v) == (1,) else []) for v in nodes.present(node))
        return editor.copy(node, bounds).outputs[0]

    return Selection.replacing(node, write)


def _open_reversal(node: ir.Node) -> Decision:
    """ONNX Runtime reads a negative step with the largest integer as its end as "to the front".

    Shape inference reads it as "nothing", and would refuse the model once another shape became known.
    """
    ends = values.array(nodes.operand(node, 2))
    steps = values.array(nodes.operand(node, 4))
    if ends is None or steps is None or ends.shape != steps.shape:
        return None
    if not (is_open := (steps < 0) & np.isin(ends, _LARGEST_INTEGERS)).any():
        return None

    def write(editor: Editor) -> ir.Value:
        to_the_front = editor.constant(np.where(is_open, np.iinfo(ends.dtype).min, ends), ends.dtype)
        return editor.copy(node, [*node.inputs[:2], to_the_front, *node.inputs[3:]]).outputs[0]

    return Selection.replacing(node, write)
