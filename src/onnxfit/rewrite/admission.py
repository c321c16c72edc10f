"""Decides whether an edit may stand, from the nodes that it really wrote.

A rule cannot foresee every condition of every target, so the driver makes the edit and then asks here.
Only the nodes that the edit touched are looked at, before it and after it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, signatures
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Optimizer
from onnxfit.shapes import infer

# How far back a value is followed to see that it is computed from constants.
_CONSTANT_DEPTH = 4


def objection(editor: Editor, context: Context, scheduled: Sequence[Optimizer]) -> str | None:
    """Why the open edit has to be undone. What was already wrong before it is not held against it."""
    return (
        _new_fault(editor, signatures.type_fault)
        or _new_fault(editor, context.missing_kernel)
        or _new_refusal(editor, context, scheduled)
    )


def _in_model(members: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in members if node.graph is not None]


def _new_fault(editor: Editor, fault_of: Callable[[ir.Node], str | None]) -> str | None:
    fault = next(filter(None, map(fault_of, _in_model(editor.added))), None)
    if fault is None:
        return None
    with editor.journal.undone():
        return None if any(map(fault_of, _in_model(editor.journal.touched))) else fault


def _new_refusal(editor: Editor, context: Context, scheduled: Sequence[Optimizer]) -> str | None:
    """The target may not refuse more nodes than it did, unless it took none of those that were replaced."""
    target = context.target
    if target.takes_everything:
        return None
    touched = editor.journal.touched
    for node in _in_model(editor.added):
        if node in editor.stale and not nodes.bodies(node):  # it may have been declared since it was added
            infer.infer_node(node)
    after = {
        node: reason
        for node, reason in _refused(touched, context).items()
        if not _goes_away(node) and not any(optimizer.repairs(node, context) for optimizer in scheduled)
    }
    if not after:
        return None
    gone = [node for node in touched if node.graph is None]
    with editor.journal.undone():
        before = _refused([*touched, *after], context)
        replaced = {target.judged_as(node) for node in _in_model(gone)}
    if len(after) <= len(before) or (replaced and replaced <= before.keys()):
        return None
    node = next(node for node in after if node not in before)
    return f"the target would refuse the resulting {node.op_type}: {after[node]}"


def _refused(members: Iterable[ir.Node], context: Context) -> dict[ir.Node, str]:
    judged = dict.fromkeys(map(context.target.judged_as, _in_model(members)))
    return {node: reason for node in judged if (reason := context.target.refusal(node)) is not None}


def _goes_away(node: ir.Node) -> bool:
    """Runtimes drop an Identity and fold constants before they ask the device. They keep a DQ."""
    if nodes.op(node) == "Identity":
        return True
    return nodes.op(node) not in families.DEQUANTIZE and _reads_constants(node, _CONSTANT_DEPTH)


def _reads_constants(node: ir.Node | None, depth: int) -> bool:
    if node is None or depth == 0 or not node.inputs or nodes.bodies(node):
        return False
    return all(values.is_constant(v) or _reads_constants(v.producer(), depth - 1) for v in nodes.present(node))
