"""Settings that only a process of onnxfit's own may make."""

from __future__ import annotations

import atexit
import gc
import importlib
import logging
import os
import sys
import types
from typing import Any


def tune_process() -> None:
    # A graph is a great many long-lived objects, which the collector would scan again and again.
    gc.set_threshold(200_000, 50, 100)
    atexit.register(gc.freeze)
    # Starting BLAS threads costs more CPU time than the little linear algebra done here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # What onnx-ir logs about a faulty model, the loader then reports as one error.
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)
    if "sympy" not in sys.modules:
        sys.modules["sympy"] = _DeferredSympy("sympy")


class _DeferredSympy(types.ModuleType):
    """onnx-ir imports sympy, a fifth of the start-up time, for arithmetic that onnxfit never asks of it.

    On import it only stores a few functions. Any other use loads the real module.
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
