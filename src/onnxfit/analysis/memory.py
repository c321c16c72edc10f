"""The report on a model's activation memory."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.analysis import liveness
from onnxfit.graph import nodes, values
from onnxfit.report import LiveTensor, Memory

_CURVE_POINTS = 400
_TENSORS_LISTED = 20


def analyze(graph: ir.Graph) -> Memory:
    run = liveness.liveness(graph)
    if not run.units:
        return Memory(0, "", [], 0, [])
    step, width = run.live.index(run.peak), -(-len(run.live) // _CURVE_POINTS)
    return Memory(
        live_peak=run.peak,
        peak_node=nodes.label(run.units[step].node),
        alive=[LiveTensor(values.name(v), values.nominal_bytes(v)) for v in run.alive_at(step)[:_TENSORS_LISTED]],
        session_estimate=2 * run.peak,
        curve=[max(run.live[start : start + width]) for start in range(0, len(run.live), width)],
    )
