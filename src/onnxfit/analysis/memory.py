"""The report on a model's activation memory."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnxfit.analysis import cost, cost_models, liveness
from onnxfit.analysis.liveness import Liveness
from onnxfit.graph import nodes, tags, values
from onnxfit.qdq import SelectorManager
from onnxfit.report import LiveTensor, Memory

_CURVE_POINTS = 200
_TENSORS_LISTED = 20


def session_estimate(graph: ir.Graph) -> int:
    """What a stock ONNX Runtime session adds to its process by running the model."""
    return cost_models.STOCK_SESSION.run_bytes(graph)


def analyze(graph: ir.Graph, groups: SelectorManager) -> Memory:
    run = liveness.liveness(tags.enclosed(graph) or graph, liveness.Buffers(groups))
    if not run.units:
        return Memory(0, "", [], 0, [])
    step = run.live.index(run.peak)
    return Memory(
        live_peak=run.peak,
        peak_node=nodes.label(run.units[step].node),
        alive=[LiveTensor(values.name(v), values.nominal_bytes(v)) for v in run.alive_at(step)[:_TENSORS_LISTED]],
        session_estimate=session_estimate(graph),
        curve=_curve(run),
    )


def _curve(run: Liveness) -> list[int]:
    """Each point is the most that is alive during its share of the run."""
    curve = [0] * _CURVE_POINTS
    marks = cost.milestones(unit.node for unit in run.units)
    for live, (start, stop) in zip(run.live, itertools.pairwise(marks)):
        for point in range(int(start * _CURVE_POINTS), min(int(stop * _CURVE_POINTS) + 1, _CURVE_POINTS)):
            curve[point] = max(curve[point], live)
    return curve
