"""Fits a model into a memory budget."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxfit.analysis import cost, cost_models, liveness, memory
from onnxfit.analysis.cost_model import Bands
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, tags, values
from onnxfit.quantities import format_bytes
from onnxfit.report import SplitRegion
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting import enclosure, loops, placing, planner, reductions, unrolled
from onnxfit.splitting.options import Unrolled
from onnxfit.splitting.planner import Choice, Plan, Planner
from onnxfit.splitting.regions import Sliding

DEFAULT_EXTRA_WORK = 0.25
# `min` takes a cheaper plan that comes this close to the least memory.
_CLOSE_ENOUGH = 1.03


@dataclass(frozen=True)
class Budget:
    """`limit` None asks for the least memory. With `use_loops` it is a stock session's; without, the live peak.

    `correction` scales the estimate, after a measurement has shown it to be low.
    """

    limit: int | None
    max_extra_work: float | None
    use_loops: bool
    correction: float = 1.0

    def is_met_by(self, graph: ir.Graph) -> bool:
        used = self.correction * memory.session_estimate(graph) if self.use_loops else liveness.liveness(graph).peak
        return self.limit is not None and used <= self.limit


@dataclass(frozen=True)
class Shortfall:
    """The budget is out of reach by the estimate, and the model was given the lowest plan instead."""

    lowest: int
    cause: str

    def error(self, budget: Budget, lowest: int) -> UnmetError:
        cap = "" if budget.max_extra_work is None else f" within {budget.max_extra_work:.0%} extra work"
        return UnmetError(
            f"a memory budget of {format_bytes(budget.limit or 0)} is out of reach{cap}; "
            f"the lowest that can be reached is {format_bytes(lowest)} ({lowest} bytes){self.cause}"
        )


def check_static(graph: ir.Graph) -> None:
    for value in nodes.fed_inputs(graph):
        known = values.dims(value)
        if known is None or not all(isinstance(dim, int) for dim in known[1:]):
            raise UsageError(
                f"input '{value.name}' has the dynamic shape {value.shape}, so its rows cannot be planned; "
                f"pin it with --input-shape {value.name}=..."
            )


def fit(editor: Editor, budget: Budget, notes: list[str]) -> tuple[list[SplitRegion], Shortfall | None]:
    graph = editor.model.graph
    if tags.enclosed(graph) is not None:
        notes.append("The model was split before, so it was left as it is.")
        cause = ", since the model was split before; start from the original"
        return [], None if budget.limit is None else Shortfall(memory.session_estimate(graph), cause)
    unsplit = memory.session_estimate(graph) if budget.use_loops else liveness.liveness(graph).peak
    staged = reductions.stage(editor, planner.row_map(graph))
    search = Planner(graph, cost_models.STOCK_SESSION if budget.use_loops else cost_models.PLAIN, budget.use_loops)
    chosen, shortfall = _choose(search, budget, _candidates(search, budget, editor, unsplit))
    if chosen.plan.choices:
        placing.reorder(graph, search.order)
    elif budget.limit is None:
        notes.append("No split lowers this model's memory within the cap on extra work.")
    marks = cost.milestones(unit.node for unit in search.order)
    regions = [_apply(editor, choice, marks) for choice in reversed(chosen.plan.choices)]
    reductions.unstage(editor, staged)
    editor.finish()
    if chosen.enclosed:
        enclosure.enclose(editor)
        notes.append("The model runs inside a Loop of one step, which stops ONNX Runtime from allocating it twice.")
    return regions[::-1], shortfall


@dataclass(frozen=True)
class _Candidate:
    plan: Plan
    enclosed: bool
    needs: int


def _candidates(search: Planner, budget: Budget, editor: Editor, unsplit: int) -> list[_Candidate]:
    """From the least extra work to the most."""
    cap = budget.max_extra_work
    if cap is None:
        cap = DEFAULT_EXTRA_WORK if budget.limit is None else math.inf
    all_weights = sum(values.nominal_bytes(v) for v in editor.model.graph.initializers.values())
    found = []
    for plan in search.frontier(cap):
        if not plan.choices:
            found.append(_Candidate(plan, False, math.ceil(budget.correction * unsplit)))
        elif not budget.use_loops:
            found.append(_Candidate(plan, False, plan.peak))
        else:
            own = sum(search.work.weight_bytes[layer.unit] for choice in plan.choices for layer in choice.region.layers)
            for enclosed in (False, True) if enclosure.can_enclose(editor) else (False,):
                needs = cost_models.STOCK_SESSION.banded_bytes(
                    Bands(plan.peak, plan.peak, own + enclosed * all_weights, enclosed)
                )
                found.append(_Candidate(plan, enclosed, math.ceil(budget.correction * needs)))
    return found


def _choose(search: Planner, budget: Budget, candidates: list[_Candidate]) -> tuple[_Candidate, Shortfall | None]:
    least = min(candidate.needs for candidate in candidates)
    limit = _CLOSE_ENOUGH * least if budget.limit is None else budget.limit
    if (chosen := next((candidate for candidate in candidates if candidate.needs <= limit), None)) is not None:
        return chosen, None
    lowest = next(candidate for candidate in candidates if candidate.needs == least)
    tensor = search.bottleneck(lowest.plan)
    cause = (
        "" if tensor is None else f", set by the tensor '{tensor.name}' ({format_bytes(values.nominal_bytes(tensor))})"
    )
    return lowest, Shortfall(least, cause)


def _apply(editor: Editor, choice: Choice, marks: list[float]) -> SplitRegion:
    region, plan = choice.region, choice.option.plan
    place = partial(placing.replace_region, editor, region, span=(marks[choice.start], marks[choice.stop]))
    if isinstance(plan, Unrolled):
        return place(lambda _: unrolled.write(editor, region, planner.shares(plan)), "unrolled", plan.bands)
    if isinstance(plan, Sliding):
        return place(partial(loops.write_sliding, editor, region, plan), "loop-recompute", plan.steps)
    return place(partial(loops.write_streaming, editor, region, plan), "loop-carry", plan.steps)
