"""Keeps an int8 model right on x86 CPUs without VNNI, whose kernels for uint8 by int8 saturate.

Those kernels add two products in 16 bits. The ones for uint8 by uint8 are exact everywhere, but much slower
with VNNI. So a *guarded* file asks the CPU: a probe multiplies constants that would saturate, and each node that
reads int8 weights stands in an If, whose other branch reads the same weights as uint8. A stock session folds the
probe and inlines the branches while it loads, so the choice costs nothing when the model runs.

The Ifs exist only in the file. `unwrap` takes them away on loading and `wrapped` puts them back on saving, so
passes, costs and placement see the graph that a session runs, and nothing can fold the probe.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, tensors, values
from onnxfit.graph.names import Names

# The model metadata of a guarded model.
MARK = {"onnxfit.saturation_guard": "1"}

_T = ir.DataType
_IS_EXACT = "onnxfit.int8_is_exact"  # the probe's result
_FIRST_OPSET = 10  # of MatMulInteger
_PROBE_LENGTH = 16
_SHIFT = 128
LARGEST_PAIR = 128  # 255 times this fits in 16 bits


class _Weight(NamedTuple):
    """Positions among a node's inputs."""

    integers: int
    scale: int | None
    zero_point: int


_DEQUANTIZE = ("DequantizeLinear", "com.microsoft:DequantizeLinear")
_DEQUANTIZED = (_Weight(0, 1, 2),)
# Ops that multiply the integers of their first input by these weights.
_INTEGER_KERNELS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (_Weight(1, None, 3),)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "com.microsoft:QGemm"), (_Weight(3, 4, 5),)),
    "com.microsoft:MatMulIntegerToFloat": (_Weight(1, 3, 5),),
    "com.microsoft:QAttention": (_Weight(1, 4, 7),),
    "com.microsoft:DynamicQuantizeMatMul": (_Weight(1, 2, 3),),
    "com.microsoft:DynamicQuantizeLSTM": (_Weight(1, 8, 9), _Weight(2, 10, 11)),
}
# A session fuses these with the DQs before them, and moves a DQ through the others to get there.
_FUSED = ("Conv", "MatMul", "Gemm")
_MOVERS = ("Identity", "MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def is_guarded(model: ir.Model) -> bool:
    return MARK.keys() <= model.metadata_props.keys()


def exposed(model: ir.Model) -> list[ir.Node]:
    """The nodes whose int8 weights a session may hand to a kernel that saturates: DQs, and integer ops."""
    if normalize.default_opset(model) < _FIRST_OPSET:
        return []
    return list(dict.fromkeys(filter(None, map(_exposed_for, nodes.walk(model.graph)))))


def saturates_as_written(node: ir.Node) -> bool:
    """Whether the node's result depends on the CPU even in a session that fuses nothing."""
    if (weights := _INTEGER_KERNELS.get(nodes.op(node))) is None:
        return False
    of_weights = {index for weight in weights for index in weight}
    if any(values.dtype(value) is _T.INT8 for index, value in enumerate(node.inputs) if index not in of_weights):
        return False  # int8 by int8 is exact, and has no kernel for uint8 weights
    return any(_can_saturate(node, nodes.operand(node, weight.integers)) for weight in weights)


def _exposed_for(node: ir.Node) -> ir.Node | None:
    if nodes.op(node) not in _FUSED:
        return node if saturates_as_written(node) else None
    first, second = (_dq_above(nodes.operand(node, index)) for index in (0, 1))
    if first is None or second is None or values.dtype(first.inputs[0]) in (_T.INT16, _T.UINT16):
        return None
    is_moved = second.outputs[0] is not node.inputs[1]
    return second if _can_saturate(node, second.inputs[0], is_moved=is_moved) else None


def _dq_above(value: ir.Value | None) -> ir.Node | None:
    while (mover := nodes.source(value, *_MOVERS)) is not None:
        value = nodes.operand(mover, 0)
    return nodes.source(value, *_DEQUANTIZE)


def _can_saturate(layer: ir.Node, weight: ir.Value | None, *, is_moved: bool = False) -> bool:
    if values.dtype(weight) is not _T.INT8:
        return False
    if (held := values.array(weight)) is None:
        return True
    if max(-int(held.min(initial=0)), int(held.max(initial=0))) <= LARGEST_PAIR // 2:
        return False
    if is_moved or (rows := _as_multiplied(layer, held)) is None:
        return True
    groups = nodes.attribute(layer, "group", 1)
    if groups > 1 and held.shape[:2] == (groups, 1):
        return False  # depthwise kernels multiply in 16 bits, and add in 32
    sums = np.add(rows[:, 0:-1:2], rows[:, 1::2], dtype=np.int16)
    return bool(np.abs(sums).max(initial=0) > LARGEST_PAIR)


def _as_multiplied(layer: ir.Node, weight: tensors.Array) -> tensors.Array | None:
    """A row for each output, in the order in which the kernel takes the weights two by two. None if that is unknown."""
    if layer.op_type in ("Conv", "QLinearConv") and weight.ndim > 2:
        return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)
    if ("MatMul" in layer.op_type or "Gemm" in layer.op_type) and weight.ndim == 2:
        return weight if nodes.attribute(layer, "transB") else weight.T
    return None


