"""The form that an op takes when its tensors are transposed, for ops that only need their axes renamed.

The op's index map says which tensors change and how. Only ops that list axes in an operand need a writer here.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeAlias, TypeVar

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import families, maps, parameters, permutations, reshapes, since
from onnxfit.ops.index_map import IndexMap, Labels
from onnxfit.ops.permutations import Perm, permuted
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import nonempty

Change = TypeVar("Change", bound=Hashable)
Inputs: TypeAlias = Sequence[ir.Value | None]
Write: TypeAlias = Callable[[Editor, Inputs], ir.Value | Sequence[ir.Value]]


@dataclass(frozen=True)
class Form(Generic[Change]):
    """An op on the other side of the cut.

    `reads` and `writes` say how each input and output changes. `write` gets the inputs, changed, and
    returns the changed outputs of `replaces`, which is the op itself unless it is given.
    `cost` is the extra work, in bytes transposed; it is negative where the other form is cheaper.
    """

    reads: Mapping[int, Change]
    writes: Mapping[int, Change]
    write: Write
    cost: float = 0
    replaces: ir.Node | None = None


class ExtraForm(enum.StrEnum):
    """Forms that some runtime runs slowly or wrongly, so a target has to ask for them. docs/runtimes.md says which."""

    LAYER_NORM = "layer-norm"  # spelled out, over the channel axis
    BATCH_NORM = "batch-norm"  # as a Mul and an Add, with the channels last
    GLOBAL_POOL = "global-pool"  # as a reduction, with the channels last
    PRELU = "prelu"  # with its slopes along another axis than the second
    IMAGE_CONV = "image-conv"  # the MatMul of a 2-D image as a Conv, although the device is channels-last
    SEQUENCE_CONV = "sequence-conv"  # a MatMul or Gemm of anything but a 2-D image, as a Conv


@dataclass(frozen=True)
class Entry:
    """The tensor by which the search reached a node, and the permutation asked of it."""

    node: ir.Node
    perm: Perm
    input: int | None  # None for an output
    context: Context
    extra_forms: frozenset[ExtraForm] = frozenset()


Handler: TypeAlias = Callable[[Entry], Form[Perm] | None]


def own_form(entry: Entry) -> Form[Perm] | None:
    """The same op, on tensors whose axes have the order that the entry asks for."""
    node = entry.node
    op = nodes.op(node)
    if op in _WITHOUT_INDEX_MAP:
        return _WITHOUT_INDEX_MAP[op](entry)
    described = maps.index_map(node)
    moved = None if described is None else _moved(described, entry)
    if described is None or moved is None or _puts_empty_batch_in_image(entry):
        return None
    reads = {}
    for index, labels in described.inputs.items():
        value = nodes.operand(node, index)
        if value is not None and _is_changed(value, labels, moved.inputs[index]):
            reads[index] = _permutation(labels, moved.inputs[index])
    if entry.input is not None:
        reads[entry.input] = entry.perm
    writes = {
        index: _permutation(described.outputs[index], moved.outputs[index])
        for index, value in enumerate(node.outputs)
        if value.name
    }
    write = _WRITERS.get(op, _respelled)(entry, described, moved)
    return None if write is None else Form(reads, writes, write)


def _puts_empty_batch_in_image(entry: Entry) -> bool:
    """Convolutions and pools take an empty batch, but no other empty axis."""
    if entry.perm[:1] == (0,) or nodes.op(entry.node) not in families.CONVOLUTION | families.POOL:
        return False
    known = values.dims(entry.node.inputs[0])
    return known is None or not symbolic.never_zero(known[0])


def _moved(described: IndexMap, entry: Entry) -> IndexMap | None:
    """In each tensor, the labels that it shares with the entry take the entry's new order. The others stay."""
    if len(described.outputs) != len(entry.node.outputs) or len({len(labels) for labels in described.outputs}) > 1:
        return None
    labels = described.outputs[0] if entry.input is None else described.inputs.get(entry.input)
    if labels is None or len(labels) != len(entry.perm):
        return None
    order = {label: position for position, label in enumerate(permuted(labels, entry.perm))}
    for old, new in described.becomes.items():
        if (old in order) != (new in order):
            order[old] = order[new] = order[old if old in order else new]

    def arranged(tensor: Labels) -> Labels:
        shared = iter(sorted((label for label in tensor if label in order), key=order.__getitem__))
        return tuple(next(shared) if label in order else label for label in tensor)

    moved = replace(
        described,
        inputs={index: arranged(tensor) for index, tensor in described.inputs.items()},
        outputs=list(map(arranged, described.outputs)),
    )
    if len(set(labels)) < len(labels) or any(labels[a] in described.pinned for p, a in enumerate(entry.perm) if p != a):
        return None
    before = (*described.inputs.values(), *described.outputs)
    after = (*moved.inputs.values(), *moved.outputs)
    for old_labels, new_labels in zip(before, after):
        if any(old != new and old in described.pinned for old, new in zip(old_labels, new_labels)):
            return None
    return moved


