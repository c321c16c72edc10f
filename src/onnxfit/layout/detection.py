"""Finds out whether an input or output is channels-first or channels-last."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, permutations
from onnxfit.ops.permutations import permuted

NCHW, NHWC, UNKNOWN, CONFLICTING = "nchw", "nhwc", "unknown", "conflicting"
IMAGE_RANKS = (3, 4, 5)
_NEW = -1

_KEEPS_AXES = (
    families.UNARY
    | families.QDQ
    | families.RESIZE
    | families.SOFTMAX
    | families.REDUCE
    | {
        "Pad",
        "Slice",
        "Split",
        "Tile",
        "Gather",
        "Dropout",
        "LayerNormalization",
        "LpNormalization",
        "MatMul",
    }
)
_KEEPS_AXES_OF_ALL_INPUTS = families.BROADCASTING | {"Concat"}


@dataclass(frozen=True)
class Detection:
    layout: str
    evidence: list[str]


def detect(value: ir.Value, *, is_input: bool) -> Detection:
    """Follows every path to an op that is channels-first by definition, and sees which axis is its channel axis."""
    rank = values.rank(value)
    if rank is None or rank not in IMAGE_RANKS:
        return Detection(UNKNOWN, [])
    evidence: dict[str, str] = {}
    queue = [(value, tuple(range(rank)))]
    seen = set(queue)
    for current, origin in queue:  # origin[i]: the axis of `value` that axis i of `current` is
        for node, following in _neighbours(current, is_input):
            if nodes.op(node) in families.CHANNELS_FIRST:
                if len(origin) < 2 or (axis := _channel_axis(origin, rank)) is None:
                    continue
                layout = {1: NCHW, rank - 1: NHWC}.get(axis, CONFLICTING)
                evidence.setdefault(layout, f"axis {axis} is the channel axis of {node.op_type} {nodes.label(node)}")
            elif (step := _step(node, current, following, is_input)) is not None:
                state = (step[0], tuple(_NEW if axis == _NEW else origin[axis] for axis in step[1]))
                if state not in seen:
                    seen.add(state)
                    queue.append(state)
    if not evidence:
        return Detection(UNKNOWN, [f"no path {'leads to' if is_input else 'comes from'} a convolution or pool"])
    return Detection(next(iter(evidence)) if len(evidence) == 1 else CONFLICTING, list(evidence.values()))


def _channel_axis(origin: tuple[int, ...], rank: int) -> int | None:
    """Some models take the channels apart and stack them again. The axis that went missing is then the one."""
    if len(origin) != rank:
        return None
    missing = set(range(rank)).difference(origin)
    return origin[1] if origin[1] != _NEW else missing.pop() if len(missing) == 1 else None


def _neighbours(value: ir.Value, forward: bool) -> Iterator[tuple[ir.Node, ir.Value]]:
    if forward:
        for node, index in value.uses():
            if index == 0 or nodes.op(node) in _KEEPS_AXES_OF_ALL_INPUTS:
                yield from ((node, result) for result in nodes.results(node))
    elif (producer := value.producer()) is not None:
        data = nodes.present(producer)[: None if nodes.op(producer) in _KEEPS_AXES_OF_ALL_INPUTS else 1]
        yield from ((producer, operand) for operand in data)


def _step(node: ir.Node, here: ir.Value, there: ir.Value, forward: bool) -> tuple[ir.Value, permutations.Perm] | None:
    """The tensor beyond the node, and for each of its axes the one of `here` that it is."""
    op, rank = nodes.op(node), values.rank(here) or 0
    if op == "Transpose" and (perm := permutations.perm_of(node)) is not None:
        return there, perm if forward else permutations.inverse(perm)
    if op in families.RESHAPING and (moved := _moved_unit_axis(here, there, forward)) is not None:
        return moved
    if forward and op == "Gather" and values.rank(node.inputs[1]) == 0:
        return there, tuple(axis for axis in range(rank) if axis != parameters.axis_of(node))
    if forward and op == "Unsqueeze" and (axes := parameters.listed(node, "axes", 1)) and len(axes) == 1:
        position = axes[0] % (rank + 1)
        return there, (*range(position), _NEW, *range(position, rank))
    if op == "MatMul" and not values.is_constant(node.inputs[1]):
        return None
    keeps = op in _KEEPS_AXES or op in _KEEPS_AXES_OF_ALL_INPUTS
    return (there, tuple(range(rank))) if keeps and values.rank(there) == rank else None


def _moved_unit_axis(here: ir.Value, there: ir.Value, forward: bool) -> tuple[ir.Value, permutations.Perm] | None:
    """With one channel, converters write the Transpose between the layouts as a Reshape, or as two."""
    if len(before := values.dims(here) or ()) not in IMAGE_RANKS:
        return None
    further = (n.outputs[0] for n in there.consumers() if nodes.op(n) in families.RESHAPING) if forward else ()
    for candidate in (there, *further):
        if (after := values.dims(candidate)) == before:
            return candidate, tuple(range(len(before)))
        for perm in (permutations.to_channels_first(len(before)), permutations.to_channels_last(len(before))):
            if after == permuted(before, perm) and not permutations.moves_data(perm, before):
                return candidate, perm
    return None
