"""Rounds a weight to integers so that the layer's output, rather than the weight, changes least.

Weights are [groups, outputs, depth]. `moments` are [groups, depth, depth]: the mean of x xT over the layer's inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxfit.graph.saturation import LARGEST_PAIR
from onnxfit.graph.tensors import Array

_LARGEST = 127
# Qualcomm's own quantizer, AIMET, clips 16-bit weights to this.
_LARGEST_OF_16_BITS = 0x7F7F
_TINY = 1e-20
# A block's range is narrowed to each of these shares, and the one with the least error is kept.
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85)
# With at most this many weights for each output, its scale is widened by each of these, and the best one is kept.
_SHALLOW = 160
_WIDENINGS = np.linspace(1, 1.1, 16, dtype=np.float32)
# This share of the mean power is added to each input's, since one that was silent may not stay so.
_DAMPING = 0.001
# A large weight is rounded in slices of outputs, with this many elements each.
_SLICE = 1 << 22
_COLUMNS_AT_ONCE = 128


@dataclass(frozen=True)
class Rounded:
    """The weight is `(integers - zeros) * scales`. Scales and zeros are [groups, outputs, blocks of the depth]."""

    integers: Array
    scales: Array
    zeros: Array


class _Compensation(NamedTuple):
    """The columns are rounded in `order`. Row k of `feedback` has the share of each earlier error that k takes over."""

    order: Array
    feedback: Array


def per_channel(weight: Array, moments: Array | None, *, in_pairs: bool, least_scales: Array | float = 0) -> Rounded:
    """int8, with a scale for each output. `in_pairs` keeps neighbours small enough for kernels that would saturate."""
    scales = np.maximum(weight.max(-1, keepdims=True), -weight.min(-1, keepdims=True)) / _LARGEST
    if in_pairs and (depth := weight.shape[-1] // 2 * 2):
        sums = np.abs(weight[..., 0:depth:2] + weight[..., 1:depth:2])
        scales = np.maximum(scales, sums.max(-1, keepdims=True) / _LARGEST)  # rounding both adds one at most
    scales = np.maximum(np.maximum(scales, least_scales), _TINY).astype(np.float32)
    compensation = _compensation(moments)

    def integers(rows: Array, steps: Array) -> Array:
        limits = (-_LARGEST, _LARGEST)
        return _integers(rows, compensation, steps, np.zeros_like(steps), limits, rows.shape[-1], in_pairs)

    if moments is not None and compensation is not None and weight.shape[-1] <= _SHALLOW:
        scales = np.concatenate([_luckiest(weight[:, s], scales[:, s], moments, integers) for s in _slices(weight)], 1)
    parts = [integers(weight[:, s], scales[:, s]).astype(np.int8) for s in _slices(weight)]
    return Rounded(np.concatenate(parts, 1), scales, np.zeros(scales.shape, np.int8))


def to_16_bits(weight: Array, least_scales: Array | float) -> Rounded:
    """With a scale for each output. The steps are too fine to leave an error worth compensating."""
    scales = np.abs(weight).max(-1, keepdims=True) / _LARGEST_OF_16_BITS
    scales = np.maximum(np.maximum(scales, least_scales), _TINY).astype(np.float32)
    return Rounded(np.rint(weight / scales).astype(np.int16), scales, np.zeros(scales.shape, np.int16))


def _luckiest(weight: Array, scales: Array, moments: Array, integers: Callable[[Array, Array], Array]) -> Array:
    """Few weights leave little room to compensate, but on one of several scales their errors happen to cancel."""
    groups, outputs, _ = weight.shape
    rows = weight.repeat(len(_WIDENINGS), 1)
    tried = (scales * _WIDENINGS).reshape(groups, -1, 1)
    gaps = rows - integers(rows, tried) * tried
    errors = (gaps @ moments * gaps).sum(-1).reshape(groups, outputs, -1)
    return np.asarray(scales * _WIDENINGS[errors.argmin(-1, keepdims=True)])


def per_block(weight: Array, moments: Array | None, bits: int, block: int) -> Rounded:
    """Unsigned integers. 4-bit blocks have zero points of their own, and 8-bit ones the middle of the range."""
    top = 2**bits - 1
    compensation = _compensation(moments)
    power = np.ones(weight.shape[::2], np.float32) if moments is None else np.diagonal(moments, axis1=1, axis2=2)
    parts = []
    for outputs in _slices(weight):
        blocks = _in_blocks(weight[:, outputs], block)
        if bits == 8:
            scales = np.maximum(np.abs(blocks).max(-1) / _LARGEST, _TINY)
            zeros = np.full(scales.shape, _LARGEST + 1, np.uint8)
        else:
            scales, zeros = _least_error_grids(blocks, _in_blocks(power[:, None], block), top)
        integers = _integers(weight[:, outputs], compensation, scales, zeros, (0, top), block, in_pairs=False)
        parts.append((integers.astype(np.uint8), scales.astype(np.float32), zeros.astype(np.uint8)))
    return Rounded(*(np.concatenate(arrays, 1) for arrays in zip(*parts)))


def _slices(weight: Array) -> list[slice]:
    groups, outputs, depth = weight.shape
    step = max(1, _SLICE // (groups * depth))
    return [slice(start, start + step) for start in range(0, outputs, step)]


def _in_blocks(array: Array, block: int) -> Array:
    padded = np.pad(array, [(0, 0), (0, 0), (0, -array.shape[-1] % block)])
    return padded.reshape(*array.shape[:2], -1, block)


def _least_error_grids(blocks: Array, power: Array, top: int) -> tuple[Array, Array]:
    """Each weight's error counts by the power of the input that it multiplies."""
    low = np.minimum(blocks.min(-1, keepdims=True), 0)
    width = np.maximum(np.maximum(blocks.max(-1, keepdims=True), 0) - low, _TINY)
    zeros = np.rint(-low / width * top)
    errors = []
    for share in _CLIPPINGS:
        steps = blocks * (top / share / width)
        steps -= np.clip(np.rint(steps), -zeros, top - zeros)
        errors.append(share**2 * np.einsum("gnbk,gnbk,gbk->gnb", steps, steps, power[:, 0]))
    shares = np.array(_CLIPPINGS, np.float32)[np.argmin(errors, axis=0)]
    return shares * width[..., 0] / top, zeros[..., 0]


