"""Runs two models on the same inputs and compares their outputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit import limits
from onnxfit.analysis import liveness
from onnxfit.errors import UsageError
from onnxfit.graph import load, nodes, save
from onnxfit.graph.load import ModelSource
from onnxfit.layout import adapters
from onnxfit.layout.adapters import Adapter
from onnxfit.ops import families
from onnxfit.pipeline.tolerances import tolerances_for
from onnxfit.quantities import format_bytes
from onnxfit.report import OutputCheck, Verification
from onnxfit.runtime import compare, draws, process
from onnxfit.runtime.compare import Tolerance
from onnxfit.runtime.session import Feeds, RunError, Runnable, Session
from onnxfit.runtime.staging import runnable

VERIFIED, DIFFERS, UNVERIFIED, SKIPPED = "verified", "differs", "unverified", "skipped"

_RUNS = 2
_NUDGE = 1e-6
_HOW = "Pass real inputs with --data FILE.npz."


class UnverifiableError(Exception):
    """Says why, and how the user can verify instead."""


@dataclass(frozen=True)
class Trial:
    feeds: Feeds  # for the candidate
    expected: dict[str, Any]


@dataclass(frozen=True)
class Reference:
    """What the original gives on a few inputs. Candidates are checked against it without running it again."""

    trials: list[Trial]
    tolerances: dict[str, Tolerance]
    changes: Sequence[Adapter]
    origin: str

    def check(self, candidate: Runnable, *, stock: bool = False) -> Verification:
        worst: dict[str, OutputCheck] = {}
        try:
            session = Session(candidate, stock=stock)
            for trial in self.trials:
                got = adapters.to_old_forms(session.run(trial.feeds), self.changes, outputs=True)
                if list(got) != list(trial.expected):
                    return Verification(DIFFERS, f"the outputs are {list(got)}, not {list(trial.expected)}")
                for name, want in trial.expected.items():
                    found = compare.difference(want, got[name], self.tolerances[name])
                    result = OutputCheck(name, found.error, found.agrees, found.detail)
                    worst[name] = max(result, worst.get(name, result), key=lambda c: (not c.agrees, c.error))
        except RunError as error:
            return Verification(DIFFERS, f"ONNX Runtime cannot run it: {error}")
        checks, runs = list(worst.values()), len(self.trials)
        error_seen = max(check.error for check in checks)
        if (wrong := next((check for check in checks if not check.agrees), None)) is not None:
            return Verification(DIFFERS, f"output '{wrong.name}': {wrong.detail}", runs, error_seen, checks)
        return Verification(VERIFIED, f"the outputs agree on {self.origin}", runs, error_seen, checks)


@contextmanager
def as_given(source: ModelSource, loaded: ir.Model) -> Iterator[Runnable]:
    """The user's own bytes where the runtime can read them, so that loading and saving are checked too."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() not in (
        *load.TEXT_SUFFIXES,
        ".ort",
    ):
        yield Path(source)
    elif isinstance(source, onnx.ModelProto) and save.weight_bytes(loaded) < limits.MAX_PROTOBUF_BYTES // 2:
        yield source.SerializeToString()
    else:
        with runnable(loaded) as model:
            yield model


