"""Measures latency for `inspect` and `optimize`, and words what keeps it from being measured."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, values
from onnxfit.pipeline.steps.base import State
from onnxfit.report import Profile, Timing, TimingSetting, Trial
from onnxfit.runtime.base import RunError, Runnable
from onnxfit.runtime.staging import runnable
from onnxfit.samples import Samples
from onnxfit.timing import profiles
from onnxfit.timing.bench import Bench
from onnxfit.verifier import draws

SECONDS = 1.0


def bench_for(model: ir.Model, samples: Samples | None, threads: int, shapes: draws.Shapes | None = None) -> Bench:
    """`shapes` are for drawn inputs. A dynamic batch is taken as 1, which is no guess."""
    try:
        feeds = draws.feeds_for(model, shapes) if samples is None else samples[0]
    except draws.UndrawableError as error:
        raise UnmetError(f"cannot time the model, since {error}; pass --data") from error
    is_guessed = samples is None and shapes is None and not all(map(_has_fixed_sample, nodes.fed_inputs(model.graph)))
    return Bench(feeds, TimingSetting(threads, {name: list(x.shape) for name, x in feeds.items()}, is_guessed))


def bench_for_result(state: State) -> Bench:
    stated = next(iter(state.found.shapes_to_try), None)
    return bench_for(state.model, state.found.samples, state.request.options.threads, stated)


def compare(before: Runnable, result: State, trials: list[Trial]) -> Timing:
    bench = bench_for_result(result)
    with runnable(result.model) as after, explained_failure():
        race = bench.race(before, after, 2 * SECONDS)
        return Timing(
            before=profile(bench, before, statistics.median(race.first)),
            after=profile(bench, after, statistics.median(race.second)),
            ratio=race.ratio,
            ratio_interval=list(race.interval),
            trials=trials,
        )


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
