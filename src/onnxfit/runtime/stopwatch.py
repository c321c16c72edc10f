"""Times stock sessions. Only the child imports this; other code uses the `timing` package."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime  # the child has turned telemetry off

from onnxfit.runtime import session
from onnxfit.runtime.base import Feeds, Runnable

# A session plans its memory in the first run, and takes it in the second.
_WARM_UP_RUNS = 2
_MOST_PROFILED_RUNS = 9


def _stock(model: Runnable, threads: int, profile_to: Path | None = None) -> Any:
    options = session.quiet_options()
    options.intra_op_num_threads = threads
    # Its threads would go on spinning while the next session has its turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_to is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_to)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def _timed(running: Any, feeds: Feeds) -> float:
    start = time.perf_counter()
    running.run(None, feeds)
    return time.perf_counter() - start


def race(models: Sequence[Runnable], feeds: Feeds, threads: int, seconds: float, rounds: range) -> list[list[float]]:
    """The seconds of each model's runs. They take turns, so that a change in the machine's load hits all alike."""
    with session.translated_errors():
        sessions = [_stock(model, threads) for model in models]
        for running in sessions * _WARM_UP_RUNS:
            running.run(None, feeds)
        times: list[list[float]] = [[] for _ in models]
        deadline = time.monotonic() + seconds
        while len(times[0]) < rounds.start or (time.monotonic() < deadline and len(times[0]) < rounds.stop):
            for running, taken in zip(sessions, times):
                taken.append(_timed(running, feeds))
    return times


def trace(model: Runnable, feeds: Feeds, threads: int, seconds: float) -> list[dict[str, Any]]:
    """The events of ONNX Runtime's profiler, for the runs after the warm-up."""
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder, session.translated_errors():
        running = _stock(model, threads, Path(folder, "profile"))
        last = [_timed(running, feeds) for _ in range(_WARM_UP_RUNS)][-1]
        for _ in range(max(1, min(_MOST_PROFILED_RUNS, int(seconds / last)))):
            running.run(None, feeds)
        events: list[dict[str, Any]] = json.loads(Path(running.end_profiling()).read_bytes(), strict=False)
    runs = [event for event in events if event["name"] == "model_run"]
    return [event for event in events if event["ts"] >= runs[_WARM_UP_RUNS]["ts"]]
