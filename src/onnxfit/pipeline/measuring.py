"""Measures latency for `inspect` and `optimize`, and words what keeps it from being measured."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, values
from onnxfit.report import Profile, TimingSetting
from onnxfit.runtime.base import Feeds, RunError, Runnable
from onnxfit.timing import profiles
from onnxfit.timing.bench import Bench
from onnxfit.verifier import draws, given

SECONDS = 1.0


def bench_for(model: ir.Model, data: Feeds | None, threads: int, shapes: draws.Shapes | None = None) -> Bench:
    """`shapes` are for drawn inputs. A dynamic batch is taken as 1, which is no guess."""
    try:
        feeds = draws.feeds_for(model, shapes) if data is None else given.fitted(data, model)
    except draws.UndrawableError as error:
        raise UnmetError(f"cannot time the model, since {error}; pass --data") from error
    is_guessed = data is None and shapes is None and not all(map(_has_fixed_sample, nodes.fed_inputs(model.graph)))
    return Bench(feeds, TimingSetting(threads, {name: list(x.shape) for name, x in feeds.items()}, is_guessed))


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
