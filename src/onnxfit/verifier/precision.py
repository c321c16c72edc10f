"""How closely an output is expected to agree before its noise floor is measured."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.qdq import quantization
from onnxfit.verifier import traits
from onnxfit.verifier.traits import Trait

_SINGLE = 1e-4
_HALF = 4e-3


class Motion(enum.Enum):
    """How an output answers a small error."""

    SMOOTH = enum.auto()
    STEPS = enum.auto()  # it was quantized on the way
    JUMPS = enum.auto()  # a choice or a random number went into it


@dataclass(frozen=True)
class Precision:
    """`share` is of an element's own size. `step` is one quantization step, or 0."""

    share: float = _SINGLE
    step: float = 0.0
    motion: Motion = Motion.SMOOTH


@dataclass(frozen=True)
class UserTolerance:
    """The user's own test, which replaces the model's: each element within `atol + rtol * abs(original)`."""

    rtol: float
    atol: float


def of_output(value: ir.Value, found: Trait, new_type: ir.DataType | None = None) -> Precision:
    """`new_type` is the element type that the output is compared in, if that may be another."""
    if found & (Trait.DECIDED | Trait.RANDOM):
        motion = Motion.JUMPS
    else:
        motion = Motion.STEPS if Trait.QUANTIZED in found else Motion.SMOOTH
    step = _step(value) if Trait.QUANTIZED in found else 0.0
    if new_type is ir.DataType.UINT8 and values.dtype(value) in families.FLOATS:
        step = 1.0
    return Precision(_HALF if Trait.HALF in found or new_type is ir.DataType.FLOAT16 else _SINGLE, step, motion)


def _step(value: ir.Value) -> float:
    """In the output's own units."""
    while (mover := nodes.source(value, *families.RESHAPING, "Transpose", "Identity")) is not None:
        value = nodes.required(mover)
    if (dq := quantization.dq_of(value)) is not None:
        scale = values.array(dq.inputs[1])
        return 0.0 if scale is None else float(np.abs(scale.astype(np.float64)).max(initial=0))
    writer = value.producer()
    return 1.0 if values.dtype(value) in quantization.NARROW and writer and traits.quantizes(writer) else 0.0
