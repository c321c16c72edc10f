"""Moves a model to another version of the standard operators.

`lowering` first spells out, at the present opset, what an older one cannot say. `down` and `up` then give each node
its new spelling, and `schemas` holds it against the new schema.
"""

from __future__ import annotations

from dataclasses import replace

import onnx
import onnx_ir as ir

from onnxfit.changes import folding, schemas
from onnxfit.changes.opsets import down, lowering, opset6, up
from onnxfit.changes.refusals import RefusedError
from onnxfit.cleanup.pools import SettleCeilMode
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, normalize, tensors, values
from onnxfit.ops import since
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.optimizer import Context

LOWEST = 9
_IR_WITH_SPARSE_WEIGHTS = 6
_IR_WITH_FUNCTIONS = 8
_IR_WITH_OVERLOADS = 10
_IR_FOR_TYPE = {
    **{kind: 9 for kind in ir.DataType if kind.name.startswith(("FLOAT8E4", "FLOAT8E5"))},
    **dict.fromkeys((ir.DataType.INT4, ir.DataType.UINT4), 10),
}
_OPSET_OF_ONNX_1_20 = 25


def check(version: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not LOWEST <= version <= newest:
        raise UsageError(f"the opset has to be from {LOWEST} to {newest}, the newest of onnx {onnx.__version__}")


def is_needed(model: ir.Model, version: int) -> bool:
    """Whether `convert` would change the model: its opset, or an IR version that is too new for it."""
    return normalize.default_opset(model) != version or model.ir_version > _oldest_ir_version(model)


def convert(context: Context, version: int) -> None:
    """The context is out of date afterwards."""
    model = context.model
    if context.opset == opset6.VERSION:
        opset6.raise_to_7(model)
        context = replace(context)
    if context.opset and not normalize.understands(context.opset):
        raise UnmetError(f"opset {context.opset} is outside the range that onnx {onnx.__version__} and onnxfit know")
    if version < min(context.opset, since.RANGE) and context.opset < since.INTEGER_MIN_MAX:
        _convert_nodes(context, since.INTEGER_MIN_MAX)  # expansions are written with the ops of this opset
        context = replace(context)
    if context.opset != version:
        _convert_nodes(context, version)
    model.ir_version = _oldest_ir_version(model)


def _convert_nodes(context: Context, version: int) -> None:
    model = context.model
    _check_definitions(model, version)
    driver = Driver(context)
    driver.run([*folding.CONSTANTS, lowering.SpellOut(version)])
    driver.refresh()
    editor = driver.editor
    editor.opset = version
    for node in list(nodes.walk(model.graph)):
        if node.graph is None:
            continue
        if node.op_identifier() in model.functions:
            raise RefusedError(node, "is a local function that cannot be inlined")
        if node.version:
            (down.respell if version < context.opset else up.respell)(editor.before(node), node)
            editor.finish()
    editor.import_opset()
    for node in nodes.walk(model.graph):
        if node.version and (reason := schemas.misfit(node, version)) is not None:
            raise RefusedError(node, reason)
    editor.restart()
    Driver(replace(context)).run([SettleCeilMode()])  # opset 22 changed how long their outputs are


def _check_definitions(model: ir.Model, version: int) -> None:
    """onnx 1.18 defines Attention by nodes that give the wrong shape, and no runtime of its time can show that."""
    if version >= since.ATTENTION or onnx.defs.onnx_opset_version() >= _OPSET_OF_ONNX_1_20:
        return
    for node in nodes.walk(model.graph):
        if nodes.op(node) in ("Attention", "RotaryEmbedding"):
            raise RefusedError(node, f"needs onnx 1.20 or later to be spelled out, and this is {onnx.__version__}")


def _oldest_ir_version(model: ir.Model) -> int:
    """That holds the model. A runtime that is too old for an opset also refuses the IR version that came with it."""
    imports = [onnx.helper.make_opsetid(domain, number) for domain, number in model.opset_imports.items()]
    needed = [onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)]
    needed += [_IR_WITH_OVERLOADS if function.overload else _IR_WITH_FUNCTIONS for function in model.functions.values()]
    for graph in nodes.graphs(model.graph):
        for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            if isinstance(value.const_value, tensors.SparseWeight):
                needed.append(_IR_WITH_SPARSE_WEIGHTS)
            if (kind := values.dtype(value)) is not None and kind > ir.DataType.BFLOAT16:
                needed.append(_IR_FOR_TYPE.get(kind, model.ir_version))  # ops of other domains may take it early
    return max(needed)
