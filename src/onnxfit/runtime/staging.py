"""Hands a model in memory to the runtime."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxfit import limits
from onnxfit.graph import save
from onnxfit.runtime.base import Runnable


@contextmanager
def runnable(model: ir.Model) -> Iterator[Runnable]:
    """The model as bytes, or in a temporary folder if it is large. The runtime then maps its weights."""
    if not save.needs_data_file(model) and save.weight_bytes(model) <= limits.MAX_BYTES_IN_MEMORY:
        yield save.to_proto(model).SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
        save.write(model, Path(folder, "model.onnx"), is_temporary=True)
        yield Path(folder, "model.onnx")
