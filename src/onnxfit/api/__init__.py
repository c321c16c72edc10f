"""The public verbs, their results, and what a pass of your own is made from."""

from onnxfit.api.results import Outcome, Result
from onnxfit.api.verbs import inspect, load, optimize, partition, split, verify
from onnxfit.registry import Registry
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Exactness, NodeOptimizer, Optimizer, Selection, Stage

__all__ = [
    "Context",
    "Declined",
    "Editor",
    "Exactness",
    "NodeOptimizer",
    "Optimizer",
    "Outcome",
    "Registry",
    "Result",
    "Selection",
    "Stage",
    "inspect",
    "load",
    "optimize",
    "partition",
    "split",
    "verify",
]
