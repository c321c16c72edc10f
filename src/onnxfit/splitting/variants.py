"""The forms that a model is given before its regions are planned. Each is tried, and all but one are undone."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.analysis import liveness
from onnxfit.graph import nodes, values
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer
from onnxfit.splitting.enablers import ENABLERS, recomputation, shape_reads
from onnxfit.splitting.enablers.sweeps import Terms
from onnxfit.splitting.options import Setting
from onnxfit.splitting.pricing import Effort, Work
from onnxfit.splitting.rows import RowMap
from onnxfit.splitting.seeds import Strategy

# Tensors below this share of the model's peak are left as they are.
_NEGLIGIBLE_SHARE = 1 / 512
# Nothing is computed again to store less than this share of it.
_LEAST_SAVING = 1 / 32


@dataclass(frozen=True)
class Variant:
    """`price` is the share of the model's work that may be repeated to store a whole peak of bytes less."""

    strategy: Strategy
    price: float = 0


@dataclass(frozen=True)
class Applied:
    """`written` gives, for each node that was taken apart, the nodes that stand for it.

    `origins` gives, for each of those, what the user knows the node as. `repeats` compute a tensor again.
    It `is_final` if no higher price would repeat more.
    """

    written: dict[ir.Node, list[ir.Node]]
    origins: dict[ir.Node, str]
    repeats: frozenset[ir.Node]
    extra: Effort
    is_final: bool


def apply(editor: Editor, setting: Setting, variant: Variant, only: Container[ir.Node] | None = None) -> Applied:
    """Takes apart the ops that block regions, or `only` these. The edit is left open, so that it can be undone."""
    model = editor.model
    groups = setting.costs.groups
    peak = max(liveness.liveness(model.graph, liveness.Buffers(groups)).peak, 1)
    smallest = _NEGLIGIBLE_SHARE * peak
    terms = Terms(variant.price / peak, _LEAST_SAVING * peak, smallest)
    written = {}
    origins = {}
    for graph in _plannable(model.graph):
        row_map = RowMap(graph, groups, variant.strategy.seeds)
        for node in reversed(list(graph)):  # so that each one still reads the tensors that have rows
            if nodes.op(node) in ENABLERS and (only is None or node in only) and _largest(node) >= smallest:
                known = len(editor.added)
                name = nodes.named(node)
                if infer.is_sound(node) and ENABLERS[nodes.op(node)](editor.before(node), node, row_map, setting.costs):
                    written[node] = editor.added[known:]
                    origins.update(dict.fromkeys(written[node], name))
        shape_reads.detach(editor, graph)
    _settle(editor)
    repeats: list[ir.Node] = []
    extra = Effort()
    is_final = True
    for graph in _plannable(model.graph):
        row_map = RowMap(graph, groups, variant.strategy.seeds)
        work = Work(row_map.graph.units, setting.costs)
        repeated = recomputation.recompute(editor, row_map, work, terms)
        repeats += repeated.nodes
        extra += repeated.extra
        is_final &= repeated.is_final
    _settle(editor)
    return Applied(written, origins, frozenset(repeats), extra, is_final)


def undo(editor: Editor) -> None:
    editor.undo()
    infer.infer_model(editor.model)


def _settle(editor: Editor) -> None:
    editor.remove_unread()
    if editor.stale:
        infer.infer_model(editor.model)
        editor.stale.clear()


def _plannable(graph: ir.Graph) -> list[ir.Graph]:
    found = [graph]
    for current in found:
        found += [body for node in current if nodes.op(node) in ("If", "Loop") for body in nodes.bodies(node)]
    return found


def _largest(node: ir.Node) -> int:
    return max(map(values.nominal_bytes, (nodes.required(node), node.outputs[0])))
