"""Turns the events of ONNX Runtime's profiler into the time of each layer and each op."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onnxfit.ops import families
from onnxfit.report import LayerTime, OpTime, Profile, TimingSetting

Event: TypeAlias = Mapping[str, Any]

_KERNEL_SUFFIX = "_kernel_time"
_MICROSECOND = 1e-6

PRODUCT = "products"
MOVEMENT = "movement"
NORMALIZATION = "normalization"
OTHER = "other"

# A stock session's fused ops are named after what they hold: FusedConv, QGemm, SkipLayerNormalization.
_NAME_PARTS = {
    PRODUCT: ("Conv", "Gemm", "MatMul", "Attention", "Einsum", "LSTM", "GRU", "RNN"),
    NORMALIZATION: ("Normalization", "Softmax", "Reduce", "Pool"),
    MOVEMENT: (
        *("Transpose", "Reorder", "Concat", "Split", "Slice", "Gather", "Scatter", "Pad", "Expand", "Tile"),
        *("DepthToSpace", "SpaceToDepth", "Sequence", *families.RESHAPING, *families.RESIZE),
    ),
}


class _Layer(NamedTuple):
    name: str
    op: str


def kind_of(op: str) -> str:
    return next((kind for kind, parts in _NAME_PARTS.items() if any(part in op for part in parts)), OTHER)


def from_events(events: Sequence[Event], setting: TimingSetting, latency: float) -> Profile:
    """`latency` is measured without the profiler, which adds a little to every layer."""
    runs = [event for event in events if event["name"] == "model_run"]
    kernels = [event for event in events if event["cat"] == "Node" and event["name"].endswith(_KERNEL_SUFFIX)]
    kernels.sort(key=lambda event: (event["ts"], -event["dur"]))
    spent: defaultdict[_Layer, list[int]] = defaultdict(lambda: [0] * len(runs))
    calls: Counter[_Layer] = Counter()
    shapes: dict[_Layer, list[int] | None] = {}
    for index, run in enumerate(runs):
        for event, own in _own_times([e for e in kernels if run["ts"] <= e["ts"] <= run["ts"] + run["dur"]]):
            layer = _Layer(event["name"].removesuffix(_KERNEL_SUFFIX), event["args"]["op_name"])
            spent[layer][index] += own
            calls[layer] += index == 0
            shapes.setdefault(layer, _output_shape(event))
    layers = [
        LayerTime(*layer, kind_of(layer.op), statistics.median(times) * _MICROSECOND, calls[layer], shapes[layer])
        for layer, times in spent.items()
    ]
    return Profile(setting, latency, _by_op(layers), layers)


def _own_times(kernels: Sequence[Event]) -> Iterator[tuple[Event, int]]:
    """A Loop's or an If's time includes that of its body, which is taken off."""
    own = [event["dur"] for event in kernels]
    around: list[int] = []
    for index, event in enumerate(kernels):
        while around and kernels[around[-1]]["ts"] + kernels[around[-1]]["dur"] <= event["ts"]:
            around.pop()
        if around:
            own[around[-1]] = max(0, own[around[-1]] - event["dur"])
        if event["args"]["op_name"] in ("If", "Loop", "Scan"):
            around.append(index)
    return zip(kernels, own)


def _output_shape(event: Event) -> list[int] | None:
    outputs = event["args"].get("output_type_shape")
    return next(iter(outputs[0].values())) if outputs else None


def _by_op(layers: Sequence[LayerTime]) -> list[OpTime]:
    grouped: defaultdict[str, list[LayerTime]] = defaultdict(list)
    for layer in layers:
        grouped[layer.op].append(layer)
    ops = [OpTime(op, kind_of(op), sum(x.seconds for x in members), len(members)) for op, members in grouped.items()]
    return sorted(ops, key=lambda entry: -entry.seconds)
