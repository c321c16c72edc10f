"""Chooses among the passes' alternatives by timing them, one change at a time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxfit.analysis import memory
from onnxfit.errors import UnmetError
from onnxfit.layout.interface import Interface
from onnxfit.pipeline import budgeting, measuring, verification
from onnxfit.pipeline.rewriting import Attempt, Job, attempt
from onnxfit.registry import Registry
from onnxfit.report import Timing, Trial
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.optimizer import Optimizer, Selection
from onnxfit.rewrite.tunable import Tunable
from onnxfit.runtime.base import OutOfTimeError, RunError
from onnxfit.runtime.staging import runnable
from onnxfit.splitting.budget import Budget
from onnxfit.timing.bench import Bench

_LONGEST_RACE_SECONDS = 2.0

KEPT = "kept"
NOT_FASTER = "not faster"
SAME_MODEL = "the same model"
OUT_OF_TIME = "out of time"
NO_SIZES = "not tried: the sizes are dynamic, so pass --data or --input-shape"


@dataclass(frozen=True)
class Request:
    """With `seconds` None, the result is only measured.

    `fixed` are the passes that the user named, and `spare` those that may be added.
    """

    threads: int
    seconds: float | None
    fixed: frozenset[str] = frozenset()
    spare: Sequence[Optimizer] = ()


def spare_passes(registry: Registry) -> list[Optimizer]:
    return [registry.get(kind.name) for kind in registry.classes() if issubclass(kind, Tunable) and kind.on_trial]


@dataclass(frozen=True)
class _Change:
    """Puts `optimizer` in the place of the pass with this name, or with None leaves that out.

    `flags` make the same change without --tune.
    """

    flags: str
    name: str
    optimizer: Optimizer | None

    def made_in(self, job: Job) -> Job:
        new = [] if self.optimizer is None else [self.optimizer]
        names = [optimizer.name for optimizer in job.optimizers]
        index = names.index(self.name) if self.name in names else len(names)
        return replace(job, optimizers=[*job.optimizers[:index], *new, *job.optimizers[index + 1 :]])


def _variant(optimizer: Optimizer, options: Mapping[str, Any]) -> _Change:
    def spelled(value: object) -> str:
        if isinstance(value, tuple):
            return ",".join(map(str, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    flags = (f"--option {optimizer.name}.{key.replace('_', '-')}={spelled(value)}" for key, value in options.items())
    return _Change(" ".join(flags), optimizer.name, replace(optimizer, **options))


def _changes(optimizers: Sequence[Optimizer], result: Attempt, request: Request) -> Iterator[_Change]:
    """Passes to add come first: they are the likeliest to win, and time may run out."""
    settled = request.fixed | {optimizer.name for optimizer in optimizers}
    for optimizer in request.spare:
        if optimizer.name not in settled and _would_fire(optimizer, result):
            yield _Change(f"--enable {optimizer.name}", optimizer.name, optimizer)
    for optimizer in optimizers:
        if not isinstance(optimizer, Tunable) or optimizer.name in request.fixed:
            continue
        has_fired = optimizer.name in result.driver.history
        if has_fired or result.driver.declined.get(optimizer.name):
            yield from (_variant(optimizer, options) for options in optimizer.variants)
        if has_fired:
            yield _Change(f"--skip {optimizer.name}", optimizer.name, None)


def _would_fire(optimizer: Optimizer, result: Attempt) -> bool:
    decisions = optimizer.select(result.model.graph, result.driver.context)
    return any(isinstance(decision, Selection) for decision in decisions)


class Tuner:
    """Holds the fastest job so far."""

    def __init__(self, job: Job, request: Request) -> None:
        assert request.seconds is not None
        self._deadline = time.monotonic() + request.seconds
        self.job, self._best, _ = budgeting.attempt_within_budget(job)
        self._rewriting_seconds = request.seconds - self._seconds_left()
        self._bench = _bench(job, self._best, request)
        changes = list(_changes(job.optimizers, self._best, request))
        self.trials = [self._trial(change, len(changes) - done) for done, change in enumerate(changes)]

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _trial(self, change: _Change, still_to_try: int) -> Trial:
        if self._bench.setting.guessed_shapes:
            return Trial(change.flags, NO_SIZES)
        if self._seconds_left() <= self._rewriting_seconds:
            return Trial(change.flags, OUT_OF_TIME)
        self.job.progress(f"timing {change.flags}")
        try:
            job, rival, _ = budgeting.attempt_within_budget(replace(change.made_in(self.job), progress=lambda _: None))
            if _needs_more_memory(job, rival, self._best):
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
        self.job = replace(job, progress=self.job.progress)
        self._best = rival
        return Trial(change.flags, KEPT, race.ratio)


def _bench(job: Job, result: Attempt, request: Request) -> Bench:
    stated = next(iter([*job.shapes_to_try, *result.shapes_to_try]), None)
    return measuring.bench_for(result.model, job.data, request.threads, stated)


def _needs_more_memory(job: Job, rival: Attempt, best: Attempt) -> bool:
    """Under a budget of `min`. One in bytes is kept by the rival's own plan."""
    if not isinstance(job.split, Budget) or job.split.limit is not None:
        return False
    return memory.session_estimate(rival.model.graph) > memory.session_estimate(best.model.graph)


def measure(job: Job, result: Attempt, request: Request, trials: Sequence[Trial]) -> Timing:
    """Before is the model as it was given, if that has the result's inputs and outputs, and else with no pass run."""
    untouched = attempt(replace(job, optimizers=(), split=None)).model
    is_as_given = job.interface == Interface() and not job.signature.outputs
    original = verification.as_given(job.source, untouched) if is_as_given else verification.as_saved(untouched)
    job.progress("timing the result")
    bench = _bench(job, result, request)
    with original as before, runnable(result.model) as after, measuring.explained_failure():
        race = bench.race(before.runnable, after, 2 * measuring.SECONDS)
        return Timing(
            before=measuring.profile(bench, before.runnable, statistics.median(race.first)),
            after=measuring.profile(bench, after, statistics.median(race.second)),
            ratio=race.ratio,
            ratio_interval=list(race.interval),
            trials=list(trials),
        )
