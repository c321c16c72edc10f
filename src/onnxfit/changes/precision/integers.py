"""From int64 to int32, for the many devices that have no 64-bit arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxfit.analysis import intervals
from onnxfit.analysis.intervals import Intervals
from onnxfit.changes.precision import casts
from onnxfit.changes.precision.casts import Retyping, Types
from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage

_TYPES = Types(ir.DataType.INT64, ir.DataType.INT32)
_INDEXES = frozenset({"Gather", "GatherElements", "ScatterElements"})
# Runtimes have these for int32.
_OPS = families.MOVING - {"DepthToSpace", "GatherND", "SpaceToDepth"} | families.COMPARISON | _INDEXES
_OPS |= {"Add", "Concat", "Max", "Min", "Mul", "ReduceMax", "ReduceMin", "Sub", "Where"}
_OPS |= {"Abs", "Cast", "Clip", "ConstantOfShape", "CumSum", "Div", "Mod", "Neg", "Range", "ReduceSum"}


class NarrowIntegers(Optimizer):
    """Computes in int32 where an int64 tensor provably fits, given that no axis is 2^31 long."""

    name = "int32"
    stage = Stage.LOWERING
    default = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        known = intervals.of_integers(graph)
        retypings = {}
        for node in nodes.walk(graph):
            if (retyping := _retyping(node, known)) is not None:
                retypings[node] = retyping
            elif nodes.op(node) in _OPS - {"Cast"} and _is_on_data(node):
                yield Declined(node, "its range is not proven; --input-type int32 states that of the inputs")
        chosen = casts.choose(graph, _TYPES, retypings)

        def apply(editor: Editor) -> None:
            casts.apply(editor, _TYPES, chosen, lambda constant: constant)

        if any(nodes.op(node) != "Cast" for node in chosen):
            yield Selection(tuple(chosen), apply)


def _is_on_data(node: ir.Node) -> bool:
    """Arithmetic on shapes ends in int64 whatever is done, and a runtime does it on the host."""
    wide = [value for value in (*node.inputs[:1], *node.outputs) if values.dtype(value) is _TYPES.wide]
    return any(values.contents(value) is None for value in wide) and values.contents(node.outputs[0]) is None


def _retyping(node: ir.Node, known: Intervals) -> Retyping | None:
    op = nodes.op(node)
    if op not in _OPS:
        return None
    ports = casts.narrowable_ports(node, _TYPES)
    if op == "Cast":
        ports = [port for port in ports if port.is_output]
    # The original fails on an index that is out of range, so any that it takes fits.
    unproven = {
        port.parameter
        for port in ports
        if not known.fits(port.value, _TYPES.narrow) and not (op in _INDEXES and port.parameter == "Tind")
    }
    is_index = op in _INDEXES and values.contents(node.outputs[0]) is None
    ports = [port for port in ports if port.parameter not in unproven and (port.parameter != "Tind" or is_index)]
    if not ports:
        return None
    inputs = [port.position for port in ports if not port.is_output]
    outputs = [port.position for port in ports if port.is_output]
    is_wanted = op != "Cast" and (is_index or _is_on_data(node))
    return Retyping(inputs, outputs, None if is_wanted else 0)
