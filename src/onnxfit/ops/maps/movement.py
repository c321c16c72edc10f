"""Ops that move, pick or repeat elements. Where their lengths are arithmetic, shapes/rules.py works them out."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, parameters, permutations, reshapes, since
from onnxfit.ops.index_map import IndexMap, Label, Labels, axis_attribute, entire, numbered
from onnxfit.ops.maps.reading import Describe, input_dims, input_type
from onnxfit.ops.misfit import MisfitError
from onnxfit.ops.reach import POINTWISE, Border, Direction, Reach
from onnxfit.ops.windows import Window


def _transpose(node: ir.Node) -> IndexMap | None:
    if (perm := permutations.perm_of(node)) is None:
        return None
    input_dims(node, 0, [len(perm)])
    return IndexMap({0: numbered(len(perm))}, [perm], pinned=perm)


def _reshape(node: ir.Node) -> IndexMap | None:
    before = input_dims(node)
    after = values.dims(node.outputs[0])
    if before is None or after is None:
        return None
    source_of = {target: source for source, target in reshapes.kept_axes(before, after).items()}
    inputs = numbered(len(before))
    output = tuple(source_of.get(axis, f"new {axis}") for axis in range(len(after)))
    return IndexMap({0: inputs}, [output], entire(*({*inputs} ^ {*output})), pinned={*inputs, *output})


def _unit_axes(node: ir.Node) -> IndexMap | None:
    """Squeeze and Unsqueeze."""
    x = input_dims(node)
    axes = parameters.listed(node, "axes", 1)
    if x is None or not axes:
        return _reshape(node)
    adds = node.op_type == "Unsqueeze"
    wide = numbered(len(x) + len(axes) if adds else len(x))
    units = parameters.positive(axes, len(wide))
    narrow = tuple(label for label in wide if label not in units)
    return IndexMap({0: narrow if adds else wide}, [wide if adds else narrow], entire(*units))


def _joined_or_parted(node: ir.Node, data: range) -> IndexMap | None:
    """Concat and Split."""
    ranks = {values.rank(node.inputs[index]) for index in data}
    if len(ranks) != 1 or (rank := ranks.pop()) is None:
        return None
    (axis,) = parameters.positive([nodes.attribute(node, "axis", 0)], rank)
    labels = numbered(rank)

    return IndexMap(
        inputs=dict.fromkeys(data, labels),
        outputs=[labels] * len(node.outputs),
        whole=entire(axis),
        respell=lambda moved: {"axis": moved.outputs[0].index(axis)},
    )


def _quantized_concat(node: ir.Node) -> IndexMap | None:
    data = range(2, len(node.inputs), 3)
    if (plain := _joined_or_parted(node, data)) is None:
        return None
    (axis,) = plain.whole
    lengths = [known[int(axis)] for index in data if (known := values.dims(node.inputs[index])) is not None]
    return replace(plain, lengths={axis: sum(lengths)}, types={0: input_type(node, 1)})


def _gather(node: ir.Node) -> IndexMap | None:
    x = input_dims(node)
    indices = input_dims(node, 1)
    if x is None or indices is None:
        return None
    (axis,) = parameters.positive([nodes.attribute(node, "axis", 0)], len(x))
    labels = numbered(len(x))
    picks: Labels = tuple(f"pick {index}" for index in range(len(indices)))
    output = (*labels[:axis], *picks, *labels[axis + 1 :])
    return IndexMap(
        inputs={0: labels, 1: picks},
        outputs=[output],
        whole=entire(axis),
        pinned=output if len(picks) > 1 else (),
        becomes={axis: picks[0]} if len(picks) == 1 else {},
        respell=axis_attribute(axis),
    )


def _gather_elements(node: ir.Node) -> IndexMap | None:
    """The data may be longer than the indices on any axis, so one runs in step only if its lengths are equal."""
    if (indices := input_dims(node, 1)) is None or (x := input_dims(node, 0, [len(indices)])) is None:
        return None
    labels = numbered(len(indices))
    (axis,) = parameters.positive([nodes.attribute(node, "axis", 0)], len(labels))
    picks: Labels = (*labels[:axis], "pick", *labels[axis + 1 :])
    return IndexMap(
        inputs={0: labels, 1: picks},
        outputs=[picks],
        whole=entire(axis, *(label for label, a, b in zip(labels, x, indices) if a != b)),
        becomes={axis: "pick"},
        lengths=dict(zip(picks, indices)),
        respell=axis_attribute(axis),
    )


def _gather_points(node: ir.Node) -> IndexMap | None:
    """GatherND."""
    x = input_dims(node)
    indices = input_dims(node, 1)
    if x is None or not indices or nodes.attribute(node, "batch_dims") or not isinstance(depth := indices[-1], int):
        return None
    if depth > len(x):
        raise MisfitError("the indices have more coordinates than the data has axes")
    labels = numbered(len(x))
    picks: Labels = tuple(f"pick {index}" for index in range(len(indices) - 1))
    inputs = {0: labels, 1: (*picks, "coordinates")}
    return IndexMap(inputs, [(*picks, *labels[depth:])], entire(*labels[:depth], "coordinates"), pinned=labels + picks)


def _with_reaches(rank: int, reaches: dict[Label, Reach | None]) -> IndexMap:
    """An axis with no reach is needed entire."""
    return IndexMap(
        inputs={0: numbered(rank)},
        outputs=[numbered(rank)],
        whole=entire(*(label for label, reach in reaches.items() if reach is None)),
        reach={label: reach for label, reach in reaches.items() if reach is not None and reach != POINTWISE},
    )


def _slice(node: ir.Node) -> IndexMap | None:
    x = input_dims(node)
    axes = parameters.slice_axes(node)
    return None if x is None or axes is None else _with_reaches(len(x), dict.fromkeys(axes))


def _pad(node: ir.Node) -> IndexMap | None:
    if (x := input_dims(node)) is None:
        return None
    if (widths := parameters.pad_widths(node)) is None:
        return _with_reaches(len(x), dict.fromkeys(range(len(x))))
    return _with_reaches(len(x), {axis: _pad_reach(node, pair.before, pair.after) for axis, pair in enumerate(widths)})


def _pad_reach(node: ir.Node, before: int, after: int) -> Reach | None:
    mode = nodes.attribute(node, "mode", "constant")
    window = Window(1, 1, before, after)
    if (mode != "constant" and min(before, after) < 0) or (mode == "wrap" and (before or after)):
        return None
    if max(before, after) <= 0:
        return Reach(window)
    if mode == "constant":
        return Reach(window, border=Border.ZERO if parameters.pad_fill(node) == 0 else Border.NOTHING)
    return Reach(window, border=Border.MIRROR if mode == "reflect" else Border.NOTHING)


def _resize(node: ir.Node) -> IndexMap | None:
    if (x := input_dims(node)) is None:
        return None
    scales = parameters.resize_scales(node)
    after = values.dims(node.outputs[0])
    reaches: dict[Label, Reach | None] = dict.fromkeys(range(len(x)))
    is_plain = not nodes.attribute(node, "antialias") and not nodes.attribute(node, "exclude_outside")
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "")
    # TensorFlow's modes move even an axis that keeps its length, unless the half pixel is rounded away.
    rounds_down = nodes.attribute(node, "mode", "nearest") == "nearest" and "floor" in _rounding(node)
    if coordinates == "tf_crop_and_resize" or (coordinates.startswith("tf_") and not rounds_down):
        return _with_reaches(len(x), reaches)
    if scales is not None and is_plain and parameters.has_simple_scales(node):
        reaches = {axis: _resize_reach(node, factor, x[axis]) for axis, factor in enumerate(scales)}
    elif scales is not None:
        reaches.update({axis: POINTWISE for axis, factor in enumerate(scales) if factor == 1})
    elif after is not None and parameters.resizes_by_size(node):
        reaches.update({axis: POINTWISE for axis, length in enumerate(x) if length == after[axis]})
    return _with_reaches(len(x), reaches)


def _rounding(resize: ir.Node) -> str:
    return str(nodes.attribute(resize, "nearest_mode", "round_prefer_floor"))


def _resize_reach(node: ir.Node, factor: float, length: Dim) -> Reach | None:
    if factor == 1:
        return POINTWISE
    mode = nodes.attribute(node, "mode", "nearest")
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    if factor <= 0 or coordinates not in ("half_pixel", "asymmetric", "pytorch_half_pixel"):
        return None
    if factor < 1:
        step = round(1 / factor)
        fits = symbolic.quotient(length, step) is not None and mode != "cubic" and coordinates != "pytorch_half_pixel"
        return Reach(Window(step, step, 0, 0)) if fits else None
    rounding = _rounding(node)
    takes_own_row = rounding == "floor" if coordinates == "asymmetric" else "round" in rounding
    if mode == "nearest" and (takes_own_row or nodes.opset(node) < since.RESIZE_MODES):
        halo = 0
    else:
        halo = 2 if mode == "cubic" else 1
    step = int(factor)
    window = Window((2 * halo + 1) * step, step, halo * step, halo * step)
    return Reach(window, Direction.UP, Border.EDGE if halo else Border.UNREAD)


def _tile(node: ir.Node) -> IndexMap | None:
    if (x := input_dims(node)) is None:
        return None
    repeats = values.integers(node.inputs[1])
    return _with_reaches(len(x), {axis: None for axis in range(len(x)) if repeats is None or repeats[axis] != 1})


def _filled(node: ir.Node) -> IndexMap | None:
    """Expand and ConstantOfShape, whose last input is a shape."""
    if (rank := values.rank(node.outputs[0])) is None:
        return None
    if node.op_type == "Expand" and input_dims(node) is None:
        return None
    return IndexMap({0: numbered(rank)} if node.op_type == "Expand" else {}, [numbered(rank)])


MAPS: dict[str, Describe] = {
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _unit_axes),
    **dict.fromkeys(("Expand", "ConstantOfShape"), _filled),
    **dict.fromkeys(families.RESIZE, _resize),
    "Concat": lambda node: _joined_or_parted(node, range(len(node.inputs))),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_points,
    "Pad": _pad,
    "Slice": _slice,
    "Split": lambda node: _joined_or_parted(node, range(1)),
    "Tile": _tile,
    "Transpose": _transpose,
    "com.microsoft:QLinearConcat": _quantized_concat,
}
