"""The table of selectors, and the manager that applies it to a graph."""

from __future__ import annotations

from collections.abc import Container, Iterable

import onnx_ir as ir

from onnxfit.errors import UsageError
from onnxfit.graph import nodes, normalize
from onnxfit.qdq import groups, quantization
from onnxfit.qdq.groups import Group, Refusal, Selector, Switches

_INT8 = ir.DataType.INT8
_INT32 = ir.DataType.INT32


def _same_parameters(group: Group) -> Refusal | None:
    first = quantization.grid(group.dqs[0])
    if first is None or any(quantization.grid(q) != first for q in group.qs):
        return Refusal("its DQ and Q do not have the same constant per-tensor parameters")
    return None


def _constant_scalars(group: Group) -> Refusal | None:
    return None if quantization.grid(group.dqs[0]) else Refusal("its DQ's parameters are not constant scalars")


def _one_type(members: Iterable[ir.Node]) -> Refusal | None:
    kinds = {quantization.integer_type(member) for member in members}
    if len(kinds) == 1:
        return None
    names = " and ".join(sorted(kind.name.lower() if kind else "an unknown type" for kind in kinds))
    return Refusal(f"it mixes {names}", "uint8-activations" if kinds == quantization.EIGHT_BIT else None)


def _all_one_type(group: Group) -> Refusal | None:
    return _one_type((*group.dqs, *group.qs))


def _keeps_type(group: Group) -> Refusal | None:
    return _one_type((group.dqs[0], *group.qs))


def _signed_weight(group: Group) -> Refusal | None:
    if group.input_type(0) is _INT8 and group.input_type(1) is not _INT8:
        return Refusal("an int8 input needs an int8 weight", "uint8-activations")
    return _keeps_type(group)


def _int32_bias(group: Group) -> Refusal | None:
    return Refusal("its bias is not int32") if group.input_type(2) not in (None, _INT32) else None


def _weighted(group: Group) -> Refusal | None:
    if group.dq_at(2) is not None and nodes.attribute(group.target, "beta", 1.0) != 1:
        return Refusal("a quantized bias needs beta = 1")
    return _signed_weight(group) or _int32_bias(group)


def _ops(names: str) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(names.split(), ())


_DROP = _ops("Gather GatherElements Reshape Transpose Resize Expand Flatten Squeeze Unsqueeze Tile")
_UNARY = _ops("""
    AveragePool LeakyRelu GlobalAveragePool GlobalMaxPool ReduceMean ReduceMin ReduceMax ReduceProd ReduceSum
    Relu Gelu Elu HardSigmoid HardSwish Sigmoid Slice LogSoftmax Softmax Sqrt Atan Asin Sin Cos Sign Tanh Exp
    Log LRN Ceil Floor Round Abs Neg DepthToSpace SpaceToDepth LpNormalization com.microsoft:Gelu
""")
_FIRST = (0,)

BUILT_IN = (
    Selector("Drop", {**_DROP, "MaxPool": range(12, 1000)}, _same_parameters, _FIRST, takes_activation=False),
    Selector("DropDQ", _ops("ArgMax ArgMin"), _constant_scalars, _FIRST, outputs=(), takes_activation=False),
    Selector("Unary", _UNARY, _keeps_type, _FIRST),
    Selector("Clip", _ops("Clip"), _keeps_type, _FIRST, optional_inputs=(1, 2)),
    Selector("Binary", _ops("Add Mul Div Pow Sub PRelu GridSample"), _all_one_type),
    Selector("Variadic", _ops("Concat Max Min"), _all_one_type),
    Selector("Split", _ops("Split"), _all_one_type, _FIRST, takes_activation=False),
    Selector("Conv", _ops("Conv ConvTranspose"), _weighted),
    Selector("MatMul", _ops("MatMul"), _signed_weight),
    Selector("Gemm", _ops("Gemm"), _weighted, q_optional=True),
    Selector("Einsum", _ops("Einsum Reciprocal"), _keeps_type, q_optional=True),
    Selector("Norm", _ops("InstanceNormalization LayerNormalization"), lambda g: _keeps_type(g) or _int32_bias(g)),
    Selector("RMSNorm", _ops("RMSNormalization"), _keeps_type),
    Selector("BatchNorm", _ops("BatchNormalization"), _signed_weight, (0, 1, 2), optional_inputs=(3, 4)),
    Selector(
        "Comparison",
        _ops("Equal Greater GreaterOrEqual Less LessOrEqual"),
        lambda group: _one_type(group.dqs),
        q_optional=True,
    ),
    Selector("Where", _ops("Where"), _all_one_type, (1, 2)),
    Selector("ScatterElements", _ops("ScatterElements"), _all_one_type, (0, 2)),
    Selector("Pad", _ops("Pad"), _all_one_type, _FIRST, optional_inputs=(2,)),
    Selector("TopK", _ops("TopK"), _same_parameters, _FIRST, outputs=_FIRST, takes_activation=False),
    Selector("CumSum", _ops("CumSum"), _keeps_type, _FIRST),
)


class SelectorManager:
    """Finds QDQ groups in a graph from `onnxfit.load`, without editing it."""

    def __init__(self, selectors: Iterable[Selector] = BUILT_IN, switches: Switches | None = None) -> None:
        self.switches = switches or Switches()
        self._by_op: dict[str, Selector] = {}
        for selector in selectors:
            self.register(selector)

    def register(self, selector: Selector) -> None:
        for op in selector.ops:
            if op in self._by_op:
                raise UsageError(f"{op} already has the selector '{self._by_op[op].name}'")
        self._by_op.update(dict.fromkeys(selector.ops, selector))

    def with_switches(self, switches: Switches) -> SelectorManager:
        other = SelectorManager((), switches)
        other._by_op.update(self._by_op)
        return other

    def match(self, node: ir.Node, view: Container[ir.Node] | None = None) -> Group | Refusal:
        """The group around one node, or why there is none. Q and DQ outside `view` do not count."""
        if (selector := self._by_op.get(nodes.op(node))) is None:
            return Refusal(f"{node.op_type} has no quantized form")
        if versions := selector.ops[nodes.op(node)]:
            schema = normalize.schema(node.op_type, node.version) if node.version else None
            imported = node.graph.opset_imports.get(node.domain, 1) if node.graph is not None else 1
            if (version := schema.since_version if schema else imported) not in versions:
                return Refusal(f"version {version} of {node.op_type} has no quantized form")
        return groups.find(node, selector, self.switches, view)

    def group(self, node: ir.Node, view: Container[ir.Node] | None = None) -> Group | None:
        if not any(map(quantization.dq_of, node.inputs)):
            return None
        found = self.match(node, view)
        return found if isinstance(found, Group) else None

    def groups(self, graph: ir.Graph, view: Container[ir.Node] | None = None) -> list[Group]:
        """In topological order, those inside subgraphs included."""
        members = (node for node in nodes.walk(graph) if view is None or node in view)
        return [group for node in members if (group := self.group(node, view)) is not None]


def tolerant() -> SelectorManager:
    """Finds the groups that a runtime sees once it has given each use of a DQ its own."""
    return SelectorManager(switches=Switches(allow_shared_dq=True, matmul_to_float=True))