def wrapped(model: ir.Model) -> ir.Model:
    """The model as its file holds it. That is a copy, which shares the weights, if anything needs a guard."""
    if not is_guarded(model) or not exposed(model):
        return model
    copy = model.clone()
    names = Names(nodes.graphs(copy.graph))
    is_exact = _probe(copy.graph, names)
    for node in exposed(copy):
        for own in _one_for_each_reader(node, names):
            _wrap(own, is_exact, names)
    return copy


class _Writer:
    """Collects new nodes, whose names start with `stem`."""

    def __init__(self, names: Names, stem: str) -> None:
        self.nodes: list[ir.Node] = []
        self._names = names
        self._stem = stem

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=[self._value()]))
        return self.nodes[-1].outputs[0]

    def constant(self, data: Any, dtype: type[np.generic]) -> ir.Value:
        return self.op("Constant", value=tensors.as_tensor(np.asarray(data, dtype)))

    def copy(self, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Node:
        outputs = [self._value(value.type) if value.name else ir.Value(name="") for value in node.outputs]
        copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)
        copy.version = node.version
        copy.metadata_props.update(node.metadata_props)
        self.nodes.append(copy)
        return copy

    def branch(self) -> ir.Graph:
        """It returns what the last node writes."""
        return ir.Graph([], nodes.results(self.nodes[-1]), nodes=self.nodes, name=self._stem)

    def _value(self, kind: ir.TypeProtocol | None = None) -> ir.Value:
        return ir.Value(name=self._names.fresh(self._stem), type=kind)


def _probe(graph: ir.Graph, names: Names) -> ir.Value:
    writer = _Writer(names, "probe")
    row = writer.constant(np.full((1, _PROBE_LENGTH), 255), np.uint8)
    column = writer.constant(np.full((_PROBE_LENGTH, 1), 127), np.int8)
    product = writer.op("MatMulInteger", row, column)
    is_exact = writer.op("Equal", product, writer.constant(_PROBE_LENGTH * 255 * 127, np.int32))
    is_exact.name = names.fresh(_IS_EXACT)
    graph.insert_before(graph[0], writer.nodes)
    return is_exact


def _one_for_each_reader(node: ir.Node, names: Names) -> Iterator[ir.Node]:
    """A session copies a shared DQ for each reader, but does so before it inlines the Ifs."""
    graph = node.graph
    assert graph is not None
    if nodes.op(node) in _DEQUANTIZE:
        for reader, index in [use for use in node.outputs[0].uses() if use.node.graph is graph][1:]:
            copy = _Writer(names, "weight").copy(node, list(node.inputs))
            graph.insert_before(reader, copy)
            reader.replace_input_with(index, copy.outputs[0])
            yield copy
    yield node


def _wrap(node: ir.Node, is_exact: ir.Value, names: Names) -> None:
    """The If takes over the node's name and outputs."""
    signed = _Writer(names, "int8")
    signed.copy(node, list(node.inputs))
    unsigned = _Writer(names, "uint8")
    inputs = list(node.inputs)
    for weight in _INTEGER_KERNELS.get(nodes.op(node), _DEQUANTIZED):
        inputs += [None] * (weight.zero_point + 1 - len(inputs))
        shift = unsigned.constant(_SHIFT, np.int32)
        for index in (weight.integers, weight.zero_point):
            if inputs[index] is not None:
                shifted = unsigned.op("Add", unsigned.op("Cast", inputs[index], to=int(_T.INT32)), shift)
            elif weight.scale is not None:
                shifted = unsigned.op("Expand", shift, unsigned.op("Shape", inputs[weight.scale]))
            else:
                shifted = shift
            inputs[index] = unsigned.op("Cast", shifted, to=int(_T.UINT8))
    unsigned.copy(node, inputs)
    branches = {"then_branch": signed.branch(), "else_branch": unsigned.branch()}
    choice = ir.node("If", [is_exact], branches, num_outputs=len(nodes.results(node)))
    choice.version = node.version
    _replace(node, choice)


def unwrap(model: ir.Model) -> None:
    """Puts the int8 branch in the place of each guard, and removes the probe. The mark stays."""
    last = next((node for node in model.graph if _is_probe(node)), None)
    if last is None or not is_guarded(model):
        return
    for choice in last.outputs[0].consumers():
        branch = nodes.attribute(choice, "then_branch")
        if branch is not None and len(branch) == 1 and not branch.initializers:  # else another tool has changed it
            for member in (member for body in nodes.bodies(choice) for member in body if member is not branch[0]):
                member.resize_inputs(0)
            node = branch[0]
            branch.outputs.clear()
            branch.remove(node)
            _replace(choice, node)
    _remove_if_unread(last)


def _is_probe(node: ir.Node) -> bool:
    return node.op_type == "Equal" and any(values.name(value).startswith(_IS_EXACT) for value in node.outputs)


def _replace(old: ir.Node, new: ir.Node) -> None:
    graph = old.graph
    assert graph is not None
    new.name = old.name
    for before, after in zip(nodes.results(old), nodes.results(new) or new.outputs):
        after.name, after.type, after.shape = before.name, before.type, before.shape
        after.doc_string = before.doc_string
        after.metadata_props.update(before.metadata_props)
        before.replace_all_uses_with(after, replace_graph_outputs=True)
    graph.insert_before(old, new)
    graph.remove(old, safe=True)


def _remove_if_unread(node: ir.Node | None) -> None:
    if node is not None and node.graph is not None and not any(map(values.use_count, node.outputs)):
        above = [value.producer() for value in nodes.present(node)]
        node.graph.remove(node, safe=True)
        for writer in above:
            _remove_if_unread(writer)
