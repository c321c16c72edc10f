"""Measures latency for `inspect` and `optimize`, and words what keeps it from being measured."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, values
from onnxfit.pipeline.steps.base import State
from onnxfit.report import Latency, OptimizeReport, Profile, Timing, TimingSetting, Trial
from onnxfit.runtime import system
from onnxfit.runtime.base import RunError, Runnable
from onnxfit.runtime.staging import runnable
from onnxfit.samples import Samples
from onnxfit.timing import profiles
from onnxfit.timing.bench import Bench
from onnxfit.verifier import draws

SECONDS = 1.0
_GLANCE_SECONDS = 0.3
_GLANCE_ROUNDS = range(3, 50)
_GLANCE_LIMIT_SECONDS = 60
# Two sessions of a larger model are not held at once.
_MOST_WEIGHTS_SIDE_BY_SIDE = 256 << 20


def bench_for(model: ir.Model, samples: Samples | None, threads: int, shapes: draws.Shapes | None = None) -> Bench:
    """`shapes` are for drawn inputs. A dynamic batch is taken as 1, which is no guess."""
    try:
        feeds = draws.feeds_for(model, shapes) if samples is None else samples[0]
    except draws.UndrawableError as error:
        raise UnmetError(f"cannot time the model, since {error}; pass --data") from error
    is_guessed = samples is None and shapes is None and not all(map(_has_fixed_sample, nodes.fed_inputs(model.graph)))
    lengths = {name: list(np.shape(x)) for name, x in feeds.items()}
    return Bench(feeds, TimingSetting(threads, lengths, is_guessed, system.kind_of_machine()))


def bench_for_result(state: State) -> Bench:
    stated = next(iter(state.found.shapes_to_try), None)
    return bench_for(state.model, state.found.samples, state.request.options.threads, stated)


def is_quick_to_time(report: OptimizeReport) -> bool:
    work = max(report.before.multiply_adds, report.after.multiply_adds)
    memory = max(report.memory_before.session_estimate, report.memory_after.session_estimate)
    return work <= limits.MAX_TIMED_MULTIPLY_ADDS and memory <= limits.MAX_TIMED_BYTES


def glance(before: Runnable, result: State, weight_bytes: int) -> Latency | None:
    """A few runs of each model, for every report. None if they do not run here, since nobody asked for this."""
    with runnable(result.model) as after, suppress(RunError, UnmetError):
        bench = bench_for_result(result)
        heats = [[before, after]] if weight_bytes <= _MOST_WEIGHTS_SIDE_BY_SIDE else [[before], [after]]
        timed = (bench.times(heat, _GLANCE_SECONDS, _GLANCE_ROUNDS, _GLANCE_LIMIT_SECONDS) for heat in heats)
        old, new = itertools.chain(*timed)
        return Latency(statistics.median(old), statistics.median(new), min(len(old), len(new)), bench.setting)
    return None


def compare(before: Runnable, result: State, trials: list[Trial]) -> tuple[Latency, Timing]:
    bench = bench_for_result(result)
    with runnable(result.model) as after, explained_failure():
        race = bench.race(before, after, 2 * SECONDS)
        latency = Latency(statistics.median(race.first), statistics.median(race.second), len(race.first), bench.setting)
        profiled = profile(bench, before, latency.before), profile(bench, after, latency.after)
        return latency, Timing(*profiled, race.ratio, list(race.interval), trials)


def _has_fixed_sample(value: ir.Value) -> bool:
    known = values.dims(value)
    return known is not None and all(isinstance(length, int) for length in known[1:])


@contextmanager
def explained_failure() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise UnmetError(f"cannot time the model: {error}. If it needs certain inputs, pass --data") from error


def profile(bench: Bench, model: Runnable, latency: float) -> Profile:
    return profiles.from_events(bench.trace(model, SECONDS), bench.setting, latency)
