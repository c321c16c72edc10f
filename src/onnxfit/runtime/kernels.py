"""The element types that ONNX Runtime's CPU provider has kernels for, from its own registry."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfit.graph import normalize
from onnxfit.ops import signatures
from onnxfit.ops.signatures import Binding
from onnxfit.runtime import isolated
from onnxfit.runtime.base import KernelEntry, RunError

_FLOAT = "tensor(float)"
# Where an op has no float16 kernel, the runtime puts Casts around its float one.
_WIDENED = {"tensor(float16)": _FLOAT}


def missing_kernel(node: ir.Node) -> str | None:
    """Says so if the op has kernels, and none for the node's types. An op with none at all may be expanded."""
    return _missing(node.op_type, node.version, tuple(signatures.bindings(node))) if node.version else None


@functools.lru_cache(maxsize=4096)
def _missing(op_type: str, opset: int, bindings: tuple[Binding, ...]) -> str | None:
    if all(binding.type in (_FLOAT, binding.parameter) for binding in bindings):  # spares starting the runtime
        return None
    if (schema := normalize.schema(op_type, opset)) is None:
        return None
    kernels = [kernel for kernel in _registry().get(op_type, ()) if schema.since_version in kernel.versions]
    widened = [Binding(binding.parameter, _WIDENED.get(binding.type, binding.type)) for binding in bindings]
    if not kernels or any(_takes(kernel, bindings) or _takes(kernel, widened) for kernel in kernels):
        return None
    types = " and ".join(dict.fromkeys(binding.type for binding in bindings))
    return f"ONNX Runtime has no {op_type} for {types} at opset {opset}"


def _takes(kernel: KernelEntry, bindings: Sequence[Binding]) -> bool:
    return all(binding.type in kernel.types.get(binding.parameter, [binding.type]) for binding in bindings)


@functools.cache
def _registry() -> Mapping[str, list[KernelEntry]]:
    """Empty if the runtime cannot be started, so that nothing is known."""
    try:
        entries = isolated.cpu_kernels()
    except RunError:
        return {}
    by_op = defaultdict(list)
    for entry in entries:
        by_op[entry.op_type].append(entry)
    return by_op
