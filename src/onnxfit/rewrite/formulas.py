"""Ops in terms of more basic ones, for every pass that has to spell one out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.terms import Operand, Term

GELU_CUBIC = 0.044715


def gelu(x: Term, *, by_tanh: bool = False) -> Term:
    """In PyTorch's spelling, which a stock session of ONNX Runtime fuses."""
    if by_tanh:
        return x * (((x + x * x * x * GELU_CUBIC) * math.sqrt(2 / math.pi)).op("Tanh") + 1) * 0.5
    return x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5


def hard_sigmoid(x: Term, alpha: float, beta: float) -> Term:
    """By way of Relu6, the one Clip that every accelerator has."""
    return (x * (6 * alpha) + 6 * beta).clip(0, 6) * (1 / 6)


def softplus(x: Term) -> Term:
    """In the form that cannot overflow."""
    decay = (x.op("Abs") * -1).op("Exp")
    rounded = decay + 1
    lost = 1 - rounded + decay  # in the negative tail, this is the whole result
    return x.op("Relu") + (rounded.op("Log") + lost)


def exponential_unit(x: Term, alpha: float, divisor: float = 1) -> Term:
    return x.op("Relu") + ((x.op("Min", 0) / divisor).op("Exp") - 1) * alpha


def leaky(x: Term, slope: Operand) -> Term:
    positive = x.op("Relu")
    return positive + (x - positive) * slope


class Normalized(NamedTuple):
    result: Term
    mean: Term
    deviation: Term


def normalized(x: Term, axes: Sequence[int], epsilon: float, *, mean_as_conv: bool = False) -> Normalized:
    """Zero mean and unit variance over the axes. The variance is that of the centred tensor, so it cannot cancel.

    `mean_as_conv` is for ONNX Runtime, where a Conv takes the mean over a sequence's channels twice as fast as
    ReduceMean. On images, the change to a blocked layout takes the gain back.
    """
    channels = _channels_of_sequence(x.value) if mean_as_conv and list(axes) == [1] else None

    def average(term: Term, plus: float | None = None) -> Term:
        if channels is not None:
            return term.op("Conv", np.full([1, channels, 1], 1 / channels), None if plus is None else [plus])
        return term.reduce("ReduceMean", axes) if plus is None else term.reduce("ReduceMean", axes) + plus

    mean = average(x)
    centred = x - mean
    deviation = average(centred * centred, epsilon).op("Sqrt")
    return Normalized(centred / deviation, mean, deviation)


def layer_norm(
    editor: Editor,
    inputs: Sequence[ir.Value | None],
    axes: Sequence[int],
    epsilon: float,
    *,
    mean_as_conv: bool = False,
) -> ir.Value:
    """LayerNormalization of (x, scale, bias) over any axes."""
    x, scale, bias = (*inputs, None)[:3]
    assert x is not None
    scaled = normalized(Term(editor, x), axes, epsilon, mean_as_conv=mean_as_conv).result.op("Mul", scale)
    return (scaled if bias is None else scaled + bias).value


def _channels_of_sequence(x: ir.Value) -> int | None:
    """Of a [batch, channels, length] tensor that a Conv takes: it refuses an empty sequence."""
    match values.dims(x):
        case (_, int(channels), length) if symbolic.never_zero(length):
            return channels
    return None


def positions(length: Term) -> Term:
    """0, 1 and so on, up to a scalar."""
    return length.like(0).op("Range", length, 1)


def triangle(trilu: ir.Node, height: Term, width: Term) -> Term:
    """A Trilu, as a comparison of the numbers of rows and columns."""
    x = height.like(nodes.required(trilu))
    rows = positions(height)
    diagonal = nodes.operand(trilu, 1)
    edge = (rows if diagonal is None else rows + diagonal).unsqueeze([1])
    outside = positions(width) < edge if nodes.attribute(trilu, "upper", 1) else positions(width) > edge
    return ~outside & x if values.dtype(x.value) is ir.DataType.BOOL else x.like(0).where(outside, x)
