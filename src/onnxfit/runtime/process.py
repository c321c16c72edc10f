"""Measures the memory that a model takes, in a fresh process."""

from __future__ import annotations

import tempfile
from pathlib import Path

from onnxfit import limits
from onnxfit.errors import UnmetError
from onnxfit.runtime import system
from onnxfit.runtime.base import Allowance, Feeds, RunError, Runnable
from onnxfit.runtime.child import Child

_FREED_BLOCKS_LEAVE_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def measure(model: Runnable, feeds: Feeds) -> int:
    """The bytes that three runs add to a process that has loaded a stock session."""
    if not system.STATUS.exists():
        raise UnmetError("measuring memory needs Linux")
    allowance = Allowance(limits.MEASURE_SECONDS)
    with (
        tempfile.TemporaryDirectory(prefix="onnxfit-") as folder,
        Child(environment=_FREED_BLOCKS_LEAVE_AT_ONCE) as fresh,
    ):
        if isinstance(model, bytes):  # users load from a file, and a session keeps bytes that it is given
            path = Path(folder, "model.onnx")
            path.write_bytes(model)
            model = path
        try:
            return int(fresh.call("onnxfit.runtime.session:measure", model, dict(feeds), allowance=allowance))
        except RunError as error:
            raise UnmetError(f"cannot measure the model's memory: {error}") from error
