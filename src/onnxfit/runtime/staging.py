"""Hands a model in memory to the runtime."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxfit.graph import save
from onnxfit.runtime.base import Runnable


@contextmanager
def runnable(model: ir.Model) -> Iterator[Runnable]:
    """The model as bytes, or in a temporary folder if its weights need a file."""
    if not save.needs_data_file(model):
        yield save.to_proto(model).SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
        save.write(model, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")
