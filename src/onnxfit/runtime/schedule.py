"""Runs the steps of a manifest on several threads, each as soon as its inputs are there and its device is free."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, Future

from onnxfit.runtime.base import Feeds, Outputs
from onnxfit.runtime.manifest import Manifest


class Schedule:
    """Which steps wait for which. `readers` counts the steps that read each tensor, and the caller."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.readers = Counter([*manifest.outputs, *(name for step in manifest.steps for name in step.inputs)])
        self._followers: list[list[int]] = [[] for _ in manifest.steps]
        self._awaited: list[int] = []
        writer: dict[str, int] = {}
        last_on_device: dict[str, int] = {}
        for index, step in enumerate(manifest.steps):
            earlier = {last_on_device.get(step.device), *map(writer.get, step.inputs)}
            awaited = [other for other in earlier if other is not None]
            for other in awaited:
                self._followers[other].append(index)
            self._awaited.append(len(awaited))
            writer.update(dict.fromkeys(step.outputs, index))
            last_on_device[step.device] = index

    def run(self, feeds: Feeds, run_step: Callable[[int, Feeds], Outputs], pool: Executor) -> Outputs:
        """Waking a thread takes as long as a small part. So the one that makes a step ready goes on to run it."""
        held = dict(feeds)
        readers = self.readers.copy()
        awaited = self._awaited.copy()
        handed_over: list[Future[None]] = []
        lock = threading.Lock()

        def work(ready: list[int]) -> None:
            while ready:
                index, *others = ready
                handed_over.extend(pool.submit(work, [other]) for other in others)
                outputs = run_step(index, held)
                with lock:
                    held.update(outputs)
                    for name in self._manifest.steps[index].inputs:
                        readers[name] -= 1
                        if not readers[name]:
                            del held[name]
                    for follower in self._followers[index]:
                        awaited[follower] -= 1
                    ready = [follower for follower in self._followers[index] if not awaited[follower]]

        work([index for index, count in enumerate(awaited) if not count])
        for future in handed_over:  # each adds those that it hands over before it ends
            future.result()
        return {name: held[name] for name in self._manifest.outputs}
