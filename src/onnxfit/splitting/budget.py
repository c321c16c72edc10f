"""Fits a model into a memory budget."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxfit.analysis import liveness, memory
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, values
from onnxfit.quantities import format_bytes
from onnxfit.report import SplitRegion
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting import loops, placing, planner, reductions, unrolled
from onnxfit.splitting.options import Unrolled
from onnxfit.splitting.planner import Choice, Plan, Planner
from onnxfit.splitting.regions import Sliding

DEFAULT_EXTRA_WORK = 0.25


@dataclass(frozen=True)
class Budget:
    """`limit` None asks for the least memory. With `use_loops` it is a stock session's; without, the live peak.

    `correction` scales the estimate, after a measurement has shown it to be low.
    """

    limit: int | None
    max_extra_work: float | None
    use_loops: bool
    correction: float = 1.0

    def needs(self, live_peak: int) -> int:
        return math.ceil(self.correction * memory.session_bytes(live_peak)) if self.use_loops else live_peak

    def allowed_peak(self, limit: int) -> int:
        return memory.live_peak_within(math.floor(limit / self.correction)) if self.use_loops else limit


def check_static(graph: ir.Graph) -> None:
    for value in nodes.fed_inputs(graph):
        known = values.dims(value)
        if known is None or not all(isinstance(dim, int) for dim in known[1:]):
            raise UsageError(
                f"input '{value.name}' has the dynamic shape {value.shape}, so its rows cannot be planned; "
                f"pin it with --input-shape {value.name}=..."
            )


def fit(editor: Editor, budget: Budget, notes: list[str]) -> list[SplitRegion]:
    graph = editor.model.graph
    check_static(graph)
    if any(values.static_shape(value) is None for value in nodes.fed_inputs(graph)):
        notes.append("The batch is dynamic; memory was planned for a batch of 1.")
    buffers = liveness.SessionBuffers if budget.use_loops else liveness.Buffers
    if budget.limit is not None and budget.needs(liveness.liveness(graph, None, buffers()).peak) <= budget.limit:
        notes.append(f"The model already fits {format_bytes(budget.limit)}, so nothing was split.")
        return []
    staged = reductions.stage(editor, planner.row_map(graph))
    search = Planner(graph, buffers(), budget.use_loops)
    plan = _choose(search, budget)
    if plan.choices:
        placing.reorder(graph, search.order)
    else:
        notes.append("No split lowers this model's memory within the cap on extra work.")
    regions = [_apply(editor, choice, len(search.order)) for choice in reversed(plan.choices)]
    reductions.unstage(editor, staged)
    return regions[::-1]


def _choose(search: Planner, budget: Budget) -> Plan:
    if budget.limit is None:
        return search.least(DEFAULT_EXTRA_WORK if budget.max_extra_work is None else budget.max_extra_work)
    cap = math.inf if budget.max_extra_work is None else budget.max_extra_work
    plan = search.within(budget.allowed_peak(budget.limit))
    if plan is not None and plan.extra_work <= cap:
        return plan
    lowest = search.least(cap)
    tensor, needed = search.bottleneck(lowest), budget.needs(lowest.peak)
    cause = "" if tensor is None else f", set by the tensor '{tensor.name}' ({format_bytes(values.nominal_bytes(tensor))})"
    raise UnmetError(
        f"a memory budget of {format_bytes(budget.limit)} is out of reach"
        + (f" within {cap:.0%} extra work" if cap < math.inf else "")
        + f"; the lowest that can be reached is {format_bytes(needed)} ({needed} bytes){cause}"
    )


def _apply(editor: Editor, choice: Choice, length: int) -> SplitRegion:
    region, plan = choice.region, choice.option.plan
    place = partial(placing.replace_region, editor, region, span=(choice.start / length, choice.stop / length))
    if isinstance(plan, Unrolled):
        return place(lambda _: unrolled.write(editor, region, planner.shares(plan)), "unrolled", plan.bands)
    if isinstance(plan, Sliding):
        return place(partial(loops.write_sliding, editor, region, plan), "loop-recompute", plan.steps)
    return place(partial(loops.write_streaming, editor, region, plan), "loop-carry", plan.steps)