def _permutation(before: Labels, after: Labels) -> Perm:
    return tuple(map(before.index, after))


def _is_changed(value: ir.Value, before: Labels, after: Labels) -> bool:
    """One element broadcasts the same way in every layout, and a bias does while the last axes stay last."""
    if (known := values.dims(value)) is None:
        return before != after
    own = slice(len(before) - len(known), None)
    return before[own] != after[own] and set(known) != {1}


def same_rank(entry: Entry, write: Write, data: Sequence[int] = (0,), cost: float = 0) -> Form[Perm] | None:
    """For another op that does the node's work, whose data inputs and outputs all take the one permutation."""
    written = [index for index, value in enumerate(entry.node.outputs) if value.name]
    if entry.input not in (None, *data) or any(values.rank(entry.node.outputs[i]) != len(entry.perm) for i in written):
        return None
    return Form(dict.fromkeys(data, entry.perm), dict.fromkeys(written, entry.perm), write, cost)


def first(inputs: Inputs) -> ir.Value:
    assert inputs[0] is not None
    return inputs[0]


def _respelled(entry: Entry, described: IndexMap, moved: IndexMap) -> Write | None:
    changed = described.respell(moved)
    if changed is None:
        return None
    return lambda editor, x: editor.copy(entry.node, x, **changed).outputs


def _quantization(entry: Entry, described: IndexMap, moved: IndexMap) -> Write | None:
    is_malformed = not quantization.is_per_tensor(entry.node) and quantization.fault(entry.node)
    return None if is_malformed else _respelled(entry, described, moved)


def _gather(entry: Entry, described: IndexMap, moved: IndexMap) -> Write | None:
    """A table's rows are read fastest as they are stored."""
    is_lookup = quantization.is_weight(entry.node.inputs[0])
    return None if is_lookup or entry.input == 1 else _respelled(entry, described, moved)


def _whole_axes(moved: IndexMap, labels: Labels) -> list[int]:
    return [axis for axis, label in enumerate(labels) if label in moved.whole]


def _cumulative(entry: Entry, _: IndexMap, moved: IndexMap) -> Write:
    (axis,) = _whole_axes(moved, moved.inputs[0])
    return lambda editor, x: editor.copy(entry.node, [x[0], editor.constant(axis, "int64")]).outputs


def _reduction(entry: Entry, _: IndexMap, moved: IndexMap) -> Write | None:
    node = entry.node
    axes = _whole_axes(moved, moved.inputs[0])
    keeps = nodes.attribute(node, "keepdims", 1)
    if not axes:
        return None
    return lambda editor, x: write_reduction(entry.context, editor, node.op_type, first(x), axes, keeps)


def write_reduction(context: Context, editor: Editor, op: str, x: ir.Value, axes: list[int], keeps: int) -> ir.Value:
    """A mean over the image becomes a global pool, which every runtime has a fast kernel for."""
    known = values.dims(x)
    is_image_mean = known is not None and op == "ReduceMean" and keeps and axes == list(range(2, len(known)))
    if is_image_mean and values.dtype(x) is ir.DataType.FLOAT and context.can_write("GlobalAveragePool"):
        return editor.op("GlobalAveragePool", x)
    return build.reduce(editor, op, x, axes, keeps)


def _squeeze(entry: Entry, _: IndexMap, moved: IndexMap) -> Write:
    return lambda editor, x: build.squeeze(editor, first(x), _whole_axes(moved, moved.inputs[0]))


def _unsqueeze(entry: Entry, _: IndexMap, moved: IndexMap) -> Write:
    return lambda editor, x: build.unsqueeze(editor, first(x), _whole_axes(moved, moved.outputs[0]))


def _pad(entry: Entry, *_: IndexMap) -> Write | None:
    node = entry.node
    if (widths := parameters.pad_widths(node)) is not None:
        attributes = {name: attr for name, attr in node.attributes.items() if name != "pads"}
        fill = nodes.operand(node, 2)
        return lambda editor, x: build.pad(editor, first(x), permuted(widths, entry.perm), fill, **attributes)
    if nodes.operand(node, 3) is not None:
        return None
    order = [*entry.perm, *(axis + len(entry.perm) for axis in entry.perm)]
    return lambda editor, x: editor.copy(node, [x[0], _reordered(editor, x[1], order), *x[2:]]).outputs


