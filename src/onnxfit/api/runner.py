"""Runs exported partitions, with the devices side by side."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeAlias

from onnxfit.errors import ModelError, UsageError, unknown_name
from onnxfit.report import RunReport, StepTime
from onnxfit.runtime import manifest
from onnxfit.runtime.base import Feeds, Outputs, RunError
from onnxfit.runtime.schedule import Schedule

Provider: TypeAlias = str | tuple[str, Mapping[str, str]]

_FEWEST_TIMED_RUNS = 3
_MOST_TIMED_RUNS = 30


class Runner:
    """One ONNX Runtime session for each part in a folder from `partition --export`. Devices run side by side.

    `providers` gives a device's provider, such as "cuda", alone or in a pair with its options. A device that is not
    listed gets the provider that it is named after, or else the CPU. `threads` is for each session; by default the
    devices that run on the CPU share its cores evenly.
    """

    def __init__(
        self, folder: str | os.PathLike[str], providers: Mapping[str, Provider] | None = None, threads: int = 0
    ) -> None:
        from onnxfit.runtime import devices  # which imports onnxruntime, as no other verb does in this process

        self.manifest = manifest.read(Path(folder))
        names = list(dict.fromkeys(step.device for step in self.manifest.steps))
        asked = {name: (p, {}) if isinstance(p, str) else p for name, p in (providers or {}).items()}
        if "" in asked:
            raise UsageError(f"--provider needs a device's name, as in {names[0]}={asked[''][0]}")
        for name in sorted(asked.keys() - set(names)):
            raise unknown_name("device", name, names)
        self.providers = {name: devices.provider_for(name, asked[name][0] if name in asked else None) for name in names}
        on_cpu = [name for name in names if name != manifest.HOST and self.providers[name] == devices.CPU]
        self.threads = threads or max(1, _cores() // max(1, len(on_cpu)))
        self._sessions = []
        for step in self.manifest.steps:
            settings = asked[step.device][1] if step.device in asked else {}
            try:
                path = Path(folder, step.file)
                self._sessions.append(devices.DeviceSession(path, self.providers[step.device], settings, self.threads))
            except RunError as error:
                raise ModelError(f"the part {step.file} does not load: {error}") from error
        self._pool = ThreadPoolExecutor(max(1, len(names)), thread_name_prefix="onnxfit-device")
        self._schedule = Schedule(self.manifest)

    @property
    def inputs(self) -> list[Any]:
        """ONNX Runtime's descriptions of the inputs that some part reads: each has a name, a type and a shape."""
        read = {entry.name: entry for session in self._sessions for entry in session.inputs}
        return [read[name] for name in self.manifest.inputs if name in read]

    def run(self, feeds: Feeds) -> Outputs:
        """The model's outputs by name. A step starts once its device is free and its inputs are there."""
        self._check(feeds)
        return self._schedule.run(feeds, self._step, self._pool)

    def time(self, feeds: Feeds, seconds: float = 1.0) -> RunReport:
        """Times each step alone, which predicts a run's time, and then whole runs. All figures are medians."""
        self._check(feeds)
        held = dict(feeds)
        alone: list[list[float]] = [[] for _ in self.manifest.steps]
        whole: list[float] = []
        deadline = time.monotonic() + seconds
        while len(whole) < _FEWEST_TIMED_RUNS or (len(whole) < _MOST_TIMED_RUNS and time.monotonic() < deadline):
            for index, durations in enumerate(alone):
                start = time.perf_counter()
                held.update(self._step(index, held))
                durations.append(time.perf_counter() - start)
            start = time.perf_counter()
            self.run(feeds)
            whole.append(time.perf_counter() - start)
        medians = list(map(statistics.median, alone))
        steps = [
            StepTime(step.file, step.device, self.providers[step.device], median)
            for step, median in zip(self.manifest.steps, medians)
        ]
        predicted = self.manifest.longest_way(medians)
        return RunReport(steps, self.threads, sum(medians), predicted, statistics.median(whole))

    def close(self) -> None:
        """Ends the devices' threads."""
        self._pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, feeds: Feeds) -> None:
        for name in sorted(feeds.keys() - set(self.manifest.inputs)):
            raise unknown_name("input", name, self.manifest.inputs)
        for name in sorted(self._schedule.readers.keys() & set(self.manifest.inputs) - feeds.keys()):
            raise UsageError(f"there is no array for input '{name}'")

    def _step(self, index: int, held: Feeds) -> Outputs:
        step = self.manifest.steps[index]
        try:
            return self._sessions[index].run(step.outputs, {name: held[name] for name in step.inputs})
        except RunError as error:
            raise ModelError(f"the part {step.file} does not run on these inputs: {error}") from error


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
