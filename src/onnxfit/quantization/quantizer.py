"""Finds the fastest plan whose error stays within a budget, and writes it into the model."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UnmetError
from onnxfit.graph import nodes
from onnxfit.graph.tensors import Array
from onnxfit.quantization import forms, sensitivity, splits
from onnxfit.quantization.forms import Form, Plan
from onnxfit.quantization.gauge import Gauge
from onnxfit.quantization.running import Running
from onnxfit.quantization.search import Knapsack, Rungs
from onnxfit.quantization.sensitivity import Group
from onnxfit.quantization.study import Study
from onnxfit.quantization.units import Unit
from onnxfit.report import LayerGroup, PartError, Quantized
from onnxfit.rewrite.editor import Editor
from onnxfit.samples import Samples
from onnxfit.targets.target import Target

# The shares of the budget that may be used on the samples that were seen, and on those that were held back.
# The rest is a margin for inputs that are unlike either.
_SEEN_MARGIN = 0.85
_HELD_BACK_MARGIN = 0.92
# A plan whose error is within this share of its goal is not improved on. The search aims just below the goal.
_CLOSE_ENOUGH = 0.95
_AIM = 0.98
_CORRECTIONS = 5
_CHECKED_SAMPLES = 32
# An estimate has to fall to this share to be believed.
_CLEAR_GAIN = 0.95
# Up to this share it is a tie, which no timing could tell from the float model.
_TIE = 1.02
_NO_GAIN = "it would not be faster"
_TOO_LOSSY = "its error does not fit the budget"


@dataclass(frozen=True)
class _Effort:
    """How many plans are run to measure the groups' errors, and on how many samples each."""

    trials: int
    samples: int


_LARGE_MODEL_BYTES = 256 << 20
_THOROUGH = _Effort(trials=24, samples=6)
_SPARING = _Effort(trials=14, samples=2)


@dataclass(frozen=True)
class Goal:
    """`bits` is 8 or 4. The nodes in `kept` stay float."""

    bits: int
    forms: Sequence[Form]
    max_error: float
    kept: Collection[ir.Node] = ()


def quantize(
    editor: Editor, target: Target, goal: Goal, samples: Samples, progress: Callable[[str], None]
) -> Quantized:
    """Leaves the model as it is where quantizing does not pay. Raises RunError if it does not run on the samples."""
    seen, held_back = splits.split(samples)
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
        progress("running the float model")
        checked = seen.subset(range(min(len(seen), _CHECKED_SAMPLES)))
        running = Running(editor.model, Path(folder))
        gauge = Gauge(running, checked, held_back, fused=target.takes_everything)
        progress("calibrating")
        study = Study(editor, running, target, goal.forms, goal.kept, seen)
        _check_has_layers(study)
        search = _Search(study, gauge, _SPARING if running.weight_bytes > _LARGE_MODEL_BYTES else _THOROUGH, progress)
        plan, errors = search.within(goal.max_error)
    shares = study.times(plan)
    groups = _described(study, search.squares, plan)
    study.write(plan)
    editor.finish()
    parts = [PartError(str(part), float(error)) for part, error in zip(gauge.parts, errors)]
    return Quantized(f"int{goal.bits}", goal.max_error, len(seen), len(held_back), parts, groups, shares)


def _check_has_layers(study: Study) -> None:
    if study.ladders:
        return
    if not study.reasons:
        raise UnmetError(
            "nothing can be quantized: the main graph has no convolution or matrix product with constant weights"
        )
    unit, reason = max(study.reasons.items(), key=lambda entry: entry[0].layer is not None)
    raise UnmetError(f"no layer can be quantized. For {nodes.named(unit.node)}, {reason}")


