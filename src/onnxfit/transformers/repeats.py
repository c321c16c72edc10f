"""Finds keys and values that are copied for each head of a group, however the copies are made."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, permutations
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor

RANK = 4
HEADS = 1
_SWAP_LAST_TWO = (0, 1, 3, 2)


@dataclass(frozen=True)
class Repeat:
    """Four axes, of which `axis` holds each of the `groups` heads of `shared` several times in a row.

    `shared` may have a further axis of length 1 after its heads. `shape` is set if an Expand to that shape may also
    stretch other axes. `perm` brings the heads to their usual place. `path` are the nodes that do all this.
    """

    shared: ir.Value
    axis: int
    groups: int
    copies: int
    path: tuple[ir.Node, ...]
    shape: ir.Value | None = None
    perm: tuple[int, ...] = tuple(range(RANK))

    def once(self, editor: Editor) -> ir.Value:
        """The tensor with each head once."""
        x = self.shared
        if values.rank(x) != RANK:
            x = build.squeeze(editor, x, [self.axis + 1])
        if self.shape is None:
            return build.transpose(editor, x, self.perm)
        # A stock session lets a MatMul absorb a Transpose only if that comes right before it.
        unsqueezed = nodes.source(self.shared, *families.RESHAPING)
        is_turned = unsqueezed is not None and nodes.source(unsqueezed.inputs[0], "Transpose") is not None
        order = _SWAP_LAST_TWO if is_turned else tuple(range(RANK))
        shape = editor.op("Gather", self.shape, editor.integers(axis + (axis > self.axis) for axis in order))
        x = editor.op("Reshape", editor.op("Expand", build.transpose(editor, x, order), shape), shape, allowzero=1)
        return build.transpose(editor, x, permutations.permuted(order, self.perm))


def of(value: ir.Value) -> Repeat | str | None:
    """A string says why copies that are there cannot be left out."""
    node = value.producer()
    if node is None or values.rank(value) != RANK:
        return None
    op = nodes.op(node)
    if op == "Transpose":
        inner = of(nodes.required(node))
        if not isinstance(inner, Repeat) or (perm := permutations.perm_of(node)) is None:
            return inner
        return replace(inner, perm=permutations.permuted(inner.perm, perm), path=(*inner.path, node))
    return _merged(node) if op == "Reshape" else _gathered(node) if op == "Gather" else _of_one_head(node)


def _gathered(gather: ir.Node) -> Repeat | None:
    """`repeat_interleave`, as some exporters write it."""
    x = nodes.required(gather)
    indices = values.array(gather.inputs[1])
    axis = parameters.axis_of(gather)
    if indices is None or axis is None or values.rank(x) != RANK:
        return None
    groups = values.known_dims(x)[axis]
    if not isinstance(groups, int) or not 0 < groups < indices.size:
        return None
    copies = indices.size // groups
    is_repeat = np.array_equal(indices, np.arange(groups).repeat(copies))
    return Repeat(x, axis, groups, copies, (gather,)) if is_repeat else None


def _of_one_head(node: ir.Node) -> Repeat | None:
    """Multi-query attention needs no Reshape."""
    if (shared := _copied(node)) is None or values.rank(shared) != RANK:
        return None
    before, after = values.known_dims(shared), values.known_dims(node.outputs[0])
    changed = [axis for axis in range(RANK) if before[axis] != after[axis]]
    if len(changed) != 1 or before[changed[0]] != 1 or not isinstance(copies := after[changed[0]], int) or copies < 2:
        return None
    return Repeat(shared, changed[0], 1, copies, (node,))


def _copied(node: ir.Node) -> ir.Value | None:
    """The tensor of which the node does nothing but make copies."""
    op = nodes.op(node)
    is_copy = op in ("Expand", "Tile") or (op == "Concat" and len(set(node.inputs)) == 1)
    return nodes.required(node) if is_copy else None


def _merged(reshape: ir.Node) -> Repeat | str | None:
    """Copies along an axis of their own, which then joins that of the heads."""
    copier = nodes.required(reshape).producer()
    shared = None if copier is None else _copied(copier)
    if copier is None or shared is None or not values.rank(shared) == values.rank(copier.outputs[0]) == RANK + 1:
        return None
    before, copied, merged = map(values.known_dims, (shared, copier.outputs[0], reshape.outputs[0]))
    for axis in (HEADS, HEADS + 1):  # tokens may come before the heads
        groups, copies = copied[axis : axis + 2]
        if before[axis + 1] != 1 or not isinstance(copies, int) or copies < 2:
            continue
        if not isinstance(groups, int) or before[axis] != groups:
            return "the number of heads of the keys is not fixed"
        found = Repeat(shared, axis, groups, copies, (copier, reshape))
        is_all_it_does = copied == (*before[: axis + 1], copies, *before[axis + 2 :])
        if is_all_it_does and merged == (*before[:axis], groups * copies, *before[axis + 2 :]):
            return found
        # The Reshape takes as many elements as the Expand was asked for, so that gave just those lengths, or none.
        asked = values.contents(copier.inputs[1]) if nodes.op(copier) == "Expand" else None
        wanted = (*merged[:axis], groups, copies, *merged[axis + 1 :])
        if asked is not None and tuple(asked) == wanted and merged[axis] == groups * copies:
            return replace(found, shape=copier.inputs[1])
        return "the copies may not become heads of their own; pin the input shapes"
    return None
