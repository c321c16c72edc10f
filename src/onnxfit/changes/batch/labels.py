"""The labels of an op along which it treats every position alike, and so can carry a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, maps, parameters
from onnxfit.ops.index_map import IndexMap, Label
from onnxfit.ops.reach import POINTWISE
from onnxfit.shapes import infer

# An operand of length 1 serves every sample. Other ops need it repeated.
_BROADCASTS = families.BROADCASTING | {"MatMul", "Gemm", "Expand", "LayerNormalization", "RMSNormalization"}
_ATTENTION_MASK = 3


@dataclass(frozen=True)
class Carrier:
    """One label: its axis on the inputs that have it, and on each output.

    `ranks` are those that the inputs broadcast to, and the axes count in them.
    """

    inputs: Mapping[int, int]
    outputs: Sequence[int]
    ranks: Mapping[int, int]


def broadcasts(node: ir.Node, index: int) -> bool:
    return nodes.op(node) in _BROADCASTS or (nodes.op(node) == "Attention" and index == _ATTENTION_MASK)


def carriers(node: ir.Node) -> list[Carrier]:
    tensors = (*nodes.present(node), *nodes.results(node))
    if not infer.is_sound(node) or any(values.dims(value) is None for value in tensors):
        return []
    if (own := _OWN.get(nodes.op(node))) is not None:
        return own(node)
    described = maps.index_map(node)
    if described is None or len(described.outputs) < len(nodes.results(node)) or not described.outputs:
        return []
    return [_of_label(node, described, label) for label in described.outputs[0] if _is_free(described, label)]


def _is_free(described: IndexMap, label: Label) -> bool:
    is_everywhere = all(label in labels for labels in described.outputs)
    return is_everywhere and label not in described.whole and described.reach.get(label, POINTWISE) == POINTWISE


def _of_label(node: ir.Node, described: IndexMap, label: Label) -> Carrier:
    inputs = {i: labels for i, labels in described.inputs.items() if label in labels and nodes.operand(node, i)}
    return Carrier(
        {index: labels.index(label) for index, labels in inputs.items()},
        [labels.index(label) for labels in described.outputs],
        {index: len(labels) for index, labels in inputs.items()},
    )


def _at(node: ir.Node, inputs: Mapping[int, int], outputs: Sequence[int]) -> Carrier:
    present = {index: axis for index, axis in inputs.items() if nodes.operand(node, index) is not None}
    return Carrier(present, outputs, {index: len(values.known_dims(node.inputs[index])) for index in present})


def _first_axis(*positions: int) -> Callable[[ir.Node], list[Carrier]]:
    return lambda node: [_at(node, dict.fromkeys(positions, 0), [0] * len(node.outputs))]


def _unchanged_axes(node: ir.Node, positions: Sequence[int], busy: Sequence[int]) -> list[Carrier]:
    """The axes that are not `busy`, and are as long on these inputs as on the output."""
    result = values.known_dims(node.outputs[0])
    return [
        _at(node, dict.fromkeys(positions, axis), [axis] * len(node.outputs))
        for axis, length in enumerate(result)
        if axis not in busy and all(values.known_dims(node.inputs[index])[axis] == length for index in positions)
    ]


def _resize(node: ir.Node) -> list[Carrier]:
    if nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return []
    if nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return []
    scales = parameters.resize_scales(node)
    return _unchanged_axes(node, [0], [] if scales is None else [a for a, scale in enumerate(scales) if scale != 1])


def _slice(node: ir.Node) -> list[Carrier]:
    """Converters list axes that they take whole."""
    if (spans := parameters.slice_spans(node)) is None:
        axes = parameters.slice_axes(node)
        return [] if axes is None else _unchanged_axes(node, [0], axes)
    return _unchanged_axes(node, [0], [axis for axis, span in spans.items() if span.step != 1])


def _by_elements(*positions: int) -> Callable[[ir.Node], list[Carrier]]:
    def of(node: ir.Node) -> list[Carrier]:
        axis = parameters.axis_of(node)
        return [] if axis is None else _unchanged_axes(node, positions, [axis])

    return of


def _recurrent(node: ir.Node) -> list[Carrier]:
    batch = 0 if nodes.attribute(node, "layout") else 1
    return [_at(node, {0: batch, 4: 0, 5: batch, 6: batch}, [2 * batch, batch, batch])]


def _triangle(node: ir.Node) -> list[Carrier]:
    rank = len(values.known_dims(node.inputs[0]))
    return _unchanged_axes(node, [0], [rank - 2, rank - 1])


def _one_hot(node: ir.Node) -> list[Carrier]:
    rank = len(values.known_dims(node.inputs[0]))
    new = nodes.attribute(node, "axis", -1) % (rank + 1)
    return [_at(node, {0: axis}, [axis + (axis >= new)]) for axis in range(rank)]


# Where an index map says less than a batch needs.
_OWN: dict[str, Callable[[ir.Node], list[Carrier]]] = {
    **dict.fromkeys(families.RESIZE, _resize),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    "Col2Im": _first_axis(0),
    "DeformConv": _first_axis(0, 2, 4),
    "Dropout": lambda node: _unchanged_axes(node, [0], []),
    "GatherElements": _by_elements(0, 1),
    "GridSample": _first_axis(0, 1),
    "OneHot": _one_hot,
    "STFT": _first_axis(0),
    "ScatterElements": _by_elements(0, 1, 2),
    "Slice": _slice,
    "Trilu": _triangle,
}
