"""The costs of ONNX Runtime's WebGPU provider: the kernels that it starts, and its copies to and from the host."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import nodes, values
from onnxfit.ops import families, permutations

_FUSED_INTO_CONV = frozenset({"Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"})


class WebGpu(CostModel):
    def counts(self, graph: ir.Graph, on_host: Collection[ir.Node]) -> dict[str, int]:
        """The session starts fewer kernels where it fuses spelled-out ops, and more where it adds Transposes."""
        copied = {
            (value, node in on_host)
            for node in graph
            for value in nodes.reads(node)
            if (writer := value.producer()) is not None and (writer in on_host) != (node in on_host)
        }
        kernels = sum(_starts_kernel(node) for node in graph if node not in on_host)
        return {"kernels": kernels, "host_copies": len(copied)}


def _starts_kernel(node: ir.Node) -> bool:
    op = nodes.op(node)
    if op in families.RESHAPING:
        return False
    if op in _FUSED_INTO_CONV:
        return nodes.private_source(node.inputs[0], "Conv") is None
    if op == "Add" and any(map(values.is_constant, node.inputs)):
        return not any(nodes.private_source(value, "MatMul") for value in node.inputs)
    return op != "Transpose" or not _is_undone(node)


def _is_undone(transpose: ir.Node) -> bool:
    """The provider runs a Conv channels-last, and its own Transpose on that side cancels this one."""
    perm = permutations.perm_of(transpose)
    if perm == permutations.to_channels_last(4):
        return nodes.source(transpose.inputs[0], "Conv") is not None
    readers = transpose.outputs[0].consumers()
    return perm == permutations.to_channels_first(4) and any(nodes.op(reader) == "Conv" for reader in readers)
