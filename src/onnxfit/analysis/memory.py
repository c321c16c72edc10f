"""The report on a model's activation memory."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from onnxfit.analysis import cost, liveness
from onnxfit.analysis.buffers import SessionBuffers
from onnxfit.analysis.liveness import Liveness
from onnxfit.graph import nodes, tags, values
from onnxfit.qdq.units import Unit
from onnxfit.report import LiveTensor, Memory

# What a stock session holds for each byte of its live peak. Its arena fragments, more so around Loops,
# and outside an enclosing Loop it keeps the first run's tensors beside the block that later runs use.
_PLAIN_FACTOR, _BANDED_FACTOR, _ENCLOSED_FACTOR = 2.0, 2.6, 1.8
_SESSION_BASE = 1 << 19
# For each byte of a weight inside a subgraph, of which a session keeps the stored form as well.
_BODY_WEIGHT_FACTOR = 1.3
_CURVE_POINTS = 200
_TENSORS_LISTED = 20


def banded_session_bytes(live_peak: int, body_weights: int, *, enclosed: bool) -> int:
    factor = _ENCLOSED_FACTOR if enclosed else _BANDED_FACTOR
    return math.ceil(factor * live_peak + _BODY_WEIGHT_FACTOR * body_weights) + _SESSION_BASE


def session_estimate(graph: ir.Graph, units: Sequence[Unit] | None = None) -> int:
    """What a stock ONNX Runtime session adds to its process by running the model."""
    body = tags.enclosed(graph)
    run = liveness.liveness(graph if body is None else body, units, SessionBuffers())
    if not any(tags.LOOP in node.metadata_props for node in graph):
        return math.ceil(_PLAIN_FACTOR * _peak_with_kept_buffers(run)) + _SESSION_BASE
    stored = sum(values.nominal_bytes(v) for inner in nodes.graphs(graph)[1:] for v in inner.initializers.values())
    bands = any(node.metadata_props.get(tags.LOOP) == tags.BANDS for node in (graph if body is None else body))
    return banded_session_bytes(run.peak if bands else _peak_with_kept_buffers(run), stored, enclosed=body is not None)


def _peak_with_kept_buffers(run: Liveness) -> int:
    """A freed buffer stays allocated until the next tensor of the same shape takes it."""
    freed: defaultdict[object, list[int]] = defaultdict(list)
    changes = [0] * (len(run.live) + 2)
    for value, (first, last) in run.spans.items():
        ends = freed[values.dtype(value), values.dims(value)]
        if earlier := bisect.bisect_left(ends, first):
            changes[ends.pop(earlier - 1) + 1] += run.sizes[value]
            changes[first] -= run.sizes[value]
        bisect.insort(ends, last)
    return max(map(operator.add, run.live, itertools.accumulate(changes)), default=0)


def analyze(graph: ir.Graph) -> Memory:
    run = liveness.liveness(tags.enclosed(graph) or graph)
    if not run.units:
        return Memory(0, "", [], 0, [])
    step = run.live.index(run.peak)
    return Memory(
        live_peak=run.peak,
        peak_node=nodes.label(run.units[step].node),
        alive=[LiveTensor(values.name(v), values.nominal_bytes(v)) for v in run.alive_at(step)[:_TENSORS_LISTED]],
        session_estimate=session_estimate(graph, run.units),
        curve=_curve(run),
    )


def _curve(run: Liveness) -> list[int]:
    """Each point is the most that is alive during its share of the run."""
    curve, marks = [0] * _CURVE_POINTS, cost.milestones(unit.node for unit in run.units)
    for live, (start, stop) in zip(run.live, itertools.pairwise(marks)):
        for point in range(int(start * _CURVE_POINTS), min(int(stop * _CURVE_POINTS) + 1, _CURVE_POINTS)):
            curve[point] = max(curve[point], live)
    return curve
