"""The report on a model's activation memory."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.analysis import liveness
from onnxfit.graph import nodes, values
from onnxfit.report import LiveTensor, Memory

# A stock session allocates tensor by tensor on its first run, and one block for all of them on its
# second, without giving the first lot back.
_SESSION_FACTOR = 2.0
_SESSION_BASE = 1 << 20
_CURVE_POINTS = 400
_TENSORS_LISTED = 20


def session_bytes(live_peak: int) -> int:
    """What a stock session holds, given the live peak of its own buffers."""
    return math.ceil(_SESSION_FACTOR * live_peak) + _SESSION_BASE


def live_peak_within(session_budget: int) -> int:
    return math.floor((session_budget - _SESSION_BASE) / _SESSION_FACTOR)


def analyze(graph: ir.Graph) -> Memory:
    run = liveness.liveness(graph)
    if not run.units:
        return Memory(0, "", [], 0, [])
    step, width = run.live.index(run.peak), -(-len(run.live) // _CURVE_POINTS)
    return Memory(
        live_peak=run.peak,
        peak_node=nodes.label(run.units[step].node),
        alive=[LiveTensor(values.name(v), values.nominal_bytes(v)) for v in run.alive_at(step)[:_TENSORS_LISTED]],
        session_estimate=session_bytes(liveness.liveness(graph, run.units, liveness.SessionBuffers()).peak),
        curve=[max(run.live[start : start + width]) for start in range(0, len(run.live), width)],
    )
