"""Inputs to run a model on: drawn from its signature, or read from the user's file."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.quantities import format_bytes
from onnxfit.runtime.base import Feeds

# (batch, first other dynamic length, step to the next). Distinct lengths come first, since they show
# a swapped axis; the rest are sizes that models commonly insist on.
_SIZES = ((2, 64, 32), (1, 32, 0), (1, 224, 0), (1, 512, 0), (2, 3, 1), (1, 1, 0), (1, 16000, 0))
_SAMPLE_RATE_NAMES = ("sr", "sample_rate", "sampling_rate")
_PASSES_INDICES_ON = families.RESHAPING | {"Cast", "Identity", "Slice", "Transpose", "Expand"}


class UndrawableError(Exception):
    """No input can be made up for this model."""


def draws(model: ir.Model) -> Iterator[Feeds]:
    """Guesses, best first. The caller keeps those that the model accepts."""
    inputs = nodes.fed_inputs(model.graph)
    tried = []
    for seed, sizes in enumerate(_SIZES):
        named: dict[str, int] = {}
        shapes = [_shape(value, *sizes, named) for value in inputs]
        if shapes in tried and seed > 1:
            continue
        tried.append(shapes)
        total = sum(math.prod(shape) * _element_type(value).itemsize for value, shape in zip(inputs, shapes))
        if total > limits.MAX_DRAWN_BYTES:
            if seed:
                continue
            raise UndrawableError(f"its inputs are past the limit of {format_bytes(limits.MAX_DRAWN_BYTES)}")
        rng = np.random.default_rng(seed)
        length = min((shape[-1] for shape in shapes if len(shape) > 1), default=1)
        yield {values.name(v): _draw(v, shape, length, rng, seed) for v, shape in zip(inputs, shapes)}


def _element_type(value: ir.Value) -> np.dtype[np.generic]:
    kind = values.dtype(value)
    if kind is None or kind is ir.DataType.UNDEFINED or kind.numpy().kind not in "biuf":
        raise UndrawableError(f"input '{value.name}' is not a tensor of plain numbers")
    return kind.numpy()


def _shape(value: ir.Value, batch: int, first: int, step: int, named: dict[str, int]) -> tuple[int, ...]:
    if value.shape is None:
        raise UndrawableError(f"input '{value.name}' has no shape")
    result: list[int] = []
    for axis, dim in enumerate(value.shape):
        if isinstance(dim, int) and dim >= 0:
            result.append(dim)
            continue
        name = str(getattr(dim, "value", None) or f"{value.name}:{axis}")
        is_state = axis == 1 and len(value.shape) == 3 and "state" in values.name(value).lower()
        is_batch = "batch" in name.lower() or is_state or (axis == 0 and len(value.shape) > 1)
        length = batch if is_batch else first + step * (len(set(named.values()) - {batch}) % 3)
        result.append(_channels_wanted(value, axis) or named.setdefault(name, length))
    return tuple(result)


def _channels_wanted(value: ir.Value, axis: int) -> int | None:
    for reader in value.consumers() if axis == 1 else ():
        if nodes.op(reader) == "Conv" and (weight := values.static_shape(reader.inputs[1])):
            return int(weight[1] * nodes.attribute(reader, "group", 1))
    return None


def _draw(value: ir.Value, shape: tuple[int, ...], length: int, rng: np.random.Generator, seed: int) -> Array:
    kind, name = _element_type(value), values.name(value).lower()
    if "mask" in name:
        mask = np.ones(shape, kind)
        if shape and shape[-1] > 3:
            mask[..., -(shape[-1] // 4) :] = 0
        return mask
    if kind.kind == "b":
        return np.asarray(rng.random(shape) < 0.5 if math.prod(shape) > 1 else np.full(shape, seed % 2 == 0))
    if kind.kind == "f":
        drawn = rng.random(shape, np.float32)
        return np.asarray(drawn if seed % 2 else 2 * drawn - 1, kind)
    if name in _SAMPLE_RATE_NAMES:
        return np.full(shape, 16000, kind)
    if "len" in name:
        return np.full(shape, length, kind)
    if (rows := _table_rows(value)) is not None:
        return np.asarray(rng.integers(0, rows, shape), kind)
    if kind.itemsize == 1:
        return np.asarray(rng.integers(0, 256, shape, np.uint8)).view(kind)
    return np.asarray(rng.integers(1, 2 if seed % 2 else 4, shape), kind)  # valid as counts and as divisors


def _table_rows(value: ir.Value) -> int | None:
    """If the input holds token ids, the rows of the smallest table that they index."""
    rows, reached = [], [value]
    for current in reached:
        for reader, index in current.uses():
            if nodes.op(reader) == "Gather" and index == 1:
                table = values.static_shape(reader.inputs[0])
                rows += [table[nodes.attribute(reader, "axis", 0)]] if table else []
            elif nodes.op(reader) in _PASSES_INDICES_ON and index == 0:
                reached.append(reader.outputs[0])
    return min(rows, default=0) or None


def read_data(data: str | Path | Feeds) -> dict[str, Array]:
    if not isinstance(data, str | Path):
        return {name: np.asarray(array) for name, array in data.items()}
    try:
        with open(data, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise UsageError(f"{data} is not an .npz file; write it with numpy.savez(path, name=array)")
            file.seek(0)
            return dict(np.load(file))
    except OSError as error:
        raise UsageError(f"cannot read {data}: {error.strerror}") from error
    except (ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {data}: {error}") from error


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
        kind, known = values.dtype(inputs[name]), values.dims(inputs[name])
        if known is not None and (
            len(known) != array.ndim or any(isinstance(d, int) and d != n for d, n in zip(known, array.shape))
        ):
            raise UsageError(f"the data for '{name}' has shape {list(array.shape)}, not {inputs[name].shape}")
        feeds[name] = array if kind in (None, ir.DataType.STRING) else array.astype(kind.numpy())
        if feeds[name].dtype.kind in "biu" and not np.array_equal(feeds[name], array):
            raise UsageError(f"the data for '{name}' is {array.dtype} and does not fit {feeds[name].dtype}")
    if missing := [name for name in needed if name not in feeds]:
        raise UsageError(f"the data has no array for input '{missing[0]}'")
    return feeds
