"""Reading and deriving weights without holding a large model in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfit.graph.spilling import SpilledWeight

Array: TypeAlias = NDArray[Any]

SMALL_BYTES = 1024
# Each deferred step adds to the call depth of the final read, so long chains are cut.
_MAX_DEFERRED_STEPS = 32


class SparseWeight(ir.LazyTensor):
    """A sparse initializer, which onnx-ir would drop: dense to read, sparse again when saved."""

    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        self.proto = proto
        super().__init__(self._dense, ir.DataType(proto.values.data_type), ir.Shape(proto.dims))

    def _dense(self) -> ir.TensorProtocol:
        values, indices = map(onnx.numpy_helper.to_array, (self.proto.values, self.proto.indices))
        dense = np.zeros(tuple(self.proto.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return as_tensor(dense)


class DeferredWeight(ir.LazyTensor):
    """A function of weights that are on disk, computed when it is read and then let go."""

    def __init__(
        self, compute: Callable[[], ir.TensorProtocol], dtype: ir.DataType, shape: Sequence[int], steps: int
    ) -> None:
        self.steps = steps
        super().__init__(compute, dtype, ir.Shape(shape))


def as_tensor(array: Array | np.generic) -> ir.TensorProtocol:
    return ir.Tensor(np.asarray(array))


def reopened(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        tensor.location,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
        base_dir=tensor.base_dir,
    )


def read(tensor: ir.TensorProtocol) -> Array:
    # An ExternalTensor keeps its mapping, and so its pages, for as long as it lives.
    return (reopened(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor).numpy()


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(read(tensor), name=tensor.name)


def is_on_disk(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, ir.ExternalTensor | DeferredWeight)


def derive(
    sources: Sequence[ir.TensorProtocol],
    compute: Callable[..., Array],
    dtype: ir.DataType,
    shape: Sequence[int],
) -> ir.TensorProtocol:
    """`compute(*sources)`, put off until the model is saved if a source is on disk."""

    def evaluate() -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            result = np.asarray(compute(*map(read, sources)))
            return as_tensor(result.astype(dtype.numpy(), copy=False).reshape(shape))

    if not any(map(is_on_disk, sources)) or math.prod(shape) * dtype.itemsize <= SMALL_BYTES:
        return evaluate()
    steps = 1 + sum(source.steps for source in sources if isinstance(source, DeferredWeight))
    return DeferredWeight(evaluate, dtype, shape, steps) if steps <= _MAX_DEFERRED_STEPS else evaluate()


def stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same data under a name that can change without touching `tensor`."""
    if isinstance(tensor, ir.ExternalTensor):
        return reopened(tensor)
    if isinstance(tensor, SpilledWeight):
        return SpilledWeight(tensor.spill, tensor.offset, tensor.dtype, tensor.shape.numpy())
    if isinstance(tensor, SparseWeight):
        return type(tensor)(tensor.proto)
    if tensor.dtype is ir.DataType.STRING:
        return ir.StringTensor(tensor.numpy())
    if isinstance(tensor, ir.LazyTensor):
        return DeferredWeight(lambda: tensor, tensor.dtype, tensor.shape.numpy(), steps=1)
    return ir.Tensor(tensor.numpy(), tensor.dtype)
