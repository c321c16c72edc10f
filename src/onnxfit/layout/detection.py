"""Finds out whether an input or output is channels-first or channels-last."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import maps, permutations, ranks
from onnxfit.ops.index_map import IndexMap, Labels
from onnxfit.shapes import infer

NCHW = "nchw"
NHWC = "nhwc"
UNKNOWN = "unknown"
CONFLICTING = "conflicting"
# Stands for an axis that is none of the tensor's whose layout is sought.
_NEW = -1
_MOST_STATES = 100_000


@dataclass(frozen=True)
class Detection:
    layout: str
    evidence: list[str]


class _Reached(NamedTuple):
    """`origin` gives, for each axis of `value`, the one that it is in the tensor whose layout is sought."""

    value: ir.Value
    origin: tuple[int, ...]


def detect(value: ir.Value, *, is_input: bool) -> Detection:
    """Follows every path to an op that is channels-first by definition, and sees which axis is its channel axis."""
    rank = values.rank(value)
    if rank is None or rank not in ranks.IMAGES:
        return Detection(UNKNOWN, [])
    evidence: dict[str, str] = {}
    queue = [_Reached(value, tuple(range(rank)))]
    seen = set(queue)
    for current, origin in queue:
        for step in _steps_forward(current) if is_input else _steps_back(current):
            if not step.meets_image:
                state = _Reached(step.value, tuple(_NEW if axis == _NEW else origin[axis] for axis in step.sources))
                if state not in seen and len(seen) < _MOST_STATES:
                    seen.add(state)
                    queue.append(state)
            elif (axis := _channel_axis(origin, rank)) is not None:
                layout = {1: NCHW, rank - 1: NHWC}.get(axis, CONFLICTING)
                layer = f"{step.node.op_type} {nodes.label(step.node)}"
                evidence.setdefault(layout, f"axis {axis} is the channel axis of {layer}")
    if not evidence and is_input and _is_only_turned(value, rank):
        return Detection(NHWC, ["nothing but a Transpose to channels-first reads it"])
    if not evidence:
        return Detection(UNKNOWN, [f"no path {'leads to' if is_input else 'comes from'} a convolution or pool"])
    return Detection(next(iter(evidence)) if len(evidence) == 1 else CONFLICTING, list(evidence.values()))


def _is_only_turned(value: ir.Value, rank: int) -> bool:
    """As converters from TensorFlow start a model, which may have no convolution."""
    readers = [node for node in value.consumers() if nodes.op(node) != "Shape"]
    perms = {permutations.perm_of(node) if nodes.op(node) == "Transpose" else None for node in readers}
    return rank > ranks.SEQUENCE and perms == {permutations.to_channels_first(rank)}


def _channel_axis(origin: tuple[int, ...], rank: int) -> int | None:
    """Some models take the channels apart and stack them again. The axis that went missing is then the one."""
    if len(origin) != rank:
        return None
    if origin[1] != _NEW:
        return origin[1]
    missing = set(range(rank)).difference(origin)
    return missing.pop() if len(missing) == 1 else None


class _Step(NamedTuple):
    """Across one node, to `value`. `sources` gives, for each of its axes, the one on the near side that it is."""

    node: ir.Node
    value: ir.Value
    sources: tuple[int, ...]
    meets_image: bool = False


def _described(node: ir.Node | None) -> IndexMap | None:
    return maps.index_map(node) if node is not None and infer.is_sound(node) else None


def _steps_forward(value: ir.Value) -> Iterator[_Step]:
    for node, index in value.uses():
        described = _described(node)
        if described is None or index not in described.inputs:
            continue
        if described.channels is not None:
            if index == 0:
                yield _Step(node, value, (), meets_image=True)
            continue
        near = _in_output_terms(described, index, value)
        for result, far in zip(node.outputs, described.outputs):
            yield _Step(node, result, _sources(near, far))


def _steps_back(value: ir.Value) -> Iterator[_Step]:
    node = value.producer()
    if node is None:
        return
    if infer.is_sound(node) and maps.is_channels_first(node):
        yield _Step(node, value, (), meets_image=True)
    elif (described := _described(node)) is not None and described.outputs:
        near = described.outputs[node.outputs.index(value)]
        for index in described.inputs:
            if (operand := nodes.operand(node, index)) is not None:
                yield _Step(node, operand, _sources(near, _in_output_terms(described, index, operand)))


def _in_output_terms(described: IndexMap, index: int, value: ir.Value) -> Labels:
    """The labels of the input's own axes."""
    labels = described.inputs[index]
    rank = values.rank(value)
    own = labels if rank is None else labels[len(labels) - rank :]
    return tuple(described.becomes.get(label, label) if index == 0 else label for label in own)


def _sources(near: Labels, far: Labels) -> tuple[int, ...]:
    return tuple(near.index(label) if label in near else _NEW for label in far)
