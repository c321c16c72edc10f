"""onnxfit fits an ONNX model to the device it will run on, with the same results.

The names below are the public API. They load on first use, so that `onnxfit --help` starts at once.
"""

# ruff: noqa: F405

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxfit.errors import ModelError, OnnxfitError, UnmetError, UsageError
from onnxfit.version import VERSION

if TYPE_CHECKING:
    from onnxfit.api import *  # noqa: F403

__version__ = VERSION
__all__ = [
    "BuildReport",
    "BuiltModel",
    "Change",
    "CompilerCheck",
    "Context",
    "Declined",
    "Editor",
    "Exactness",
    "Finding",
    "InspectReport",
    "Latency",
    "LayerTime",
    "LiveTensor",
    "Memory",
    "ModelError",
    "NodeOptimizer",
    "OnnxfitError",
    "OpTime",
    "OptimizeReport",
    "Optimizer",
    "Outcome",
    "OutputCheck",
    "Partition",
    "PartitionReport",
    "PassEntry",
    "PassList",
    "PassRecord",
    "PlacedUnit",
    "Profile",
    "Quantization",
    "Registry",
    "RemainingTranspose",
    "Report",
    "Result",
    "RolledBack",
    "RunReport",
    "Runner",
    "Selection",
    "SplitRegion",
    "Stage",
    "StepTime",
    "Stream",
    "Streaming",
    "Summary",
    "TargetEntry",
    "TargetList",
    "Tensor",
    "Timing",
    "TimingSetting",
    "Trial",
    "Tunable",
    "UnmetError",
    "UsageError",
    "Verification",
    "build",
    "inspect",
    "load",
    "optimize",
    "partition",
    "run",
    "split",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'onnxfit' has no attribute '{name}'")
    return getattr(importlib.import_module("onnxfit.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
