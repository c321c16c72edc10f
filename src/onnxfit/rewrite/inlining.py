"""Inlines a model's local functions. onnx-ir does that outside the journal, so it cannot be undone."""

from __future__ import annotations

from onnxfit.graph import nodes, normalize
from onnxfit.rewrite.editor import Editor


def inline_functions(editor: Editor) -> None:
    from onnx_ir.passes.common import InlinePass

    model = editor.model
    own_domains = {function.domain for function in model.functions.values()}
    InlinePass()(model)
    model.functions.clear()
    members = list(nodes.walk(model.graph))
    for domain in own_domains - {node.domain for node in members} - {""}:
        model.opset_imports.pop(domain, None)
    editor.inlined_nodes = len(members)
    normalize.normalize(model)
    editor.restart()
