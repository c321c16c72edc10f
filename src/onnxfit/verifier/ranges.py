"""Inputs at the ends of the ranges that real ones come in, for a model whose real inputs are not known."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.runtime.base import Feeds
from onnxfit.targets import masks
from onnxfit.verifier import contents
from onnxfit.verifier.contents import Spread

_LOUDEST = 2.0**15


def extremes(graph: ir.Graph, samples: Iterable[Feeds]) -> list[Feeds]:
    """The samples with their floats as large as pixels or 16-bit sound, and the first one also white and faint.

    Each sample is used, since it may be the only one that takes some branch.
    """
    rng = np.random.default_rng(0)
    fixed = contents.steering(graph) | masks.switches(graph)
    varied = [x for x in nodes.fed_inputs(graph) if x not in fixed and _holds_measurements(x)]

    def scaled(feeds: Feeds, low: float, high: float) -> Feeds:
        def drawn(x: ir.Value, like: Array) -> Array:
            is_loud = high > 1 and (like.dtype == np.int16 or _is_sound(x))
            ends = (low / high * 2 - 1) * (_LOUDEST - 1), _LOUDEST - 1
            return np.asarray(rng.uniform(*(ends if is_loud else (low, high)), like.shape)).astype(like.dtype)

        return {**feeds, **{values.name(x): drawn(x, feeds[values.name(x)]) for x in varied}}

    every = list(samples) if varied else []
    white = Spread.HIGH.magnitude
    return [
        *(scaled(feeds, *Spread.HIGH.value) for feeds in every),
        *(scaled(feeds, *ends) for feeds in every[:1] for ends in ((white, white), Spread.TINY.value)),
    ]


def _holds_measurements(value: ir.Value) -> bool:
    return values.dtype(value) in families.FLOATS or values.dtype(value) is ir.DataType.INT16


def _is_sound(value: ir.Value) -> bool:
    """Whether the first layer that reads it is a Fourier transform, or convolves one channel along one axis."""
    for tensor in nodes.downstream([value]):
        for reader in tensor.consumers():
            if nodes.op(reader) in ("Conv", "DFT", "Gemm", "MatMul", "STFT"):
                known = values.dims(tensor) or ()
                return nodes.op(reader) in ("DFT", "STFT") or (nodes.op(reader) == "Conv" and known[1:-1] == (1,))
    return False
