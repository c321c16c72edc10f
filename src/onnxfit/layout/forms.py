"""The form that an op takes when its tensors are transposed, for ops that only need their axes renamed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeAlias, TypeVar

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.layout import axes as axis_maps
from onnxfit.ops import families, parameters, permutations
from onnxfit.ops.permutations import Perm, permuted
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context

Change = TypeVar("Change", bound=Hashable)
Inputs: TypeAlias = Sequence[ir.Value | None]


@dataclass(frozen=True)
class Form(Generic[Change]):
    """An op on the other side of the cut.

    `reads` and `writes` say how each input and output changes. `write` gets the inputs, changed, and
    returns the changed outputs of `replaces`, which is the op itself unless it is given.
    `cost` is the extra work, in bytes transposed; it is negative where the other form is cheaper.
    """

    reads: Mapping[int, Change]
    writes: Mapping[int, Change]
    write: Callable[[Editor, Inputs], ir.Value | Sequence[ir.Value]]
    cost: float = 0
    replaces: ir.Node | None = None


@dataclass(frozen=True)
class Entry:
    """The tensor by which the search reached a node, and the permutation asked of it."""

    node: ir.Node
    perm: Perm
    input: int | None  # None for an output
    context: Context


Handler: TypeAlias = Callable[[Entry], Form[Perm] | None]


def same_rank(
    entry: Entry,
    write: Callable[[Editor, Inputs], ir.Value | Sequence[ir.Value]],
    data: Sequence[int] = (0,),
    cost: float = 0,
) -> Form[Perm] | None:
    """For an op whose data inputs and outputs all take the one permutation."""
    written = [index for index, value in enumerate(entry.node.outputs) if value.name]
    if entry.input not in (None, *data) or any(values.rank(entry.node.outputs[i]) != len(entry.perm) for i in written):
        return None
    return Form(dict.fromkeys(data, entry.perm), dict.fromkeys(written, entry.perm), write, cost)


def copied(entry: Entry, data: Sequence[int] = (0,), **changed: object) -> Form[Perm] | None:
    return same_rank(entry, lambda editor, inputs: editor.copy(entry.node, inputs, **changed).outputs, data)


def _broadcasting(entry: Entry) -> Form[Perm] | None:
    inputs = entry.node.inputs
    if any(values.rank(value) is None for value in inputs):
        return None
    return copied(entry, [index for index, value in enumerate(inputs) if not is_single(value)])


def is_single(value: ir.Value | None) -> bool:
    """One element broadcasts the same way in every layout."""
    return (known := values.dims(value)) is not None and set(known) <= {1}


def _quantization(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    if quantization.is_per_tensor(node):
        return copied(entry, axis=None)
    if (
        (axis := quantization.axis(node)) is None
        or values.static_shape(node.inputs[1]) is None
        or quantization.fault(node)
    ):
        return None
    data = range(len(nodes.present(node))) if quantization.block_size(node) else (0,)
    return copied(entry, data, axis=entry.perm.index(axis))


def _one_axis(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    op = nodes.op(node)
    if (axis := parameters.axis_of(node, -1 if op in ("LpNormalization", "TopK") else 0)) is None:
        return None
    data = range(len(node.inputs)) if op in ("Concat", "GatherElements") else (0,)
    if any(values.rank(node.inputs[index]) != len(entry.perm) for index in data):
        return None
    return copied(entry, data, axis=entry.perm.index(axis))


def _cumulative(entry: Entry) -> Form[Perm] | None:
    if (axis := values.scalar(entry.node.inputs[1])) is None:
        return None
    moved = entry.perm.index(int(axis) % len(entry.perm))
    return same_rank(entry, lambda e, x: e.copy(entry.node, [x[0], e.constant(moved, "int64")]).outputs)


def _softmax(entry: Entry) -> Form[Perm] | None:
    if (axes := parameters.softmax_axes(entry.node)) is None or values.rank(entry.node.inputs[0]) != len(entry.perm):
        return None
    moved = [entry.perm.index(axis) for axis in axes]
    # Before opset 13 no axis may cross the point where the input is flattened. Hardmax's ties go by order.
    if nodes.opset(entry.node) < 13 and (moved if entry.node.op_type == "Hardmax" else sorted(moved)) != axes:
        return None
    return copied(entry, axis=min(moved))


def _pad(entry: Entry) -> Form[Perm] | None:
    node, widths = entry.node, parameters.pad_widths(entry.node)
    if widths is None:
        if nodes.operand(node, 3) is not None:
            return None
        order = [*entry.perm, *(axis + len(entry.perm) for axis in entry.perm)]
        return same_rank(
            entry, lambda e, x: e.copy(node, [x[0], e.op("Gather", x[1], e.integers(order)), *x[2:]]).outputs
        )
    moved = permuted(widths, entry.perm)
    attributes = {name: attr for name, attr in node.attributes.items() if name != "pads"}
    return same_rank(entry, lambda e, x: build.pad(e, first(x), moved, nodes.operand(node, 2), **attributes))


def first(inputs: Inputs) -> ir.Value:
    assert inputs[0] is not None
    return inputs[0]


def _slice(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    axes, count = parameters.listed(node, "axes", 3), values.static_shape(nodes.operand(node, 1))
    if axes is None or not (axes or count or "starts" in node.attributes):
        return None
    axes = axes or list(range(count[0] if count else len(nodes.attribute(node, "starts"))))
    moved = [entry.perm.index(axis) for axis in parameters.positive(axes, len(entry.perm))]
    if nodes.opset(node) < 10:
        return copied(entry, axes=moved)

    def write(editor: Editor, x: Inputs) -> Sequence[ir.Value]:
        return editor.copy(node, [*x[:3], editor.constant_like(nodes.required(node, 1), moved), *x[4:]]).outputs

    return same_rank(entry, write)


def _per_axis_operand(entry: Entry) -> Form[Perm] | None:
    """Tile, Expand and ConstantOfShape, whose last input has one number for each axis."""
    node = entry.node
    if values.static_shape(node.inputs[-1]) != (len(entry.perm),):
        return None
    data = () if nodes.op(node) == "ConstantOfShape" else (0,)
    if data and values.rank(node.inputs[0]) is None:
        return None

    def write(editor: Editor, x: Inputs) -> Sequence[ir.Value]:
        return editor.copy(node, [*x[:-1], editor.op("Gather", x[-1], editor.integers(entry.perm))]).outputs

    return same_rank(entry, write, data)


def _shape(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    if entry.input is None:
        return None
    wanted = permutations.inverse(entry.perm)[nodes.attribute(node, "start") : nodes.attribute(node, "end")]

    def write(editor: Editor, x: Inputs) -> ir.Value:
        if nodes.op(node) == "Size":
            return editor.op("Size", x[0])
        return editor.op("Gather", editor.op("Shape", x[0]), editor.integers(wanted))

    return Form({0: entry.perm}, {}, write)


def _dropping(
    entry: Entry,
    dropped: Sequence[int],
    write: Callable[[Editor, Inputs, list[int]], ir.Value | Sequence[ir.Value]],
) -> Form[Perm] | None:
    """For an op whose output lacks some axes of input 0. `write` also gets where those now are."""
    if entry.input not in (None, 0):
        return None
    wide = entry.perm if entry.input == 0 else axis_maps.with_axes(entry.perm, dropped)
    moved = [wide.index(axis) for axis in dropped]
    return Form({0: wide}, {0: permutations.without(wide, dropped)}, lambda e, x: write(e, x, moved))


def _reduction(entry: Entry) -> Form[Perm] | None:
    node, op = entry.node, nodes.op(entry.node)
    if not (axes := parameters.reduced_axes(node)) or op == "GlobalLpPool":
        return None
    keep = nodes.attribute(node, "keepdims", 1)
    reduce_op = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}.get(op, op)
    if not entry.context.can_write(reduce_op):
        return None

    def write(editor: Editor, x: Inputs, moved: list[int]) -> ir.Value:
        if op in families.ARG_REDUCE:
            return editor.copy(node, x, axis=moved[0]).outputs[0]
        spatial = sorted(moved) == list(range(2, values.rank(x[0]) or 0))
        pools = keep and spatial and reduce_op == "ReduceMean" and values.dtype(x[0]) is ir.DataType.FLOAT
        if pools and entry.context.can_write("GlobalAveragePool"):  # stays in the runtime's blocked layout
            return editor.op("GlobalAveragePool", x[0])
        return build.reduce(editor, reduce_op, first(x), sorted(moved), keep)

    if keep:
        return same_rank(entry, lambda e, x: write(e, x, [entry.perm.index(axis) for axis in axes]))
    return _dropping(entry, axes, write)


def _gather(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    axis, index_rank = parameters.axis_of(node), values.rank(node.inputs[1])
    if axis is None or index_rank not in (0, 1) or quantization.is_weight(node.inputs[0]):
        return None
    if index_rank == 1:
        return copied(entry, axis=entry.perm.index(axis))
    return _dropping(entry, [axis], lambda e, x, moved: e.copy(node, x, axis=moved[0]).outputs)


def _squeeze(entry: Entry) -> Form[Perm] | None:
    axes, rank = parameters.listed(entry.node, "axes", 1), values.rank(entry.node.inputs[0])
    if not axes or rank is None:
        return None
    return _dropping(entry, parameters.positive(axes, rank), lambda e, x, at: build.squeeze(e, first(x), sorted(at)))


def _unsqueeze(entry: Entry) -> Form[Perm] | None:
    axes, rank = parameters.listed(entry.node, "axes", 1), values.rank(entry.node.outputs[0])
    if not axes or rank is None or entry.input not in (None, 0):
        return None
    added = parameters.positive(axes, rank)
    wide = entry.perm if entry.input is None else axis_maps.with_axes(entry.perm, added)
    moved = sorted(map(wide.index, added))
    return Form({0: permutations.without(wide, added)}, {0: wide}, lambda e, x: build.unsqueeze(e, first(x), moved))


def reshape(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    before, after = values.dims(node.inputs[0]), values.dims(node.outputs[0])
    if before is None or after is None or entry.input not in (None, 0):
        return None
    incoming = entry.perm if entry.input == 0 else axis_maps.through_reshape(after, before, entry.perm)
    outgoing = axis_maps.through_reshape(before, after, entry.perm) if entry.input == 0 else entry.perm
    if incoming is None or outgoing is None:
        return None
    target, order = permuted(after, outgoing), outgoing
    form: Form[Perm] = Form({0: incoming}, {0: outgoing}, lambda e, x: build.reshape(e, first(x), target))
    if build.reshape_operand(permuted(before, incoming), target) is not None:
        return form
    operand = values.contents(nodes.operand(node, 1))
    if operand is None or 0 in operand.tolist():  # a 0 copies the length at its own position
        return None
    return replace(form, write=lambda e, x: e.copy(node, [x[0], e.op("Gather", x[1], e.integers(order))]).outputs)


def _transpose(entry: Entry) -> Form[Perm] | None:
    """A Transpose to or from a third layout serves either side, by another permutation."""
    node, own = entry.node, permutations.perm_of(entry.node)
    if own is None:
        return None
    x = nodes.required(node)
    if entry.input is None:
        other, dims = permuted(own, entry.perm), values.dims(x)
    else:
        other = permuted(permutations.inverse(entry.perm), own)
        dims = None if (known := values.dims(x)) is None else permuted(known, entry.perm)
    gain = permutations.moves_data(own, values.dims(x)) - permutations.moves_data(other, dims)
    reads, writes = ({}, {0: entry.perm}) if entry.input is None else ({0: entry.perm}, {})
    cost = -gain * values.nominal_bytes(node.outputs[0])
    return Form(reads, writes, lambda e, inputs: e.op("Transpose", inputs[0], perm=other), cost)


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(families.UNARY, copied),
    **dict.fromkeys(families.BROADCASTING, _broadcasting),
    **dict.fromkeys(families.QDQ, _quantization),
    **dict.fromkeys(("Concat", "Split", "LpNormalization", "TopK", "GatherElements"), _one_axis),
    **dict.fromkeys(families.SOFTMAX, _softmax),
    **dict.fromkeys(families.REDUCE | families.ARG_REDUCE | families.GLOBAL_POOL, _reduction),
    **dict.fromkeys(("Tile", "Expand", "ConstantOfShape"), _per_axis_operand),
    **dict.fromkeys(("Shape", "Size"), _shape),
    "CumSum": _cumulative,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
