"""Moves a model to another version of the standard operators.

`lowering` first spells out, at the present opset, what an older one cannot say. `down` and `up` then give each node
its new spelling, and `schemas` holds it against the new schema.
"""

from __future__ import annotations

from dataclasses import replace

import onnx
import onnx_ir as ir

from onnxfit.changes import folding, schemas
from onnxfit.changes.opsets import down, lowering, up
from onnxfit.changes.refusals import RefusedError
from onnxfit.cleanup.pools import SettleCeilMode
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, normalize
from onnxfit.ops import since
from onnxfit.quantities import some
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.optimizer import Context

LOWEST = 11
_OPSET_OF_ONNX_1_20 = 25


def check(version: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not LOWEST <= version <= newest:
        raise UsageError(f"the opset has to be from {LOWEST} to {newest}, the newest of onnx {onnx.__version__}")


def convert(context: Context, version: int) -> list[str]:
    """Returns a warning if empty tensors may no longer work. The context is out of date afterwards."""
    model = context.model
    present = context.opset
    if present and not normalize.understands(present):
        raise UnmetError(f"opset {present} is outside the range that onnx {onnx.__version__} and onnxfit know")
    _check_definitions(model, version)
    driver = Driver(context)
    driver.run([*folding.CONSTANTS, lowering.SpellOut(version)])
    driver.refresh()
    editor = driver.editor
    editor.opset = version
    everything = list(nodes.walk(model.graph))
    doubtful = [
        nodes.named(node) for node in everything if version < present and down.differs_when_empty(node, version)
    ]
    for node in everything:
        if node.graph is None:
            continue
        if node.op_identifier() in model.functions:
            raise RefusedError(node, "is a local function that cannot be inlined")
        if node.version:
            (down.respell if version < present else up.respell)(editor.before(node), node)
            editor.finish()
    editor.import_opset()
    for node in nodes.walk(model.graph):
        if node.version and (reason := schemas.misfit(node, version)) is not None:
            raise RefusedError(node, reason)
    _set_ir_version(model, goes_down=version < present)
    editor.restart()
    Driver(replace(context)).run([SettleCeilMode()])  # opset 22 changed how long their outputs are
    if not doubtful:
        return []
    return [f"Opset {version} has no allowzero, so {some(doubtful)} may fail on an empty tensor."]


def _check_definitions(model: ir.Model, version: int) -> None:
    """onnx 1.18 defines Attention by nodes that give the wrong shape, and no runtime of its time can show that."""
    if version >= since.ATTENTION or onnx.defs.onnx_opset_version() >= _OPSET_OF_ONNX_1_20:
        return
    for node in nodes.walk(model.graph):
        if nodes.op(node) in ("Attention", "RotaryEmbedding"):
            raise RefusedError(node, f"needs onnx 1.20 or later to be spelled out, and this is {onnx.__version__}")


def _set_ir_version(model: ir.Model, *, goes_down: bool) -> None:
    """A runtime that is too old for an opset also refuses the IR version that came with it."""
    imports = [onnx.helper.make_opsetid(domain, number) for domain, number in model.opset_imports.items()]
    needed = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    is_standard = all(node.version for node in nodes.walk(model.graph))  # other ops may use newer types
    model.ir_version = needed if goes_down and is_standard else max(needed, model.ir_version)
