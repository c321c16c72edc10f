"""Tells which parts of two models are written alike, and so need no run."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import cached_property

import onnx_ir as ir

from onnxfit.graph import nodes, tensors, values


class Fingerprints:
    """Two values with one fingerprint are computed in the same way from the same `landmarks`.

    `landmarks` gives a fingerprint, by name, to the inputs and to the tensors that both models have.
    """

    def __init__(self, model: ir.Model, landmarks: Mapping[str, str]) -> None:
        self._model = model
        self._landmarks = landmarks
        self._written: dict[ir.Value, str] = {}
        self._follow(model.graph, depth=0)

    def as_written(self, value: ir.Value) -> str:
        """How the value is computed, even if it is a landmark itself."""
        if value not in self._written:
            held = value.const_value
            self._written[value] = _digest(value.name if value.is_graph_input() else None, held and _of_tensor(held))
        return self._written[value]

    def as_read(self, value: ir.Value | None) -> str:
        if value is None:
            return ""
        is_outermost = value.graph is self._model.graph
        landmark = self._landmarks.get(values.name(value)) if is_outermost else None
        return self.as_written(value) if landmark is None else landmark

    def of_body(self, body: ir.Graph) -> str:
        return _digest(*map(self.as_read, body.outputs))

    @cached_property
    def _functions(self) -> str:
        """All of them, since one may call another."""
        return _digest(*map(of_function, self._model.functions.values()))

    def _follow(self, graph: ir.Graph, depth: int) -> None:
        for node in graph:
            for body in nodes.bodies(node):
                self._written.update((value, _digest(depth, index)) for index, value in enumerate(body.inputs))
                self._follow(body, depth + 1)
            if _changes_nothing(node):
                self._written[node.outputs[0]] = self.as_read(node.inputs[0])
                continue
            whole = _digest(
                of_operator(node),
                self._functions if node.op_identifier() in self._model.functions else None,
                self._model.opset_imports.get(node.domain),
                {name: self.of_body(a.value) for name, a in node.attributes.items() if isinstance(a.value, ir.Graph)},
                *map(self.as_read, node.inputs),
            )
            self._written.update((value, f"{whole}:{index}") for index, value in enumerate(node.outputs))


def _changes_nothing(node: ir.Node) -> bool:
    if nodes.op(node) == "Cast":
        return bool(values.dtype(node.inputs[0]) == nodes.attribute(node, "to"))
    return nodes.op(node) == "Identity"


def of_operator(node: ir.Node) -> str:
    """The op and its attributes, without its bodies."""
    plain = [attr for _, attr in sorted(node.attributes.items()) if not isinstance(attr.value, ir.Graph)]
    spelled = (
        (attr.name, _of_tensor(attr.value) if attr.type is ir.AttributeType.TENSOR else repr(attr.value))
        for attr in plain
    )
    return _digest(node.op_identifier(), len(node.outputs), *spelled)


def of_function(function: ir.Function) -> str:
    return _digest(ir.serde.serialize_function(function).SerializeToString())


def _of_tensor(tensor: ir.TensorProtocol) -> str:
    array = tensors.read(tensor)
    data = repr(array.tolist()).encode() if tensor.dtype is ir.DataType.STRING else array.tobytes()
    return _digest(tensor.dtype, array.shape, hashlib.sha256(data).hexdigest())


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
