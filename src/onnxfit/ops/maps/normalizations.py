"""Ops that scale a tensor by statistics of it."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops import parameters
from onnxfit.ops.index_map import IndexMap, Labels, entire, numbered
from onnxfit.ops.maps.reading import ANY_RANK, NOT_SCALAR, Describe, input_dims, input_type, microsoft

_BATCH = 0
_CHANNELS = 1
_ALL_BUT_CHANNELS = (0, 2, 3)


def _over_last_axes(node: ir.Node, type_from: int = 0) -> IndexMap | None:
    """Any further input broadcasts against the first, and any further output is one of the statistics."""
    x = input_dims(node, 0, NOT_SCALAR)
    first = parameters.axis_of(node, -1)
    if x is None or first is None:
        return None
    labels = numbered(len(x))
    units: Labels = tuple(f"unit {label}" for label in labels[first:])
    further = range(1, len(node.outputs))
    statistics_type = ir.DataType(nodes.attribute(node, "stash_type", ir.DataType.FLOAT))
    return IndexMap(
        inputs=dict.fromkeys(range(len(node.inputs)), labels),
        outputs=[labels, *((*labels[:first], *units) for _ in further)],
        whole=entire(*labels[first:], *units),
        pinned=labels[first:],
        becomes=dict(zip(labels[first:], units)),
        lengths={**dict(enumerate(x)), **dict.fromkeys(units, 1)},
        types={0: input_type(node, type_from), **dict.fromkeys(further, statistics_type)},
    )


def _after_skip(node: ir.Node) -> IndexMap | None:
    """Normalizes the sum of its first two inputs over the last axis. Its fourth output is that sum."""
    if (x := input_dims(node, 0, [2, 3])) is None:
        return None
    labels = numbered(len(x))
    statistics = (*labels[:-1], "unit")
    return IndexMap(
        inputs={0: labels, 1: labels},
        outputs=[labels, statistics, statistics, labels][: len(node.outputs)],
        whole=entire(labels[-1], "unit"),
        pinned=labels,
        lengths={**dict(enumerate(x)), "unit": 1},
        types=dict.fromkeys((1, 2), ir.DataType.FLOAT),
    )


def _over_image(node: ir.Node) -> IndexMap | None:
    """InstanceNormalization and GroupNormalization."""
    if (x := input_dims(node, 0, ANY_RANK[2:])) is None:
        return None
    labels = numbered(len(x))
    return IndexMap({0: labels}, [labels], entire(*labels[1:]), pinned={_BATCH, _CHANNELS}, channels=_CHANNELS)


def _over_listed_axes(node: ir.Node) -> IndexMap | None:
    """MeanVarianceNormalization."""
    if (x := input_dims(node, 0, NOT_SCALAR)) is None:
        return None
    labels = numbered(len(x))
    axes = parameters.positive(nodes.attribute(node, "axes", _ALL_BUT_CHANNELS), len(x))
    return IndexMap({0: labels}, [labels], entire(*axes), pinned=labels)


def _batch_norm(node: ir.Node) -> IndexMap | None:
    x = input_dims(node, 0, NOT_SCALAR)
    if x is None or len(x) < 2 or len(node.outputs) > 1 or not parameters.is_inference_batch_norm(node):
        return None
    labels = numbered(len(x))
    return IndexMap({0: labels}, [labels], entire(_CHANNELS), pinned={_CHANNELS}, channels=_CHANNELS)


def _across_channels(node: ir.Node) -> IndexMap | None:
    if (x := input_dims(node, 0, ANY_RANK[2:])) is None:
        return None
    labels = numbered(len(x))
    return IndexMap({0: labels}, [labels], entire(_CHANNELS), pinned=labels, channels=_CHANNELS)


MAPS: dict[str, Describe] = {
    "LayerNormalization": _over_last_axes,
    # ONNX Runtime's older spelling has no domain of its own.
    **dict.fromkeys(("RMSNormalization", ":SimplifiedLayerNormalization"), partial(_over_last_axes, type_from=1)),
    **dict.fromkeys(microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization"), _after_skip),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _over_image),
    "MeanVarianceNormalization": _over_listed_axes,
    "BatchNormalization": _batch_norm,
    "LRN": _across_channels,
}
