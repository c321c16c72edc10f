"""Moves signed integers to unsigned ones. Adding the same to them and to their zero point changes no real value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, saturation, values
from onnxfit.ops import families
from onnxfit.qdq import integers, quantization
from onnxfit.qdq.quantization import Grid
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, Device, NodeOptimizer, Optimizer, Rule, Selection

_INT8 = ir.DataType.INT8
_UINT8 = ir.DataType.UINT8
_UNSIGNED = {_INT8: _UINT8, ir.DataType.INT16: ir.DataType.UINT16}
_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")


@dataclass(frozen=True)
class Uint8Activations(Optimizer):
    """Moves int8 activations to uint8, which more kernels take. Inputs and outputs keep their types.

    With `only_if_refused`, a model is left alone unless the target refuses one of its groups for being int8.
    """

    name = "uint8-activations"
    default = False
    signed: ClassVar[ir.DataType] = _INT8

    only_if_refused: bool = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        if self.only_if_refused and not any(self.name in context.target.fixes(node) for node in graph):
            return
        order = {node: position for position, node in enumerate(nodes.walk(graph))}
        seen: set[ir.Value] = set()
        for node in order:
            if node.graph is None or nodes.op(node) not in families.QDQ:
                continue
            start = node.outputs[0] if quantization.is_q(node) else nodes.required(node)
            if values.dtype(start) is not self.signed or start in seen or _is_layer_weight(node):
                continue
            if values.is_constant(start):
                if decision := _constant(node, context):
                    yield decision
                continue
            tensors = list(integers.connected(start))
            seen.update(tensors)
            members = {n: None for value in tensors for n in (value.producer(), *value.consumers()) if n}
            ends = [n for n in members if nodes.op(n) in families.QDQ]
            if reason := next(filter(None, map(_obstacle, ends)), None):
                yield Declined(node, reason)
            elif all(map(_is_enclosed, tensors)) and all(member in order for member in members):
                yield Selection((node,), partial(_convert, members=sorted(members, key=order.__getitem__)))
            else:
                yield from filter(None, map(_bridge, ends))


class Uint16Activations(Uint8Activations):
    """Moves int16 activations to uint16, the only 16-bit type that some NPUs compile whole models in."""

    name = "uint16-activations"
    signed = ir.DataType.INT16


def _is_layer_weight(node: ir.Node) -> bool:
    if not quantization.is_dq(node) or not values.is_constant(node.inputs[0]):
        return False
    return any(nodes.op(reader) in _WEIGHTED and index == 1 for reader, index in node.outputs[0].uses())


def _obstacle(node: ir.Node) -> str | None:
    if not quantization.has_constant_parameters(node):
        return "its parameters are not constant"
    return quantization.fault(node)


def _is_enclosed(value: ir.Value) -> bool:
    """Whether only Q, DQ and moves touch the tensor, so that nothing can see its type."""
    producer = value.producer()
    if producer is None or value.is_graph_output():
        return False
    if not quantization.is_q(producer) and integers.why_not_a_move(producer):
        return False
    return all(
        index == 0 if quantization.is_dq(reader) else integers.why_not_a_move(reader) is None
        for reader, index in value.uses()
    )


def _shifted(editor: Editor, value: ir.Value) -> ir.Value:
    kind = values.dtype(value)
    assert kind is not None
    return editor.derived([value], lambda signed: signed.astype(np.int32) - int(kind.min), dtype=_UNSIGNED[kind])


def _unsigned_copy(editor: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    zero = _shifted(editor, quantization.zero_point(editor, node))
    changed = {"output_dtype": None} if quantization.is_q(node) else {}
    return editor.copy(node, [x, node.inputs[1], zero], **changed).outputs[0]


def _convert(editor: Editor, members: list[ir.Node]) -> None:
    unsigned: dict[ir.Value | None, ir.Value] = {}
    for node in members:
        editor.before(node)
        if quantization.is_q(node):
            unsigned[node.outputs[0]] = _unsigned_copy(editor, node, nodes.required(node))
        elif quantization.is_dq(node):
            editor.replace_node(node, _unsigned_copy(editor, node, unsigned[node.inputs[0]]))
        else:
            copy = editor.copy(node, [unsigned.get(value, value) for value in node.inputs])
            unsigned.update(zip(node.outputs, copy.outputs))


def _constant(dq: ir.Node, _: Context) -> Selection | Declined:
    if reason := _obstacle(dq):
        return Declined(dq, reason)
    return Selection.replacing(dq, lambda editor: _unsigned_copy(editor, dq, _shifted(editor, nodes.required(dq))))


def _unsigned(on: Grid) -> Grid:
    return replace(on, zero=on.zero - on.limits[0], integer_type=_UNSIGNED[on.integer_type])


def _bridge(node: ir.Node) -> Selection | None:
    """The tensor has to stay signed, so the op beside it gets an unsigned pair on the same grid."""
    if node.graph is None or (on := quantization.sound_grid(node)) is None:
        return None
    if quantization.is_q(node):
        x = nodes.required(node)
        if x.producer() is None or quantization.dq_of(x):
            return None

        def apply(editor: Editor) -> None:
            editor.set_input(node, 0, quantization.snapped(editor.before(node), x, _unsigned(on)))

        return Selection((node,), apply)
    if all(map(quantization.is_q, node.outputs[0].consumers())):
        return None
    return Selection.replacing(
        node,
        lambda editor: quantization.snapped(editor, editor.copy(node, node.inputs).outputs[0], _unsigned(on)),
    )


class Uint8Weights(NodeOptimizer):
    """Moves int8 weights of uint8 layers to uint8, for a runtime that has no other kernels."""

    name = "uint8-weights"
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.DEQUANTIZE, _weight)


def _weight(dq: ir.Node, context: Context) -> Decision:
    if quantization.integer_type(dq) is not _INT8 or not _is_layer_weight(dq):
        return None
    feeding = (quantization.dq_of(reader.inputs[0]) for reader in dq.outputs[0].consumers())
    if any(other is None or quantization.integer_type(other) is not _UINT8 for other in feeding):
        return Declined(dq, "its layer's input is not uint8; enable uint8-activations too")
    return _constant(dq, context)


@dataclass(frozen=True)
class GuardSaturation(Optimizer):
    """Makes an int8 file read its weights as uint8 on x86 CPUs without VNNI, where the int8 kernels saturate.

    It only marks the model; `graph.saturation` writes the guards when the model is saved. Without `add`, a model
    that is guarded stays so, unless the target is not ONNX Runtime's CPU provider.
    """

    name = "guard-saturation"

    add: bool = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection]:
        model = context.model
        if not saturation.is_guarded(model):
            if self.add and saturation.exposed(model):
                yield Selection((), lambda editor: editor.tag(model, saturation.MARK))
        elif not self.add and not _may_run_on_cpu_provider(context.target):
            others = {key: value for key, value in model.metadata_props.items() if key not in saturation.MARK}
            yield Selection((), lambda editor: editor.journal.set_entries(model.metadata_props, others))


def _may_run_on_cpu_provider(target: Device) -> bool:
    return target.takes_everything and target.cost_model in ("", "onnxruntime-cpu")