class _Search:
    def __init__(self, study: Study, gauge: Gauge, effort: _Effort, progress: Callable[[str], None]) -> None:
        self._study = study
        self._gauge = gauge
        self._progress = progress
        self._ladders = study.paying_ladders()
        self._measured: dict[Rungs, tuple[Plan, float]] = {}
        self._trials = 0
        if not self._pays({unit.node: ladder[0] for unit, ladder in self._ladders.items()}):
            self._ladders = {}
        study.round_weights(self._ladders, progress)
        errors = functools.partial(self._errors, indices=gauge.seen[: effort.samples])
        self.squares = sensitivity.measured(self._ladders, study.work, errors, effort.trials)
        self._knapsack = Knapsack(list(self.squares.values()), functools.cache(lambda r: study.cost(self._plan(r))))

    def within(self, budget: float) -> tuple[Plan, Array]:
        """The plan, and the error of each part of the outputs on the samples that were held back."""
        goal = _SEEN_MARGIN * budget
        while plan := self._fastest(goal):
            errors = self._errors(plan, self._gauge.held_back)
            if errors.max() <= _HELD_BACK_MARGIN * budget:
                return plan, errors
            error_seen = next(error for tried, error in self._measured.values() if tried is plan)
            if not (goal := _AIM * error_seen * _HELD_BACK_MARGIN * budget / errors.max()) > 0:
                break
        return {}, np.zeros(len(self._gauge.parts))

    def _fastest(self, goal: float) -> Plan:
        """An accelerator gets a float layer only if the budget cannot be kept without one."""
        all_float = tuple(len(squares) - 1 for squares in self.squares.values())
        no_float = tuple(rung - 1 for rung in all_float)
        for highest in [all_float] if self._study.on_cpu else [no_float, all_float]:
            self._approach(goal, highest)
            if fitting := [plan for plan, error in self._measured.values() if error <= goal and self._pays(plan)]:
                return min(fitting, key=self._study.cost)
        return {}

    def _approach(self, goal: float, highest: Rungs) -> None:
        """Errors add up only roughly, so each choice is run, and the next one aims off by as much as it missed."""
        aim = goal
        for _ in range(_CORRECTIONS if self.squares else 0):
            rungs = self._knapsack.solve(aim, highest)
            is_new = rungs not in self._measured
            if is_new:
                plan = self._study.pruned(self._plan(rungs))
                self._measured[rungs] = plan, float(self._errors(plan, self._gauge.seen).max()) if plan else 0.0
            error = self._measured[rungs][1]
            if error <= goal and (not is_new or not error or error >= _CLOSE_ENOUGH * goal):
                return
            correction = _AIM * goal / error if math.isfinite(error) else 0.5
            aim = min(self._knapsack.error(rungs), math.inf if error <= goal else aim) * correction

    def _plan(self, rungs: Rungs) -> Plan:
        return sensitivity.plan_for(list(self.squares), rungs, self._ladders)

    def _pays(self, plan: Plan) -> bool:
        shares = self._study.times(plan).values()
        return max(shares) <= _TIE and min(shares) <= _CLEAR_GAIN

    def _errors(self, plan: Plan, indices: range) -> Array:
        self._trials += 1
        self._progress(f"measuring errors (trial {self._trials})")
        with self._study.tried(plan):
            return self._gauge.errors(indices)


def _described(study: Study, squares: Mapping[Group, Array], plan: Plan) -> list[LayerGroup]:
    """In the model's order. Layers that were measured together and fared alike are one entry."""
    measured_in = {unit: group for group in squares for unit in group}
    alike: dict[tuple[Group | Unit, Form | None, str | None], list[Unit]] = {}
    for unit in study.layers:
        group = measured_in.get(unit)
        is_dropped = group is not None and not any(other.node in plan for other in group)
        reason = None if unit.node in plan else study.reasons.get(unit, _TOO_LOSSY if is_dropped else _NO_GAIN)
        alike.setdefault((group or unit, plan.get(unit.node), reason), []).append(unit)
    described = []
    for (_, form, reason), members in alike.items():
        group = measured_in.get(members[0])
        described.append(
            LayerGroup(
                layers=[nodes.label(unit.node) for unit in members],
                op=members[0].op,
                form=str(form or forms.FLOAT),
                time_share=sum(map(study.work, members)),
                error=None if group is None else math.sqrt(squares[group][0].max() * len(members) / len(group)),
                reason=reason,
            )
        )
    return described
