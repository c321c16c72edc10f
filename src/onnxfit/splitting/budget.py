"""Fits a model into a memory budget."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.analysis.cost_model import CostModel
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, normalize, tags
from onnxfit.graph.dims import Dim
from onnxfit.quantities import format_bytes
from onnxfit.report import SplitRegion
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting import carrying, placing, sliding, unrolled, variants
from onnxfit.splitting.loops import DYNAMIC_OPSET, SEQUENCE_OPSET, Join
from onnxfit.splitting.options import Setting, Unrolled
from onnxfit.splitting.planner import Choice, Plan, Planner
from onnxfit.splitting.search import Candidate, Search, without_bands
from onnxfit.splitting.sliding import Sliding

# What `min` may add, and past which any plan says so.
DEFAULT_EXTRA_WORK = 0.25
# `min` takes a cheaper plan that comes this close to the least memory, the outputs left aside.
_CLOSE_ENOUGH = 1.05
# It then spends up to this much more work on smaller buffers.
_LOWERING_WORK = 0.03


@dataclass(frozen=True)
class Budget:
    """`limit` None asks for the least memory, as `costs` counts it. Without a `join`, bands are unrolled.

    `max_shapes` are the largest sizes of dynamic inputs, by name. `makes_unsigned` lets int8 activations move
    to uint8 first. `correction` scales the estimate, after a measurement has shown it to be low.
    `makes_bands` is off after one has shown that they gain nothing.
    """

    limit: int | None
    max_extra_work: float | None
    costs: CostModel
    join: Join | None
    max_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    makes_unsigned: bool = False
    correction: float = 1.0
    makes_bands: bool = True
    # The tensors of the user's own file, which are the only ones that a message may name.
    known_tensors: Container[str] = frozenset()

    def is_met_by(self, graph: ir.Graph) -> bool:
        return self.limit is not None and self.correction * self.costs.run_bytes(graph) <= self.limit

    def cheapest(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of those that are enough, which come in the order of their work."""
        lowest = candidates[-1]
        if self.limit is None:
            limit = lowest.returned + _CLOSE_ENOUGH * (lowest.needs - lowest.returned)
        else:
            limit = self.limit / self.correction
        return next((candidate for candidate in candidates if candidate.needs <= limit), None)

    @property
    def cap(self) -> float:
        if self.max_extra_work is not None:
            return self.max_extra_work
        return DEFAULT_EXTRA_WORK if self.limit is None else math.inf

    def setting(self, model: ir.Model) -> Setting:
        lacks_sequences = self.join is not None and normalize.default_opset(model) < SEQUENCE_OPSET
        return Setting(model, self.costs, Join.STACK if lacks_sequences else self.join, self.known_tensors)


@dataclass(frozen=True)
class Shortfall:
    """The budget is out of reach by the estimate, and the model was given the lowest plan instead."""

    unsplit: int
    lowest: int
    cause: str

    def error(self, budget: Budget, lowest: int) -> UnmetError:
        assert budget.limit is not None
        cap = "" if budget.max_extra_work is None else f" within {budget.max_extra_work:.0%} extra work"
        return UnmetError(
            f"a memory budget of {format_bytes(budget.limit)} is out of reach{cap}; the model takes about "
            f"{format_bytes(self.unsplit)} now, and the lowest that can be reached is {format_bytes(lowest)} "
            f"({lowest} bytes){self.cause}"
        )


@dataclass(frozen=True)
class Decision:
    """What to write, and what to tell the user if it is not enough."""

    candidate: Candidate
    shortfall: Shortfall | None


class Written(NamedTuple):
    regions: list[SplitRegion]
    cut_lengths: list[Dim]


def was_split(graph: ir.Graph) -> bool:
    return any(tags.LOOP in node.metadata_props for node in nodes.walk(graph))


def lowest_without_bands(model: ir.Model, budget: Budget) -> Candidate:
    return min(without_bands(budget.setting(model)), key=lambda candidate: candidate.needs)


def decide(editor: Editor, budget: Budget, notes: list[str]) -> Decision:
    """Leaves the model as it was."""
    if not budget.makes_bands:
        return Decision(lowest_without_bands(editor.model, budget), None)
    setting = budget.setting(editor.model)
    search = Search(editor, setting, DEFAULT_EXTRA_WORK)
    if _calls_for_costly_plans(budget, search.candidates()):
        search.go_past_the_cap()
    every = search.candidates()
    allowed = [candidate for candidate in every if candidate.extra_work <= budget.cap]
    lowest = allowed[-1]
    chosen = budget.cheapest(allowed)
    cause = _cause(lowest, every, setting)
    if chosen is None:
        unsplit = budget.costs.run_bytes(editor.model.graph)
        return Decision(lowest, Shortfall(unsplit, math.ceil(budget.correction * lowest.needs), cause))
    if budget.limit is None and chosen.variant is None:
        notes.append(f"No split lowers this model's memory of about {format_bytes(chosen.needs)}{cause}.")
    return Decision(chosen, None)


