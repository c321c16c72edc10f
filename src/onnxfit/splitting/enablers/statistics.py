"""Takes statistics over a whole image in two stages: within each row, which is local, and then over the rows.

What the first stage leaves is so small that a region can end there. A signal has no rows, and is taken in blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import dims, nodes, values
from onnxfit.ops import families, maps, parameters
from onnxfit.ops.index_map import Combiner
from onnxfit.qdq import quantization
from onnxfit.rewrite import build, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.rows import RowMap

_FIRST_SPATIAL = 2
_SAMPLES_PER_BLOCK = 64
_REDUCE_OPS = {
    Combiner.SUM: "ReduceSum",
    Combiner.MEAN: "ReduceMean",
    Combiner.MAX: "ReduceMax",
    Combiner.MIN: "ReduceMin",
    Combiner.NORM: "ReduceL2",
}


def _is_plain_float(value: ir.Value) -> bool:
    """A second op would take a quantized one out of its group."""
    return values.dtype(value) is ir.DataType.FLOAT and not quantization.dq_of(value)


def _is_signal(x: ir.Value) -> bool:
    """With at least one sample, since a pool takes no empty one."""
    known = values.known_dims(x)
    return len(known) == _FIRST_SPATIAL + 1 and all(map(dims.never_zero, known[1:]))


def _mean_by_blocks(editor: Editor, signal: ir.Value, keeps: int = 1) -> ir.Value:
    """The last block is filled up with zeros, which add nothing to the total."""
    block = [_SAMPLES_PER_BLOCK]
    pads = [0, _SAMPLES_PER_BLOCK - 1]
    means = editor.op("AveragePool", signal, kernel_shape=block, strides=block, pads=pads, count_include_pad=1)
    samples = editor.op("Gather", editor.op("Shape", signal), editor.integers([_FIRST_SPATIAL]))
    blocks = editor.op("Div", editor.op("Cast", samples, to=ir.DataType.FLOAT), editor.constant_like(signal, block))
    return editor.op("Div", build.reduce(editor, "ReduceSum", means, [_FIRST_SPATIAL], keeps), blocks)


def _reduction(editor: Editor, node: ir.Node, row_map: RowMap, _: CostModel) -> bool:
    x = nodes.required(node)
    rows = row_map.rows.get(x)
    described = maps.index_map(node)
    if rows is None or described is None or not _is_plain_float(x):
        return False
    combiner = described.whole.get(described.inputs[0][rows.axis], Combiner.NONE)
    axes = [axis for axis, label in enumerate(described.inputs[0]) if label in described.whole]
    keeps = nodes.attribute(node, "keepdims", 1)
    if combiner is Combiner.MEAN and axes == [_FIRST_SPATIAL] and _is_signal(x):
        editor.replace_node(node, _mean_by_blocks(editor, x, keeps))
        return True
    if combiner is Combiner.NONE or len(axes) < 2:
        return False
    within = node.op_type if nodes.op(node) in families.REDUCE else _REDUCE_OPS[combiner]
    per_row = build.reduce(editor, within, x, [axis for axis in axes if axis != rows.axis])
    editor.replace_node(node, build.reduce(editor, _REDUCE_OPS[combiner], per_row, axes, keeps))
    return True


@dataclass(frozen=True)
class _Norm:
    """`result` is `x` normalized over each group of channels. `scale` and `bias` are by channel or by group."""

    x: ir.Value
    result: ir.Value
    groups: int
    scale: ir.Value
    bias: ir.Value


class _Moments(NamedTuple):
    mean: ir.Value
    variance: ir.Value


def _as_norm(node: ir.Node) -> _Norm | None:
    x, scale, bias = nodes.present(node)
    known = values.dims(x)
    if known is None or not isinstance(known[1], int):
        return None
    if nodes.op(node) == "GroupNormalization":
        return _Norm(x, node.outputs[0], nodes.attribute(node, "num_groups"), scale, bias)
    # Exporters spell GroupNormalization as an InstanceNormalization of [N, groups, everything else].
    grouping = nodes.private_source(x, *families.RESHAPING)
    ungrouping = values.sole_reader(node.outputs[0])
    if grouping is not None and ungrouping is not None and nodes.op(ungrouping) in families.RESHAPING:
        image = values.dims(grouping.inputs[0])
        is_restored = image is not None and image == values.dims(ungrouping.outputs[0])
        if image and is_restored and image[0] == known[0] and isinstance(image[1], int) and image[1] % known[1] == 0:
            return _Norm(nodes.required(grouping), ungrouping.outputs[0], known[1], scale, bias)
    return _Norm(x, node.outputs[0], known[1], scale, bias)


def _normalization(editor: Editor, node: ir.Node, row_map: RowMap, _: CostModel) -> bool:
    norm = _as_norm(node)
    if norm is None or (rows := row_map.rows.get(norm.x)) is None or not _is_plain_float(norm.x):
        return False
    known = values.known_dims(norm.x)
    channels = known[1]
    if rows.axis < _FIRST_SPATIAL or not isinstance(channels, int):
        return False
    if (per_channel := _moments_by_channel(editor, norm.x, rows.axis)) is None:
        return False
    by_group = editor.integers([0, norm.groups, channels // norm.groups])
    moments = _merged(editor, _Moments(*(editor.op("Reshape", part, by_group) for part in per_channel)), 2)

    def for_each_channel(value: ir.Value) -> ir.Value:
        grouped = editor.op("Reshape", value, editor.integers([norm.groups, -1]))
        return editor.op("Mul", grouped, editor.constant_like(value, [1] * (channels // norm.groups)))

    epsilon = editor.constant_like(norm.x, parameters.epsilon(node))
    spread = editor.op("Sqrt", editor.op("Add", moments.variance, epsilon))
    factor = editor.op("Div", for_each_channel(norm.scale), spread)
    shift = editor.op("Sub", for_each_channel(norm.bias), editor.op("Mul", moments.mean, factor))
    along_channels = editor.integers([0, channels, *[1] * (len(known) - _FIRST_SPATIAL)])
    factor = editor.op("Reshape", factor, along_channels)
    shift = editor.op("Reshape", shift, along_channels)
    result = norm.result
    while (affine := _per_channel_step(result)) is not None:  # it can share the two passes over the image
        (constant,) = (value for value in nodes.present(affine) if value is not result)
        factor = editor.op("Mul", factor, constant) if nodes.op(affine) == "Mul" else factor
        shift = editor.op(affine.op_type, shift, constant)
        result = affine.outputs[0]
    editor.replace(result, editor.op("Add", editor.op("Mul", norm.x, factor), shift))
    return True


def _moments_by_channel(editor: Editor, x: ir.Value, row_axis: int) -> _Moments | None:
    if within := [axis for axis in range(_FIRST_SPATIAL, len(values.known_dims(x))) if axis != row_axis]:
        mean = build.reduce(editor, "ReduceMean", x, within)
        per_row = _Moments(mean, _mean_square(editor, editor.op("Sub", x, mean), within))
        return _merged(editor, per_row, row_axis)
    if not _is_signal(x):
        return None
    # Blocks differ in their counts, so the variance takes a pass of its own.
    mean = _mean_by_blocks(editor, x)
    centred = editor.op("Sub", x, mean)
    return _Moments(mean, _mean_by_blocks(editor, editor.op("Mul", centred, centred)))


def _per_channel_step(value: ir.Value) -> ir.Node | None:
    reader = values.sole_reader(value)
    if reader is None or nodes.op(reader) not in ("Mul", "Add") or (pair := patterns.with_constant(reader)) is None:
        return None
    spatial = len(values.known_dims(value)) - _FIRST_SPATIAL
    is_per_channel = set(values.known_dims(pair.constant)[-spatial:]) <= {1} and patterns.keeps_shape(*pair)
    return reader if is_per_channel else None


def _mean_square(editor: Editor, value: ir.Value, axes: list[int]) -> ir.Value:
    return build.reduce(editor, "ReduceMean", editor.op("Mul", value, value), axes)


def _merged(editor: Editor, parts: _Moments, axis: int) -> _Moments:
    """Of parts with equal counts. The variance adds up squares of differences only, so a large mean cannot cancel."""
    mean = build.reduce(editor, "ReduceMean", parts.mean, [axis])
    between = _mean_square(editor, editor.op("Sub", parts.mean, mean), [axis])
    return _Moments(mean, editor.op("Add", build.reduce(editor, "ReduceMean", parts.variance, [axis]), between))


ENABLERS = {
    **dict.fromkeys(families.REDUCE | families.GLOBAL_POOL, _reduction),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _normalization),
}
