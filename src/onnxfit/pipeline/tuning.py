"""Chooses among the passes' alternatives by timing them, one change at a time."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxfit.analysis import memory
from onnxfit.errors import UnmetError
from onnxfit.pipeline import budgeting, measuring
from onnxfit.pipeline.rewriting import Attempt, Job, attempt
from onnxfit.report import Timing, Trial
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.optimizer import Optimizer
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
    """With `seconds` None, the result is only measured. `fixed` are the passes that the user named."""

    threads: int
    seconds: float | None
    fixed: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Change:
    """Gives a pass other options, or with None leaves it out."""

    name: str
    options: dict[str, object] | None

    @property
    def flags(self) -> str:
        """What makes the same change without --tune."""
        if self.options is None:
            return f"--skip {self.name}"
        settings = (f"{key.replace('_', '-')}={str(value).lower()}" for key, value in self.options.items())
        return " ".join(f"--option {self.name}.{setting}" for setting in settings)

    def made_in(self, job: Job) -> Job:
        if self.options is None:
            return replace(job, optimizers=[o for o in job.optimizers if o.name != self.name])
        changed = [dataclasses.replace(o, **self.options) if o.name == self.name else o for o in job.optimizers]
        return replace(job, optimizers=changed)


def _changes(optimizers: Sequence[Optimizer], result: Attempt, fixed: frozenset[str]) -> Iterator[_Change]:
    for optimizer in optimizers:
        has_fired = optimizer.name in result.driver.history
        if not isinstance(optimizer, Tunable) or optimizer.name in fixed:
            continue
        if has_fired or result.driver.declined.get(optimizer.name):
            yield from (_Change(optimizer.name, dict(options)) for options in optimizer.variants)
        if has_fired:
            yield _Change(optimizer.name, None)


class Tuner:
    """Holds the fastest job so far."""

    def __init__(self, job: Job, request: Request) -> None:
        assert request.seconds is not None
        self._deadline = time.monotonic() + request.seconds
        self.job, self._best, _ = budgeting.attempt_within_budget(job)
        self._rewriting_seconds = request.seconds - self._seconds_left()
        self._bench = _bench(job, self._best, request)
        changes = list(_changes(job.optimizers, self._best, request.fixed))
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
    """Before is the model with the result's inputs and outputs, and no pass run."""
    untouched = attempt(replace(job, optimizers=(), split=None))
    job.progress("timing the result")
    bench = _bench(job, result, request)
    with runnable(untouched.model) as before, runnable(result.model) as after, measuring.explained_failure():
        race = bench.race(before, after, 2 * measuring.SECONDS)
        return Timing(
            before=measuring.profile(bench, before, statistics.median(race.first)),
            after=measuring.profile(bench, after, statistics.median(race.second)),
            ratio=race.ratio,
            ratio_interval=list(race.interval),
            trials=list(trials),
        )