def _integers(
    weight: Array,
    compensation: _Compensation | None,
    scales: Array,
    zeros: Array,
    limits: tuple[int, int],
    block: int,
    in_pairs: bool,
) -> Array:
    """To the nearest integers, or column by column, each making up for the errors of those before it (GPTQ)."""
    depth = weight.shape[-1]
    if compensation is None:
        steps = _in_blocks(weight, block) / scales[..., None]
        nearest: Array = np.clip(np.rint(steps) + zeros[..., None], *limits)
        return nearest.reshape(*weight.shape[:2], -1)[..., :depth]
    order, feedback = compensation
    columns, scales, zeros = (np.ascontiguousarray(a.swapaxes(1, 2), np.float32) for a in (weight, scales, zeros))
    integers = np.zeros((len(weight), depth + 1, weight.shape[1]), np.float32)  # with a partner for an odd last column
    errors = np.zeros_like(columns)
    for start in range(0, depth, _COLUMNS_AT_ONCE):
        end = start + _COLUMNS_AT_ONCE
        wanted = columns[:, order[start:end]] + feedback[:, start:end, :start] @ errors[:, :start]
        for turn, column in enumerate(order[start:end].tolist(), start):
            scale, zero = scales[:, column // block], zeros[:, column // block]
            real = wanted[:, turn - start] + (feedback[:, turn, None, start:turn] @ errors[:, start:turn])[:, 0]
            found = np.minimum(np.maximum(np.rint(real / scale) + zero, limits[0]), limits[1])
            if in_pairs:
                partner = integers[:, column ^ 1]
                found = np.minimum(np.maximum(found, -LARGEST_PAIR - partner), LARGEST_PAIR - partner)
            integers[:, column] = found
            errors[:, turn] = columns[:, column] - (found - zero) * scale
    return integers[:, :depth].swapaxes(1, 2)


def _compensation(moments: Array | None) -> _Compensation | None:
    """The strongest input goes first, which leaves the most columns to make up for it."""
    if moments is None or not np.isfinite(moments).all():
        return None
    depth = moments.shape[-1]
    power = np.diagonal(moments, axis1=1, axis2=2)
    backwards = np.argsort(power.sum(0), kind="stable")
    damped = moments.take(backwards, 1).take(backwards, 2).astype(np.float64)
    damped[:, range(depth), range(depth)] += _DAMPING * power.mean(1, keepdims=True) + _TINY
    lower = np.linalg.cholesky(damped)
    lower /= np.diagonal(lower, axis1=1, axis2=2).copy()[:, None]
    return _Compensation(backwards[::-1], np.ascontiguousarray(lower[:, ::-1, ::-1].swapaxes(1, 2), np.float32))
