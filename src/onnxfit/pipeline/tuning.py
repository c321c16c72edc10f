"""Chooses among the passes' alternatives by timing them, one change at a time."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxfit.analysis import memory
from onnxfit.errors import UnmetError, UsageError
from onnxfit.pipeline import budgeting, measuring
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.stages import Stage
from onnxfit.pipeline.steps.base import State
from onnxfit.report import Trial
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.optimizer import Optimizer, Selection
from onnxfit.rewrite.tunable import Tunable
from onnxfit.runtime.base import OutOfTimeError, RunError
from onnxfit.runtime.staging import runnable

_LONGEST_RACE_SECONDS = 2.0

KEPT = "kept"
NOT_FASTER = "not faster"
SAME_MODEL = "the same model"
OUT_OF_TIME = "out of time"
NO_SIZES = "not tried: the sizes are dynamic, so pass --data or --input-shape"


def check(request: Request) -> None:
    if request.options.tune and not request.target.takes_everything:
        raise UsageError(f"--tune times ONNX Runtime's CPU provider, which says nothing about {request.target.name}")


def tune(stage: Stage) -> tuple[Stage, list[Trial]]:
    """The fastest stage that was found, and what was tried."""
    tuner = _Tuner(stage)
    return tuner.stage, tuner.trials


@dataclass(frozen=True)
class _Change:
    """Puts `optimizer` in the place of the pass with this name, or with None leaves that out.

    `flags` make the same change without --tune.
    """

    flags: str
    name: str
    optimizer: Optimizer | None

    def made_in(self, stage: Stage) -> Stage:
        new = [] if self.optimizer is None else [self.optimizer]
        names = [optimizer.name for optimizer in stage.optimizers]
        index = names.index(self.name) if self.name in names else len(names)
        return stage.with_passes([*stage.optimizers[:index], *new, *stage.optimizers[index + 1 :]])


def _variant(optimizer: Optimizer, options: Mapping[str, Any]) -> _Change:
    def spelled(value: object) -> str:
        if isinstance(value, tuple):
            return ",".join(map(str, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    flags = (f"--option {optimizer.name}.{key.replace('_', '-')}={spelled(value)}" for key, value in options.items())
    return _Change(" ".join(flags), optimizer.name, replace(optimizer, **options))


def _changes(optimizers: Sequence[Optimizer], result: State) -> Iterator[_Change]:
    """Passes to add come first: they are the likeliest to win, and time may run out."""
    asked = result.request.options
    registry = result.request.registry
    named = set(map(registry.resolve, (*(asked.only or ()), *asked.skip, *asked.enable, *asked.options)))
    settled = named | {optimizer.name for optimizer in optimizers}
    spare = [kind for kind in registry.classes() if issubclass(kind, Tunable) and kind.on_trial and asked.only is None]
    for optimizer in (registry.get(kind.name) for kind in spare):
        if optimizer.name not in settled and _would_fire(optimizer, result):
            yield _Change(f"--enable {optimizer.name}", optimizer.name, optimizer)
    for optimizer in optimizers:
        if not isinstance(optimizer, Tunable) or optimizer.name in named:
            continue
        has_fired = optimizer.name in result.driver.history
        if has_fired or result.driver.declined.get(optimizer.name):
            yield from (_variant(optimizer, options) for options in optimizer.variants)
        if has_fired:
            yield _Change(f"--skip {optimizer.name}", optimizer.name, None)


def _would_fire(optimizer: Optimizer, result: State) -> bool:
    decisions = optimizer.select(result.model.graph, result.driver.context)
    return any(isinstance(decision, Selection) for decision in decisions)


class _Tuner:
    """Holds the fastest stage so far."""

    def __init__(self, stage: Stage) -> None:
        seconds = stage.request.options.tune_seconds
        self._deadline = time.monotonic() + seconds
        self.stage, self._best, _ = budgeting.attempt_within_budget(stage)
        self._rewriting_seconds = seconds - self._seconds_left()
        self._bench = measuring.bench_for_result(self._best)
        changes = list(_changes(stage.optimizers, self._best))
        self.trials = [self._trial(change, len(changes) - done) for done, change in enumerate(changes)]

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _trial(self, change: _Change, still_to_try: int) -> Trial:
        if self._bench.setting.guessed_shapes:
            return Trial(change.flags, NO_SIZES)
        if self._seconds_left() <= self._rewriting_seconds:
            return Trial(change.flags, OUT_OF_TIME)
        self._best.progress(f"timing {change.flags}")
        try:
            stage, rival, _ = budgeting.attempt_within_budget(change.made_in(self.stage))
            if _needs_more_memory(rival, self._best):
                return Trial(change.flags, "it needs more memory")
            with runnable(self._best.model) as first, runnable(rival.model) as second:
                if first == second:
                    return Trial(change.flags, SAME_MODEL)
                seconds = min(_LONGEST_RACE_SECONDS, self._seconds_left() / (2 * still_to_try))
                race = self._bench.race(first, second, seconds, limit=max(self._seconds_left(), 0))
                if race.second_wins:  # of many trials one may win by luck, but hardly twice
                    race = self._bench.race(first, second, seconds, limit=max(self._seconds_left(), 0))
        except OutOfTimeError:
            return Trial(change.flags, OUT_OF_TIME)
        except (PassError, RunError, UnmetError) as error:
            return Trial(change.flags, f"it failed: {error}")
        if not race.second_wins:
            return Trial(change.flags, NOT_FASTER, race.ratio)
        self.stage = stage
        self._best = rival
        return Trial(change.flags, KEPT, race.ratio)


def _needs_more_memory(rival: State, best: State) -> bool:
    """Under a budget of `min`. One in bytes is kept by the rival's own plan."""
    if rival.request.options.memory_budget != "min":
        return False
    return memory.session_estimate(rival.model.graph) > memory.session_estimate(best.model.graph)
