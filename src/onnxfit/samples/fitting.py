"""Holds the user's arrays against a model's inputs, and finds the samples in a stack."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.graph.tensors import Array
from onnxfit.runtime.base import Feeds
from onnxfit.samples.reading import Entry

# A first axis with such a name runs along one sample, so it is no batch.
_ALONG_A_SAMPLE = re.compile(r"seq|time|len|frame|token|point|node|edge|step|height|^[tlh]$", re.IGNORECASE)
_WHOLE: Mapping[str, int | slice] = MappingProxyType({})


@dataclass(frozen=True)
class Input:
    """What an input takes, as it was when the samples were made: the model may be changed afterwards."""

    dims: Dims | None
    declared: ir.Shape | None
    kind: ir.DataType | None
    is_needed: bool

    @property
    def is_dynamic(self) -> bool:
        return self.dims is None or not all(isinstance(dim, int) for dim in self.dims)


def inputs_of(model: ir.Model) -> dict[str, Input]:
    needed = nodes.fed_inputs(model.graph)
    return {values.name(v): Input(values.dims(v), v.shape, values.dtype(v), v in needed) for v in model.graph.inputs}


@dataclass(frozen=True)
class Stack:
    """`each` has the rows of an array that one sample takes, or None where the stack has an axis of its own.

    All samples share the other arrays. `batched` are the inputs that would take any number of rows.
    """

    count: int = 1
    each: Mapping[str, int | None] = field(default_factory=dict)
    batched: frozenset[str] = frozenset()

    def rows(self, index: int) -> dict[str, int | slice]:
        return {name: index if n is None else slice(index * n, (index + 1) * n) for name, n in self.each.items()}


def stack_of(entry: Entry, inputs: Mapping[str, Input]) -> Stack:
    arrays = _named(entry, inputs)
    each: dict[str, int | None] = {}
    for name, array in arrays.items():
        if (known := inputs[name].dims) is None or not array.ndim or not len(array):
            continue
        if array.ndim == len(known) + 1:
            each[name] = None
        elif array.ndim == len(known) > 1 and isinstance(rows := known[0], int) and 0 < rows < len(array):
            each[name] = rows
    whole = [name for name in arrays if name not in each and inputs[name].is_dynamic]
    batched = frozenset(name for name in whole if _has_batch(inputs[name], arrays[name]))
    if len(batched) < len(whole) or len({len(arrays[name]) for name in batched}) > 1:
        batched = frozenset()
    each |= dict.fromkeys(sorted(batched), 1)
    counts = {name: len(arrays[name]) / (rows or 1) for name, rows in each.items()}
    if len(set(counts.values())) > 1:
        spelled = ", ".join(f"{count:g} for '{name}'" for name, count in counts.items())
        raise UsageError(f"{entry.label}: the arrays hold different numbers of samples: {spelled}")
    count = next(iter(counts.values()), 1.0)
    return Stack(int(count), each, batched) if count.is_integer() else Stack()


def _has_batch(wanted: Input, array: Array) -> bool:
    if wanted.dims is None or wanted.declared is None or not array.ndim == len(wanted.declared) > 1 or not len(array):
        return False
    first, *others = ["" if isinstance(dim, int) else dim.value or "" for dim in wanted.declared]
    if isinstance(wanted.dims[0], int) or (first and first in others):
        return False
    return "batch" in first.lower() or not (_ALONG_A_SAMPLE.search(first) or "batch" in " ".join(others).lower())


def fitted(entry: Entry, inputs: Mapping[str, Input], rows: Mapping[str, int | slice] = _WHOLE) -> Feeds:
    """These rows of the entry's arrays, checked against the model's inputs and cast to their types."""
    feeds = {}
    for name, array in _named(entry, inputs).items():
        where = f"{entry.label}: the array for input '{name}'"
        sample = np.array(array[rows[name]] if name in rows else array, order="C")
        if (known := inputs[name].dims) is not None:
            if sample.ndim == len(known) - 1 > 0 and name not in rows:  # one sample, saved without its batch
                sample = sample[None]
            if not _fits(sample.shape, known):
                raise UsageError(f"{where} has shape {list(array.shape)}, not {inputs[name].declared}")
        feeds[name] = _cast(sample, inputs[name].kind, where)
    return feeds


def _named(entry: Entry, inputs: Mapping[str, Input]) -> Feeds:
    arrays = entry.arrays()
    needed = [name for name, wanted in inputs.items() if wanted.is_needed]
    if len(needed) == 1 and list(arrays) == ["arr_0"]:  # numpy.savez(path, array)
        return {needed[0]: arrays["arr_0"]}
    for name in arrays:
        if name not in inputs:
            raise UsageError(f"{entry.label}: {unknown_name('input', str(name), inputs)}")
    if missing := [name for name in needed if name not in arrays]:
        raise UsageError(f"{entry.label}: there is no array for input '{missing[0]}'")
    return arrays


def _fits(shape: Sequence[int], known: Sequence[object]) -> bool:
    return len(shape) == len(known) and all(dim == n for dim, n in zip(known, shape) if isinstance(dim, int))


def _cast(array: Array, kind: ir.DataType | None, where: str) -> Array:
    if kind is None or kind in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return array
    wanted = kind.numpy()
    if array.dtype != wanted and array.dtype.kind not in "biuf":
        raise UsageError(f"{where} is {array.dtype}, and the model takes numbers of {wanted}")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted, copy=False)
    if wanted.kind in "biu" and not np.array_equal(cast, array):
        raise UsageError(f"{where} is {array.dtype} and does not fit {wanted}")
    return cast
