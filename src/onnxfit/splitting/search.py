"""Tries the variants of a model, and lists the plans of all of them by the memory that they need."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfit.analysis.cost_model import BandedRun
from onnxfit.graph import nodes, values
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting import bottlenecks, enclosure, variants
from onnxfit.splitting.bottlenecks import Bottleneck
from onnxfit.splitting.loops import DYNAMIC_OPSET
from onnxfit.splitting.options import Setting
from onnxfit.splitting.planner import Plan, Planner
from onnxfit.splitting.pricing import Effort
from onnxfit.splitting.seeds import Strategy
from onnxfit.splitting.variants import Applied, Variant

# What storing less is worth; see Variant. The last ones get through a run of norms, each of which holds a tensor.
_PRICES = (0, 0.1, 0.3, 0.7, 1.6, 6, 25, 400)
# Next to nothing, so that a model stays as it is wherever that is enough.
_ENCLOSURE_WORK = 1e-6


@dataclass(frozen=True)
class Candidate:
    """A plan, described so that it can be made again once its variant has been undone. No `variant` is no bands."""

    variant: Variant | None
    peak: int
    taken_apart: frozenset[ir.Node]
    is_enclosed: bool
    needs: int
    extra_work: float
    extra_multiply_adds: float
    bottleneck: Bottleneck | None
    # Whether the lowest bands there are still set the peak, so that only a second axis would help.
    is_bound_by_one_row: bool = False
    # The part of `needs` that the model's outputs take, which lower bands do not change.
    returned: int = 0


class Search:
    """Leaves the model as it was. `usual_cap` is the extra work that a plan may add without being asked to."""

    def __init__(self, editor: Editor, setting: Setting, usual_cap: float) -> None:
        self._editor = editor
        self._setting = setting
        self._usual_cap = usual_cap
        self._strategies = list(Strategy) if _has_outer_axis(editor.model) else [Strategy.LONG_AXIS]
        self._total: Effort | None = None
        self._found: list[Candidate] = []
        self._lowest_peak = math.inf
        self._bottleneck: Bottleneck | None = None
        self._can_enclose = _can_enclose(setting)
        self._prices = {strategy: list(_PRICES) for strategy in self._strategies}  # those not yet tried
        self._last_repeated: dict[Strategy, Effort] = {}
        for strategy in self._strategies:
            self._found += self._at_rising_prices(strategy, usual_cap)
        self._found += without_bands(setting, self._bottleneck)

    def candidates(self) -> list[Candidate]:
        """From the most memory to the least, with ever more work by both measures: more memory never buys more work."""
        return _undominated(self._found, self._usual_cap)

    def go_past_the_cap(self) -> None:
        """Adds the variants whose repeated work alone is past the cap, so the plans within it stay the same."""
        for strategy in self._strategies:
            self._found += self._at_rising_prices(strategy, math.inf)

    def _at_rising_prices(self, strategy: Strategy, most_repeated: float) -> list[Candidate]:
        found: list[Candidate] = []
        prices = self._prices[strategy]
        while prices:
            variant = Variant(strategy, prices[0])
            applied = variants.apply(self._editor, self._setting, variant)
            is_too_much = self._total is not None and applied.extra.share_of(self._total) > most_repeated
            if not is_too_much and applied.extra != self._last_repeated.get(strategy):
                self._last_repeated[strategy] = applied.extra
                found += self._planned(variant, applied)
            variants.undo(self._editor)
            if is_too_much:
                break
            del prices[0 : len(prices) if applied.is_final else 1]
        return found

    def _planned(self, variant: Variant, applied: Applied) -> Iterator[Candidate]:
        setting = self._setting
        planner = Planner(setting.model.graph, setting, variant.strategy, applied.repeats, self._total)
        total = self._total = planner.total
        plans = list(planner.frontier(math.inf))
        if plans and applied.extra.share_of(total) <= self._usual_cap and plans[-1].peak < self._lowest_peak:
            self._lowest_peak = plans[-1].peak
            self._bottleneck = bottlenecks.of(plans[-1], applied.origins, setting.known_tensors)
        for plan in plans:
            if plan.choices:
                yield from _described(plan, variant, applied, setting, total, self._can_enclose)


def without_bands(setting: Setting, bottleneck: Bottleneck | None = None) -> Iterator[Candidate]:
    """The model as it is, and inside a Loop of one step."""
    graph = setting.model.graph
    plain = Candidate(None, 0, frozenset(), False, setting.costs.run_bytes(graph), 0, 0, bottleneck)
    yield plain
    if _can_enclose(setting):
        yield replace(plain, is_enclosed=True, needs=setting.costs.enclosed_bytes(graph), extra_work=_ENCLOSURE_WORK)


def _can_enclose(setting: Setting) -> bool:
    return (
        setting.costs.gains_from_enclosure
        and setting.opset >= DYNAMIC_OPSET
        and enclosure.can_enclose(setting.model.graph)
    )


def _undominated(found: list[Candidate], usual_cap: float) -> list[Candidate]:
    """Past the cap only time counts: there, bands of a single row waste no multiply-adds and would hide all else."""
    kept: list[Candidate] = []
    for candidate in sorted(found, key=lambda c: (c.needs, c.extra_work)):
        if kept and candidate.extra_work >= kept[-1].extra_work:
            continue
        if not kept or kept[-1].extra_work > usual_cap or candidate.extra_multiply_adds <= kept[-1].extra_multiply_adds:
            kept.append(candidate)
    return kept[::-1]


def _has_outer_axis(model: ir.Model) -> bool:
    """A batch of several, or heads: the first axis of some product of two activations."""
    products = (node for node in nodes.walk(model.graph) if nodes.op(node) in ("MatMul", "Einsum"))
    tensors = [*nodes.fed_inputs(model.graph), *(node.outputs[0] for node in products)]
    return any(
        math.prod(values.nominal_shape(value)[:-2][: 1 if value.is_graph_input() else None]) > 1 for value in tensors
    )


def _described(
    plan: Plan, variant: Variant, applied: Applied, setting: Setting, total: Effort, can_enclose: bool
) -> Iterator[Candidate]:
    bottleneck = bottlenecks.of(plan, applied.origins, setting.known_tensors)
    extra = plan.extra + applied.extra
    inside = {layer.unit.node for choice in plan.choices for layer in choice.region.layers}
    taken_apart = frozenset(node for node, written in applied.written.items() if not inside.isdisjoint(written))
    own_weights = sum(setting.costs.copied_bytes(choice.region.whole_reads) for choice in plan.choices)
    returned = sum(choice.option.returned for choice in plan.choices)
    graph = setting.model.graph
    for is_enclosed in (False, True) if can_enclose else (False,):
        weights = own_weights + is_enclosed * setting.costs.copied_bytes(graph.initializers.values())
        needs = setting.costs.banded_bytes(BandedRun(plan.peak, _outer_peak(plan), returned, weights, is_enclosed))
        yield Candidate(
            variant,
            plan.peak,
            taken_apart,
            is_enclosed,
            needs,
            extra.share_of(total),
            extra.multiply_adds,
            bottleneck,
            _is_bound_by_one_row(plan),
            returned,
        )


def _is_bound_by_one_row(plan: Plan) -> bool:
    choice = None if plan.peak_site is None else plan.peak_site.choice
    if choice is None:
        return False
    working = choice.option.peak + choice.option.returned - 2 * sum(map(values.nominal_bytes, choice.region.outputs))
    return (
        2 * choice.option.steps > choice.region.whole_strides - choice.region.overlap.total
        and 2 * working > plan.peak + choice.option.returned
    )


def _outer_peak(plan: Plan) -> int:
    """Of the main graph's tensors that are not its outputs."""
    planner = plan.choices[0].planner
    return planner.outer_peak([choice for choice in plan.choices if choice.planner is planner])