def _slice(entry: Entry, *_: IndexMap) -> Write | None:
    node = entry.node
    if (axes := parameters.slice_axes(node)) is None:
        return None
    moved = list(map(entry.perm.index, axes))
    if nodes.opset(node) < since.SLICE_INPUTS:
        return lambda editor, x: editor.copy(node, x, axes=moved).outputs
    # The bounds, axes and steps share one type.
    if (typed := next((value for value in nodes.present(node)[1:] if values.dtype(value)), None)) is None:
        return None
    return lambda editor, x: editor.copy(node, [*x[:3], editor.constant_like(typed, moved), *x[4:]]).outputs


def _per_axis_operand(entry: Entry, *_: IndexMap) -> Write | None:
    """Tile, Expand and ConstantOfShape, whose last input has one number for each axis."""
    node = entry.node
    if values.static_shape(node.inputs[-1]) != (len(entry.perm),):
        return None
    return lambda editor, x: editor.copy(node, [*x[:-1], _reordered(editor, x[-1], entry.perm)]).outputs


def _reordered(editor: Editor, numbers: ir.Value | None, order: Sequence[int]) -> ir.Value:
    return editor.op("Gather", numbers, editor.integers(order))


def _shape(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    if entry.input is None:
        return None
    wanted = permutations.inverse(entry.perm)[nodes.attribute(node, "start") : nodes.attribute(node, "end")]

    def write(editor: Editor, x: Inputs) -> ir.Value:
        if nodes.op(node) == "Size":
            return editor.op("Size", x[0])
        return _reordered(editor, editor.op("Shape", x[0]), wanted)

    return Form({0: entry.perm}, {}, write)


def _reshape(entry: Entry) -> Form[Perm] | None:
    """Axes that are merged or split move together, which labels cannot say."""
    node = entry.node
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    if before is None or after is None or entry.input not in (None, 0):
        return None
    incoming = entry.perm if entry.input == 0 else reshapes.carried_permutation(after, before, entry.perm)
    outgoing = reshapes.carried_permutation(before, after, entry.perm) if entry.input == 0 else entry.perm
    if incoming is None or outgoing is None:
        return None
    target = permuted(after, outgoing)
    if build.can_reshape(permuted(before, incoming), target):
        return Form({0: incoming}, {0: outgoing}, lambda editor, x: build.reshape(editor, first(x), target))
    operand = values.contents(nodes.operand(node, 1))
    if operand is None or 0 in operand.tolist():  # a 0 copies the length at its own position
        return None
    if not nodes.attribute(node, "allowzero") and _loses_empty_inputs(before, operand.tolist(), incoming, outgoing):
        return None
    return Form({0: incoming}, {0: outgoing}, lambda e, x: e.copy(node, [x[0], _reordered(e, x[1], outgoing)]).outputs)


def _loses_empty_inputs(before: Dims, asked: Sequence[Dim], incoming: Perm, outgoing: Perm) -> bool:
    """A dynamic length of 0 copies too. Whether that could give 0 before the change, and may not after it."""
    for position, axis in enumerate(outgoing):
        length = asked[axis]
        worked = axis < len(before) and not symbolic.never_zero(length) and not symbolic.never_zero(before[axis])
        is_same = incoming[position : position + 1] == (axis,)
        if worked and not is_same and not nonempty.zero_is_copied(length, permuted(before, incoming), position):
            return True
    return False


def _transpose(entry: Entry) -> Form[Perm] | None:
    """A Transpose to or from a third layout serves either side, by another permutation."""
    node = entry.node
    if (own := permutations.perm_of(node)) is None:
        return None
    known = values.dims(node.inputs[0])
    if entry.input is None:
        other = permuted(own, entry.perm)
        read = known
    else:
        other = permuted(permutations.inverse(entry.perm), own)
        read = None if known is None else permuted(known, entry.perm)
    gain = permutations.moves_data(own, known) - permutations.moves_data(other, read)
    port = {0: entry.perm}
    return Form(
        reads={} if entry.input is None else port,
        writes=port if entry.input is None else {},
        write=lambda editor, x: editor.op("Transpose", x[0], perm=other),
        cost=-gain * values.nominal_bytes(node.outputs[0]),
    )


# These change on one side only, or not axis for axis.
_WITHOUT_INDEX_MAP: dict[str, Handler] = {
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    "Transpose": _transpose,
}

_WRITERS: dict[str, Callable[[Entry, IndexMap, IndexMap], Write | None]] = {
    **dict.fromkeys(families.QDQ, _quantization),
    **dict.fromkeys(families.REDUCE, _reduction),
    **dict.fromkeys(("Tile", "Expand", "ConstantOfShape"), _per_axis_operand),
    "CumSum": _cumulative,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
