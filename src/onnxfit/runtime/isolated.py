"""An ONNX Runtime session that lives in the child process."""

from __future__ import annotations

import itertools
from contextlib import suppress
from pathlib import Path
from typing import cast

import onnx

from onnxfit import limits
from onnxfit.runtime import child
from onnxfit.runtime.base import Allowance, Feeds, KernelEntry, Outputs, RunError, Runnable

_SESSIONS = "onnxfit.runtime.session"
_LOADING = Allowance(limits.LOAD_SECONDS)
_keys = itertools.count()


class IsolatedSession:
    """Runs the graph as written, or, with `stock`, as a session with default options does.

    If a run ends the child, the next one loads the model again. So a file has to stay until `close`.
    """

    def __init__(self, model: Runnable, *, stock: bool = False) -> None:
        self._model = model.absolute() if isinstance(model, Path) else model
        self._stock = stock
        self._key = next(_keys)
        self._child = child.shared()
        self._holder: object = None

    def __enter__(self) -> IsolatedSession:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self) -> None:
        """`run` does this too. Call it to tell a model that does not load from inputs that it refuses."""
        with self._child.lock:
            if not self._is_held():
                self._child.call(f"{_SESSIONS}:hold", self._key, self._model, self._stock, allowance=_LOADING)
                self._holder = self._child.process

    def run(self, feeds: Feeds, allowance: Allowance) -> Outputs:
        with self._child.lock:
            self.load()
            return cast("Outputs", self._child.call(f"{_SESSIONS}:run_held", self._key, feeds, allowance=allowance))

    def close(self) -> None:
        with self._child.lock, suppress(RunError):
            if self._is_held():
                self._holder = None
                self._child.call(f"{_SESSIONS}:release", self._key, allowance=_LOADING)

    def _is_held(self) -> bool:
        return self._holder is not None and self._holder is self._child.process


def run_once(model: bytes) -> Outputs:
    """For a model with no inputs."""
    return cast("Outputs", child.shared().call(f"{_SESSIONS}:run_once", model, allowance=_LOADING))


def knows_opset(version: int) -> bool:
    """The onnx package may be newer than the runtime."""
    text = f'<ir_version: 7, opset_import: ["": {version}]> g(float[1] x) => (float[1] y) {{ y = Identity(x) }}'
    with IsolatedSession(onnx.parser.parse_model(text).SerializeToString()) as session:
        try:
            session.load()
        except RunError:
            return False
    return True


def write_as_run(model: Runnable, path: Path) -> None:
    """As `session.write_as_run`."""
    child.shared().call(f"{_SESSIONS}:write_as_run", model, path, allowance=_LOADING)


def cpu_kernels() -> list[KernelEntry]:
    """As `session.cpu_kernels`."""
    return cast("list[KernelEntry]", child.shared().call(f"{_SESSIONS}:cpu_kernels", allowance=_LOADING))
