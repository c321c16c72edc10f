"""What a graph demands of the dynamic lengths of its inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis, Dim, Dims, Kind
from onnxfit.ops import families, maps
from onnxfit.ops.maps import attention
from onnxfit.shapes import infer

_LARGEST_STRIDE = 512
# Where an attention op reads its past keys. The past values follow, and both are [batch, heads, tokens, width].
_PAST_KEYS = {"Attention": 4, "com.microsoft:GroupQueryAttention": 3, "com.microsoft:MultiHeadAttention": 6}
_CACHE_RANK = 4


class Equation(NamedTuple):
    axis: Axis
    length: Dim


@dataclass(frozen=True)
class Constraints:
    """`equations` are read off ops whose operands have to match. A `cache` is an axis that the graph appends to.

    `stride` is how far the graph shrinks a length, and so what the length may have to be a multiple of.
    """

    equations: list[Equation]
    caches: dict[Axis, Dim]  # with the length that is appended
    stride: int

    @staticmethod
    def of(graph: ir.Graph) -> Constraints:
        pairs = dict.fromkeys(pair for node in graph for pair in _matched(node) if 1 not in pair)
        caches: dict[Axis, Dim] = {}
        for node in nodes.walk(graph):
            if nodes.op(node) == "Concat":
                caches.update(_appended(node))
            for past, wanted in _attention_caches(node):
                pairs.update(dict.fromkeys((past[axis], wanted[axis]) for axis in (0, 1, 3)))
                if (cache := input_axis(past[2])) is not None:
                    caches[cache] = wanted[2]
        equations = dict.fromkeys(equation for first, second in pairs for equation in _solved(first - second))
        return Constraints(list(equations), caches, _stride(graph))


def input_axis(length: Dim) -> Axis | None:
    """The axis of an input, if the length is just that."""
    atom = symbolic.atom_of(length)
    return atom.axis if atom is not None and atom.kind is Kind.INPUT else None


def _solved(zero: Dim) -> Iterator[Equation]:
    """For each axis that the equation gives as a sum of other lengths."""
    for atoms, factor in symbolic.terms_of(zero):
        if len(atoms) == 1 and abs(factor) == 1:
            unknown = symbolic.symbol_of(atoms[0])
            length = unknown - zero * factor
            if (axis := input_axis(unknown)) is not None and length != 0 and symbolic.never_negative(length):
                yield Equation(axis, length)


def _matched(node: ir.Node) -> Iterator[tuple[Dim, Dim]]:
    """Lengths that are equal in any run, or else broadcast."""
    op = nodes.op(node)
    shapes = [known for value in node.inputs if (known := values.dims(value))]
    if op in families.BROADCASTING:
        for first, second in itertools.combinations(shapes[:3], 2):
            yield from zip(reversed(first), reversed(second))
    elif len(shapes) < 2 or len(shapes) != len(nodes.present(node)):
        return
    elif op == "Concat":
        joined = nodes.attribute(node, "axis", 0) % len(shapes[0])
        for first, second in itertools.pairwise(shapes):
            yield from (pair for axis, pair in enumerate(zip(first, second)) if axis != joined)
    elif op == "MatMul":
        yield shapes[0][-1], shapes[1][-2:][0]
    elif min(map(len, shapes[:2])) < 2:
        return
    elif op == "Gemm":
        left = 0 if nodes.attribute(node, "transA") else 1
        right = 1 if nodes.attribute(node, "transB") else 0
        yield shapes[0][left], shapes[1][right]


def channels(value: ir.Value) -> int | None:
    """How many a convolution that reads the value wants."""
    for reader in value.consumers():
        if nodes.op(reader) == "Conv" and reader.inputs[0] is value:
            weight = values.static_shape(nodes.operand(reader, 1))
            if weight is not None and len(weight) > 1:
                return int(weight[1] * nodes.attribute(reader, "group", 1))
    return None


def _appended(concat: ir.Node) -> dict[Axis, Dim]:
    shapes = [values.dims(value) for value in concat.inputs]
    axis = nodes.attribute(concat, "axis", 0)
    lengths = [shape[axis] for shape in shapes if shape is not None and -len(shape) <= axis < len(shape)]
    if len(shapes) != 2 or len(lengths) != 2 or (cache := input_axis(lengths[0])) is None:
        return {}
    return {cache: lengths[1]}


def _attention_caches(node: ir.Node) -> Iterator[tuple[Dims, Dims]]:
    """The dims of each cache that an attention op reads, with those of what it appends to it."""
    first = _PAST_KEYS.get(nodes.op(node))
    if first is None or not infer.is_sound(node) or (described := maps.index_map(node)) is None:
        return
    for index, (batch, heads, _, width) in enumerate(attention.CACHES, first):
        past = values.dims(nodes.operand(node, index))
        lengths = (described.length(node, label) for label in (batch, heads, attention.QUERIES, width))
        wanted = tuple(length for length in lengths if length is not None)
        if past is not None and len(past) == len(wanted) == _CACHE_RANK:
            yield past, wanted


def _stride(graph: ir.Graph) -> int:
    shrunk: dict[ir.Value, int] = {}
    for node in nodes.walk(graph):
        stride = math.lcm(*(shrunk.get(value, 1) for value in nodes.present(node)))
        own = max(1, nodes.attribute(node, "blocksize", 1), *nodes.attribute(node, "strides", ()))
        if nodes.op(node) in ("ConvTranspose", "DepthToSpace"):
            stride //= math.gcd(stride, own)
        elif nodes.op(node) in families.RESIZE:
            stride //= math.gcd(stride, 2)
        elif stride * own <= _LARGEST_STRIDE:
            stride *= own
        shrunk.update(dict.fromkeys(node.outputs, stride))
    return max((stride for stride in shrunk.values() if stride <= _LARGEST_STRIDE), default=1)