def _calls_for_costly_plans(budget: Budget, candidates: Sequence[Candidate]) -> bool:
    """They take long to find, and serve as the plan if the cap allows it, or else as advice."""
    usual = budget.cheapest([candidate for candidate in candidates if candidate.extra_work <= DEFAULT_EXTRA_WORK])
    if usual is None:
        return True
    return budget.limit is None and (usual.variant is None or budget.cap > DEFAULT_EXTRA_WORK)


def _cause(lowest: Candidate, every: list[Candidate], setting: Setting) -> str:
    """What blocks, and the next thing to try."""
    beyond_cap = [c for c in every if _CLOSE_ENOUGH * c.needs < lowest.needs]
    is_dynamic = not cost.summarize(setting.model).static
    if beyond_cap:
        share = math.ceil(100 * beyond_cap[0].extra_work)
        advice = f"Try --max-extra-work {share}%, which gets to about {format_bytes(beyond_cap[0].needs)}"
    elif is_dynamic and setting.join is None:
        advice = "Bands can be unrolled only for a fixed size, so try --input-shape"
    elif is_dynamic and setting.opset < DYNAMIC_OPSET:
        advice = f"Dynamic lengths can be split from opset {DYNAMIC_OPSET} on, so try --opset {DYNAMIC_OPSET}"
    elif is_dynamic and setting.join is Join.STACK and lowest.variant is None:
        advice = "A Loop without sequences cannot split a length that may be 0, so try --input-shape"
    elif lowest.bottleneck is not None and not lowest.bottleneck.is_output:
        advice = f"Try a smaller input, or run the model in two parts, cut with --outputs {lowest.bottleneck.tensor}"
    else:
        advice = "Try a smaller input, or a narrower output with --output-type uint8"
    return ("" if lowest.bottleneck is None else f", set by {lowest.bottleneck}") + f". {advice}"


def write(editor: Editor, budget: Budget, candidate: Candidate) -> Written:
    planner, plan = _planned_again(editor, budget.setting(editor.model), candidate)
    if budget.limit is None and plan.choices and budget.costs.gains_from_enclosure:
        plan = planner.with_smaller_buffers(plan, min(_LOWERING_WORK, max(budget.cap - candidate.extra_work, 0)))
    planners = dict.fromkeys(choice.planner for choice in plan.choices)
    marks = {planner: cost.milestones(unit.node for unit in planner.order) for planner in planners}
    for planner in planners:
        placing.reorder(editor, planner.order)
    regions = [_write_choice(editor, choice, marks[choice.planner], budget.costs) for choice in reversed(plan.choices)]
    editor.remove_unread()
    cut = [choice.region.rows[value].length for choice in plan.choices for value in choice.region.origins]
    return Written(regions[::-1], cut)


def _planned_again(editor: Editor, setting: Setting, candidate: Candidate) -> tuple[Planner, Plan]:
    """An op stays whole if no region holds a part of it, unless that makes the plan worse."""
    variant = candidate.variant
    assert variant is not None
    for only in (candidate.taken_apart, None):
        applied = variants.apply(editor, setting, variant, only)
        planner = Planner(editor.model.graph, setting, variant.strategy, applied.repeats)
        plan = planner.within(candidate.peak)
        allowed = math.inf if only is None else candidate.extra_multiply_adds - applied.extra.multiply_adds
        if plan is not None and plan.extra.multiply_adds <= allowed + 1:  # 1 for the rounding of the difference
            return planner, plan
        variants.undo(editor)
    raise AssertionError("a plan that was found once was not found again")


def _write_choice(editor: Editor, choice: Choice, marks: list[float], costs: CostModel) -> SplitRegion:
    region = choice.region
    form = choice.option.form
    first = nodes.label(region.layers[0].unit.node)
    last = nodes.label(region.layers[-1].unit.node)
    shared = {value for value in region.whole_reads if costs.stays_outside(value)}
    if isinstance(form, Unrolled):
        name = "unrolled"
        placing.replace_region(editor, region, lambda _: unrolled.write(editor, region, form.shares))
    elif isinstance(form, Sliding):
        name = "loop-recompute"
        placing.replace_region(editor, region, partial(sliding.write, editor, region, form, shared=shared))
    else:
        name = "loop-carry"
        placing.replace_region(editor, region, partial(carrying.write, editor, region, form, shared=shared))
    axis = str(region.rows[region.outputs[0]].axis)
    extra = round(choice.option.extra.multiply_adds)
    span = marks[choice.start], marks[choice.stop]
    return SplitRegion(first, last, len(region.layers), name, axis, choice.option.steps, extra, span)
