"""onnxfit fits an ONNX model to the device it will run on, with the same results.

The names below are the public API. They load on first use, so that `onnxfit --help` starts at once.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxfit.errors import ModelError, OnnxfitError, UnmetError, UsageError
from onnxfit.version import VERSION

if TYPE_CHECKING:
    from onnxfit.api import (
        Context,
        Declined,
        Editor,
        Exactness,
        NodeOptimizer,
        Optimizer,
        Outcome,
        Registry,
        Result,
        Selection,
        Stage,
        inspect,
        load,
        optimize,
        partition,
        split,
        verify,
    )

__version__ = VERSION
__all__ = [
    "Context",
    "Declined",
    "Editor",
    "Exactness",
    "ModelError",
    "NodeOptimizer",
    "OnnxfitError",
    "Optimizer",
    "Outcome",
    "Registry",
    "Result",
    "Selection",
    "Stage",
    "UnmetError",
    "UsageError",
    "inspect",
    "load",
    "optimize",
    "partition",
    "split",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'onnxfit' has no attribute '{name}'")
    return getattr(importlib.import_module("onnxfit.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
