"""Spells out what an older opset cannot say, with nodes of the present opset that it can."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxfit.changes import schemas
from onnxfit.changes.opsets import splicing
from onnxfit.changes.opsets.expansions import arithmetic, indexing, reshaping, sampling
from onnxfit.changes.opsets.expansions.features import Writer
from onnxfit.graph import nodes, normalize, values
from onnxfit.graph.dims import Symbol
from onnxfit.ops import families
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import ANY_OP, Context, Decision, NodeOptimizer, Rule, Selection
from onnxfit.rewrite.terms import Term
from onnxfit.shapes import fallback
from onnxfit.targets import decompositions

_FEATURES = (*arithmetic.FEATURES, *indexing.FEATURES, *reshaping.FEATURES, *sampling.FEATURES)


@dataclass(frozen=True)
class SpellOut(NodeOptimizer):
    """Tries an expansion, a decomposition and then the standard's definition. What is left is named later."""

    name = "opset"
    version: int = 0

    def rules(self) -> Mapping[str, Rule]:
        return {ANY_OP: self._rule}

    def _rule(self, node: ir.Node, _: Context) -> Decision:
        if nodes.opset(node) <= self.version or (write := self._writer(node)) is None:
            return None

        def apply(editor: Editor) -> None:
            new = write(Term(editor.before(node), nodes.required(node)))
            results = [new] if isinstance(new, Term) else new
            splicing.replace(editor, node, [item.value if isinstance(item, Term) else item for item in results])

        return Selection((node,), apply)

    def _writer(self, node: ir.Node) -> Writer | None:
        for feature in _FEATURES:
            is_lost = node.op_type in feature.ops and schemas.crosses(node, self.version, feature.first_opset)
            if is_lost and (write := feature.expansion(node)) is not None:
                return write
        if schemas.schema_at(node, self.version) is None:
            has_expansion = any(node.op_type in feature.ops for feature in _FEATURES)
            return None if has_expansion else _recipe(node) or _function_body(node)
        if schemas.refused_type(node, self.version) is not None and node.op_type in arithmetic.FOR_TYPES:
            return arithmetic.FOR_TYPES[node.op_type](node)
        return None


def _recipe(node: ir.Node) -> Writer | None:
    if node.op_type == "Mish":  # its definition is shorter than its recipe, and every opset has Softplus
        return None
    recipe = decompositions.RECIPES.get(node.op_type)
    if recipe is None or not recipe.applies(node) or values.dtype(node.inputs[0]) not in families.FLOATS:
        return None
    return lambda x: recipe.formula(x, node)


def _function_body(node: ir.Node) -> Writer | None:
    """The standard defines many ops in terms of others."""
    schema = normalize.schema(node.op_type, nodes.opset(node))
    if schema is None or nodes.bodies(node) or any(value.type is None for value in nodes.present(node)):
        return None
    plain = [n for n in schema.function_opset_versions if n <= nodes.opset(node)]  # type: ignore[attr-defined]
    by_types = [n for n in schema.context_dependent_function_opset_versions if n <= nodes.opset(node)]  # type: ignore[attr-defined]
    if by_types:
        symbols: dict[Symbol, str] = {}
        types = [fallback.type_proto(value, symbols).SerializeToString() for value in node.inputs]
        proto = ir.serde.serialize_node(node).SerializeToString()
        data = schema.get_context_dependent_function_with_opset_version(max(by_types), proto, types)  # type: ignore[attr-defined]
    elif plain:
        data = schema.get_function_with_opset_version(max(plain))  # type: ignore[attr-defined]
    else:
        return None
    body = onnx.FunctionProto.FromString(data)
    if not body.node or any(entry.HasField("g") for inner in body.node for entry in inner.attribute):
        return None
    stated = (entry.default_value for entry in schema.attributes.values() if entry.default_value.type)
    arguments = {**{entry.name: ir.serde.deserialize_attribute(entry) for entry in stated}, **node.attributes}
    wanted = [name for name, value in zip(body.output, node.outputs) if value.name]
    return lambda x: splicing.splice(x.editor, body.node, dict(zip(body.input, node.inputs)), wanted, arguments)
