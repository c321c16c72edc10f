"""Settings that only a process of onnxfit's own may make. The library makes none."""

from __future__ import annotations

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
import types
from typing import Any

# A graph is a great many long-lived objects, which the collector would scan again and again.
_COLLECTOR_THRESHOLDS = (200_000, 50, 100)


def tune_process() -> None:
    _open_closed_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written files are removed
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    atexit.register(gc.freeze)
    sys.modules.setdefault("sympy", _DeferredSympy("sympy"))
    # Starting BLAS threads costs more CPU time than the little linear algebra done here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # What onnx-ir logs about a faulty model, the loader then reports as one error.
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)


class _DeferredSympy(types.ModuleType):
    """Stands in for sympy until it is used. onnx-ir imports it, in a third of a second, for sums that we never ask for.

    While onnx-ir loads, it only stores a few of sympy's functions. Any other use imports the real module.
    """

    _STORED = frozenset({"Max", "Min", "Mod", "floor", "sqrt"})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self._STORED:
            return lambda *arguments: getattr(self._real(), name)(*arguments)
        return getattr(self._real(), name)

    def _real(self) -> types.ModuleType:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]
        return importlib.import_module("sympy")


def _open_closed_streams() -> None:
    """A service may start us with a stream closed. The next file to be opened would then take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
