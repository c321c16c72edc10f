"""Ops of which only the axes that pass straight through are described. ONNX's inference gives their lengths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.ops.index_map import IndexMap, Labels, entire
from onnxfit.ops.maps.reading import Describe, input_dims


def _outline(node: ir.Node, data: Sequence[int], passing: Mapping[int, int], channels: int | None = None) -> IndexMap:
    """`passing` takes an axis of the inputs at `data` to its place in the outputs."""

    def labels(value: ir.Value | None, owner: str, shared: Mapping[int, int]) -> Labels:
        return tuple(shared.get(axis, f"{owner} {axis}") for axis in range(values.rank(value) or 0))

    inputs = {index: labels(nodes.operand(node, index), f"input {index}", passing) for index in data}
    output = labels(node.outputs[0], "output", {axis: axis for axis in passing.values()})
    every = {*output}.union(*inputs.values())
    return IndexMap(
        inputs=inputs,
        outputs=[output] * len(node.outputs),
        whole=entire(*(every - {*passing.values()})),
        pinned=every,
        channels=None if channels is None else f"input 0 {channels}",
        gives_lengths=False,
    )


def _sampling(node: ir.Node, per_sample: Sequence[int] = ()) -> IndexMap | None:
    """Reads an image at positions that it is given. The inputs at `per_sample` start with the batch."""
    if len(input_dims(node) or ()) <= 2:
        return None
    return _outline(node, per_sample or [0], {0: 0} if per_sample else {}, channels=1)


def _in_place(node: ir.Node, busy: Sequence[int | None] = (), data: Sequence[int] = (0,)) -> IndexMap | None:
    """An axis passes unless it is `busy`, or the inputs differ in its length."""
    shapes = [known for index in data if (known := input_dims(node, index)) is not None]
    if len(shapes) < len(data) or None in busy or families.is_random(node):
        return None
    free = (a for a, lengths in enumerate(zip(*shapes)) if len({*lengths}) == 1)
    return _outline(node, data, {a: a for a in free if a not in busy and a - len(shapes[0]) not in busy})


def _one_hot(node: ir.Node) -> IndexMap | None:
    if (x := input_dims(node)) is None:
        return None
    new = nodes.attribute(node, "axis", -1) % (len(x) + 1)
    return _outline(node, [0], {axis: axis + (axis >= new) for axis in range(len(x))})


MAPS: dict[str, Describe] = {
    **dict.fromkeys(("Col2Im", "STFT"), lambda node: _outline(node, [0], {0: 0})),
    **dict.fromkeys(("RoiAlign", "MaxUnpool", "MaxRoiPool"), _sampling),
    "DeformConv": partial(_sampling, per_sample=[0, 2, 4]),
    "Dropout": _in_place,
    "GridSample": partial(_sampling, per_sample=[0, 1]),
    "OneHot": _one_hot,
    "ScatterElements": lambda node: _in_place(node, [parameters.axis_of(node)], data=[0, 1, 2]),
    "Trilu": partial(_in_place, busy=[-2, -1]),
}
