"""Hides shapes from a runtime's load-time check, where knowing them would stop a model with an If from loading."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.ops import since
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Decision, NodeOptimizer, Rule, Selection
from onnxfit.shapes import infer

_BRANCHES = ("then_branch", "else_branch")


class KeepLoading(NodeOptimizer):
    """The barriers alone, for a model that has to load before `control-flow` and `idioms` have written them."""

    name = "barriers"

    def rules(self) -> Mapping[str, Rule]:
        return {"If": lambda node, _: branch_for_other_shapes(node) or branches_of_two_shapes(node)}


def branch_for_other_shapes(node: ir.Node) -> Decision:
    """Keeps a failure inside its branch.

    Once shapes are known, a branch that was written for other shapes fails a runtime's load-time check,
    and takes the whole model down.
    """
    for name in _BRANCHES:
        for member in nodes.attribute(node, name):
            known = [index for index, value in enumerate(member.inputs) if _shows_its_shape(value)]
            if known and not infer.is_sound(member):
                return Selection((node,), partial(_hide_input, node, name, member, known[0]), is_required=True)
    return None


def branches_of_two_shapes(node: ir.Node) -> Decision:
    """Before opset 11 an If does not load if inference sees its branches differ, and folding lets it see more."""
    if nodes.opset(node) >= since.BRANCHES_OF_ANY_SHAPE:
        return None
    first, second = nodes.bodies(node)
    for index, (one, other) in enumerate(zip(first.outputs, second.outputs)):
        if _visibly_differ(one, other):
            body = first if values.rank(one) else second
            return Selection((node,), partial(_hide_result, body, index), is_required=True)
    return None


def _is_veiled(value: ir.Value) -> bool:
    return (producer := value.producer()) is not None and tags.SHAPE_BARRIER in producer.metadata_props


def _shows_its_shape(value: ir.Value | None) -> bool:
    return bool(values.rank(value) and values.dtype(value)) and not values.is_constant(value)


def _visibly_differ(one: ir.Value, other: ir.Value) -> bool:
    if _is_veiled(one) or _is_veiled(other):
        return False
    if (mine := values.dims(one)) is None or (theirs := values.dims(other)) is None:
        return False
    clashes = (isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(mine, theirs))
    return len(mine) != len(theirs) or any(clashes)


def _hide_input(outer: ir.Node, taken: str, member: ir.Node, index: int, editor: Editor) -> None:
    """An If whose results differ in rank hides the shape."""
    x = nodes.required(member, index)
    branches = {}
    for name in _BRANCHES:
        branches[name] = editor.new_graph(name)
        editor.add_output(branches[name], editor.op("Identity", x if name == taken else editor.constant_like(x, 0)))
    editor.set_input(member, index, editor.before(member).op("If", outer.inputs[0], **branches))


def _hide_result(body: ir.Graph, index: int, editor: Editor) -> None:
    """Passes the result through an op that changes nothing, and that inference does not see through."""
    x = body.outputs[index]
    known = values.known_dims(x)
    fixed = {axis: length for axis, length in enumerate(known) if isinstance(length, int)}
    editor.at_end(body).tagging({tags.SHAPE_BARRIER: "shape"})
    if fixed and editor.opset >= since.COMPRESS:
        axis = min(fixed, key=fixed.__getitem__)
        barrier = editor.node("Compress", [x, editor.constant(np.ones(fixed[axis], bool))], {"axis": axis})
    else:  # second best, since a runtime that folds constants does see through it
        copy_all = editor.node("Identity", [editor.integers([0] * len(known))], {})
        editor.make_opaque(copy_all, (len(known),))
        barrier = editor.node("Reshape", [x, copy_all.outputs[0]], {})
    editor.make_opaque(barrier, known)
    editor.set_output(body, index, barrier.outputs[0])
