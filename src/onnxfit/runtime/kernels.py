"""The element types that ONNX Runtime's CPU provider has kernels for, from its own registry."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state

from onnxfit.graph import normalize
from onnxfit.ops import signatures
from onnxfit.ops.signatures import Binding

# Where an op has no float16 kernel, the runtime puts Casts around its float one.
_WIDENED = {"tensor(float16)": "tensor(float)"}


class _Kernel(NamedTuple):
    versions: range
    types: Mapping[str, list[str]]

    def takes(self, bindings: list[Binding]) -> bool:
        return all(binding.type in self.types.get(binding.parameter, [binding.type]) for binding in bindings)


def missing_kernel(node: ir.Node) -> str | None:
    """Says so if the op has kernels, and none for the node's types. An op with none at all may be expanded."""
    return _missing(node.op_type, node.version, tuple(signatures.bindings(node))) if node.version else None


@functools.lru_cache(maxsize=4096)
def _missing(op_type: str, opset: int, bindings: tuple[Binding, ...]) -> str | None:
    if (schema := normalize.schema(op_type, opset)) is None:
        return None
    kernels = [kernel for kernel in _registry().get(op_type, ()) if schema.since_version in kernel.versions]
    widened = [Binding(binding.parameter, _WIDENED.get(binding.type, binding.type)) for binding in bindings]
    if not kernels or any(kernel.takes(list(bindings)) or kernel.takes(widened) for kernel in kernels):
        return None
    types = " and ".join(dict.fromkeys(binding.type for binding in bindings))
    return f"ONNX Runtime has no {op_type} for {types} at opset {opset}"


@functools.cache
def _registry() -> Mapping[str, list[_Kernel]]:
    by_op = defaultdict(list)
    for entry in onnxruntime_pybind11_state.get_all_opkernel_def():
        if entry.provider == "CPUExecutionProvider" and not entry.domain:
            first, last = entry.version_range
            by_op[entry.op_name].append(_Kernel(range(first, last + 1), entry.type_constraints))
    return by_op
