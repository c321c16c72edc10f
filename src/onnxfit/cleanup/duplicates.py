"""Equal weights and equal computations."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tags, tensors, values
from onnxfit.ops import families
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection

_SAMPLE = "sample"
_DIGEST = "whole"
_SAMPLE_ELEMENTS = 256


class MergeDuplicates(Optimizer):
    """Stores equal weights once and computes equal nodes once.

    Each graph is taken alone, since a Loop's body runs faster on weights of its own. DQs stay
    apart, since a QDQ group needs its own.
    """

    name = "duplicates"

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        for current in nodes.graphs(graph):
            for copy, first in _equal_weights(current):
                yield Selection((), partial(_redirect, copy=copy, first=first))
            seen: dict[Hashable, ir.Node] = {}
            for node in list(current):
                if node.graph is None or (key := _signature(node)) is None:
                    continue
                original = seen.setdefault(key, node)
                if original.graph is None:
                    seen[key] = node
                elif original is not node and not any(value.is_graph_output() for value in node.outputs):
                    yield Selection.replacing(node, partial(_outputs_of, original))


def _redirect(editor: Editor, copy: ir.Value, first: ir.Value) -> None:
    editor.replace(copy, first)


def _outputs_of(node: ir.Node, _: Editor) -> list[ir.Value]:
    return list(node.outputs)


def _equal_weights(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Narrows by type and shape, then by a sample, so that few large weights are read whole."""
    candidates = [
        value
        for value in graph.initializers.values()
        if values.is_constant(value) and values.dtype(value) is not ir.DataType.STRING and not value.is_graph_output()
    ]
    groups = [candidates]
    for key in (
        lambda v: (values.dtype(v), values.dims(v)),
        partial(_digest, _SAMPLE),
        partial(_digest, _DIGEST),
    ):
        refined = []
        for group in groups:
            by_key = defaultdict(list)
            for value in group:
                by_key[key(value)].append(value)
            refined += [members for members in by_key.values() if len(members) > 1]
        groups = refined
    for first, *copies in groups:
        for copy in copies:
            yield copy, first


def _digest(kind: str, value: ir.Value) -> bytes:
    cache = values.reading(value).digests
    if kind not in cache:
        held = np.asarray(values.array(value))
        if held.nbytes <= tensors.SMALL_BYTES:
            cache[_SAMPLE] = cache[_DIGEST] = held.tobytes()
        else:
            data = held.flat[:_SAMPLE_ELEMENTS] if kind == _SAMPLE else np.ascontiguousarray(held).reshape(-1)
            cache[kind] = hashlib.sha256(data.view(np.uint8).data).digest()
    return cache[kind]


def _signature(node: ir.Node) -> Hashable | None:
    if nodes.op(node) in families.DEQUANTIZE or nodes.bodies(node) or not families.is_pure(node):
        return None
    attributes = []
    for name, attr in sorted(node.attributes.data.items()):
        if attr.type is ir.AttributeType.TENSOR and attr.value.dtype is not ir.DataType.STRING:
            attributes.append((name, repr((attr.value.dtype, attr.value.shape, attr.value.tobytes()))))
        elif attr.type is ir.AttributeType.TENSOR:
            return None
        else:
            attributes.append((name, repr(attr.value)))  # repr tells 0.0 from -0.0
    inputs = frozenset(node.inputs) if nodes.op(node) in families.COMMUTATIVE else tuple(node.inputs)
    written = tuple(bool(value.name) for value in node.outputs)
    return nodes.op(node), inputs, tuple(attributes), written, frozenset(tags.part(node).items())
