"""Inputs from the user."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.layout.adapters import Adapter
from onnxfit.runtime.base import Feeds

_HOW_TO_WRITE = "write it with numpy.savez(path, name=array)"
# What NumPy and zipfile raise for a damaged file.
_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read(data: Path | Feeds) -> dict[str, Array]:
    if not isinstance(data, Path):
        try:
            return {name: np.asarray(array) for name, array in data.items()}
        except (AttributeError, ValueError) as error:
            raise UsageError("the data has to be the path of an .npz file, or a dict of arrays by name") from error
    try:
        with open(data, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise UsageError(f"{data} is not an .npz file, or is cut off; {_HOW_TO_WRITE}")
            file.seek(0)
            arrays = dict(np.load(file))
    except OSError as error:
        raise UsageError(f"cannot read {data}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise UsageError(f"cannot read {data}: {error}; {_HOW_TO_WRITE}") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"{data} holds files that are not arrays; {_HOW_TO_WRITE}")
    return arrays


def fitted(arrays: Feeds, model: ir.Model) -> Feeds:
    """The user's arrays, checked against the model's inputs and cast to their types."""
    inputs = {values.name(value): value for value in model.graph.inputs}
    needed = [values.name(value) for value in nodes.fed_inputs(model.graph)]
    if len(needed) == 1 and list(arrays) == ["arr_0"]:  # numpy.savez(path, array)
        arrays = {needed[0]: arrays["arr_0"]}
    feeds = {}
    for name, array in arrays.items():
        if name not in inputs:
            raise unknown_name("input in the data", name, inputs)
        feeds[name] = _fitted(array, inputs[name])
    if missing := [name for name in needed if name not in feeds]:
        raise UsageError(f"the data has no array for input '{missing[0]}'")
    return feeds


def in_new_form(data: Feeds, original: ir.Model, front: ir.Model, changes: Sequence[Adapter]) -> Feeds:
    """Data may have the layout of either model. Converted pixels cannot be turned back into frames."""
    try:
        return fitted(data, front)
    except UsageError:
        if not changes or any(change.converts_pixels for change in changes):
            raise
    feeds = dict(fitted(data, original))
    for change in changes:
        if not change.is_output:
            feeds[change.name] = np.ascontiguousarray(feeds[change.name].transpose(change.perm))
    return feeds


def _fitted(array: Array, value: ir.Value) -> Array:
    known = values.dims(value)
    if known is not None and (
        len(known) != array.ndim or any(isinstance(d, int) and d != n for d, n in zip(known, array.shape))
    ):
        raise UsageError(f"the data for '{value.name}' has shape {list(array.shape)}, not {value.shape}")
    kind = values.dtype(value)
    if kind is None or kind in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return array
    wanted = kind.numpy()
    if array.dtype != wanted and array.dtype.kind not in "biuf":
        raise UsageError(f"the data for '{value.name}' is {array.dtype}, and the model takes numbers of {wanted}")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
    if wanted.kind in "biu" and not np.array_equal(cast, array):
        raise UsageError(f"the data for '{value.name}' is {array.dtype} and does not fit {wanted}")
    return cast