def reference(
    original: Runnable,
    model: ir.Model,
    front: ir.Model,
    data: Feeds | None,
    rtol: float | None = None,
    atol: float | None = None,
    stable_only: bool = False,
) -> Reference:
    """`model` describes the original. `front` has the candidate's interface, for which inputs are made.

    `stable_only` passes over inputs on which float rounding alone changes the original's outputs, as near
    ties before a TopK do. It costs another run for each.
    """
    changes = adapters.recorded(front)[len(adapters.recorded(model)) :]
    candidates = draws.draws(front) if data is None else [_given(data, model, front, changes)]
    needed = 2 * liveness.liveness(model.graph).peak + 2 * save.weight_bytes(model)
    if (free := process.available_memory()) is not None and needed > free:
        raise UnverifiableError(
            f"the original is too large to run here: it needs about {format_bytes(needed)}, and {format_bytes(free)} "
            "is free. Run 'onnxfit verify' on a larger machine, or try the same command on a smaller --input-shape."
        )
    try:
        session = Session(original)
    except RunError as error:
        raise UnverifiableError(
            f"ONNX Runtime cannot load the original ({error}). Compare both models on a runtime that can."
        ) from error
    tolerances = {name: replace(found, rtol=rtol, atol=atol) for name, found in tolerances_for(model).items()}
    trials = _trials(session, model, candidates, changes, data is None, tolerances if stable_only else None)
    origin = "the given data" if data is not None else f"{len(trials)} drawn input{'s' * (len(trials) > 1)}"
    return Reference(trials, tolerances, changes, origin)


def _given(data: Feeds, model: ir.Model, front: ir.Model, changes: Sequence[Adapter]) -> Feeds:
    """Data may have the layout of either model. Converted pixels cannot be turned back into frames."""
    try:
        return draws.fitted(data, front)
    except UsageError:
        if not changes or any(change.converts_pixels for change in changes):
            raise
    feeds = dict(draws.fitted(data, model))
    for change in changes:
        if not change.is_output:
            feeds[change.name] = np.ascontiguousarray(feeds[change.name].transpose(change.perm))
    return feeds


def _trials(
    session: Session,
    model: ir.Model,
    candidates: Iterable[Feeds],
    changes: Sequence[Adapter],
    drawn: bool,
    stable_within: dict[str, Tolerance] | None,
) -> list[Trial]:
    random = next((node for node in nodes.walk(model.graph) if families.is_random(node)), None)
    trials: list[Trial] = []
    problem, runs = "", 0
    try:
        for feeds in candidates:
            own = adapters.to_old_forms(feeds, changes, outputs=False)
            try:
                expected = session.run(own)
                repeats = random is None or _identical(expected, session.run(own))
            except RunError as error:
                problem = problem or f"the original fails on {'drawn inputs' if drawn else 'the given data'} ({error})"
                continue
            if not repeats and random is not None:
                raise UnverifiableError(
                    f"{random.op_type} '{nodes.label(random)}' makes the outputs random. "
                    "Pass inputs that silence the noise with --data FILE.npz, if the model has such."
                )
            if not any(map(_is_informative, expected.values())) and drawn:
                problem = problem or "the original gives only NaN or empty outputs on drawn inputs"
                continue
            if stable_within is None or _is_stable(session, own, expected, stable_within):
                trials.append(Trial(feeds, expected))
            else:
                problem = "a change of one part in a million to the inputs changes the original's outputs"
            if (runs := runs + 1) == _RUNS:
                break
    except draws.UndrawableError as error:
        problem = f"no inputs can be drawn, since {error}"
    if not trials:
        raise UnverifiableError(f"{problem}. {_HOW if drawn else ''}".strip())
    return trials


def _is_stable(session: Session, feeds: Feeds, expected: dict[str, Any], within: dict[str, Tolerance]) -> bool:
    rng = np.random.default_rng(0)
    nudged = {
        name: np.asarray(x * (1 + _NUDGE * rng.standard_normal(x.shape)), x.dtype) if x.dtype.kind == "f" else x
        for name, x in feeds.items()
    }
    got = session.run(nudged)
    return all(compare.difference(want, got[name], within[name]).agrees for name, want in expected.items())


def _identical(first: dict[str, Any], second: dict[str, Any]) -> bool:
    exact = Tolerance(rtol=0, atol=0)
    return all(compare.difference(first[name], second[name], exact).agrees for name in first)


def _is_informative(output: Any) -> bool:
    if not isinstance(output, np.ndarray):
        return True
    return bool(output.size and (output.dtype.kind != "f" or not np.isnan(output).all()))
