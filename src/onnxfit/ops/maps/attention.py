"""Attention, and the rotary embedding that goes before it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops.index_map import IndexMap, Label, Labels, entire
from onnxfit.ops.maps.reading import Describe, count_attribute, input_dims, input_type

BATCH = "batch"
HEADS = "heads"
QUERIES = "queries"
KEYS = "keys"
_KEY_HEADS = "key heads"
_KEY_WIDTH = "key width"
_VALUE_WIDTH = "value width"
_RESULT = "heads and value width"
_SCORES = (BATCH, HEADS, QUERIES, KEYS)
CACHES = [(BATCH, _KEY_HEADS, KEYS, _KEY_WIDTH), (BATCH, _KEY_HEADS, KEYS, _VALUE_WIDTH)]


# The inputs that every attention op starts with.
_QUERY = 0
_KEY = 1
_VALUE = 2
_PRESENT_VALUE = 2  # among the outputs
_RANK_WITH_HEADS = 4


class _Standard(enum.IntEnum):
    """The further inputs of Attention."""

    MASK = 3
    PAST_KEY = 4
    PAST_VALUE = 5
    KEY_LENGTHS = 6


class _MultiHead(enum.IntEnum):
    """The further inputs of MultiHeadAttention."""

    PADDING_MASK = 4
    SCORE_BIAS = 5
    PAST_KEY = 6
    PAST_VALUE = 7
    PAST_LENGTH = 8


class _Grouped(enum.IntEnum):
    """The further inputs of GroupQueryAttention that start with the batch."""

    PAST_KEY = 3
    PAST_VALUE = 4
    KEY_LENGTHS = 5
    POSITIONS = 9
    SCORE_BIAS = 10


@dataclass(frozen=True)
class _Sizes:
    """`keys` counts the cached ones too."""

    heads: Dim
    key_heads: Dim
    keys: Dim | None
    key_width: Dim
    value_width: Dim


def _attention(node: ir.Node, sizes: _Sizes, operands: Mapping[int, Labels], *, causal: bool) -> IndexMap:
    """`operands` are the inputs besides the query that run along the batch or the queries."""
    query = values.known_dims(node.inputs[_QUERY])
    has_head_axis = len(query) == _RANK_WITH_HEADS
    labels: Labels = (BATCH, HEADS, QUERIES, _KEY_WIDTH) if has_head_axis else (BATCH, QUERIES, "query width")
    result: Labels = (BATCH, HEADS, QUERIES, _VALUE_WIDTH) if has_head_axis else (BATCH, QUERIES, _RESULT)
    inputs = {0: labels, **operands}
    outputs = [result, *CACHES, _SCORES][: len(node.outputs)]
    every = {label for tensor in (*inputs.values(), *outputs) for label in tensor}
    free = {BATCH} if causal or len(nodes.results(node)) > 1 else {BATCH, QUERIES}
    return IndexMap(
        inputs=inputs,
        outputs=outputs,
        whole=entire(*(every - free)),
        pinned=every,
        lengths={
            BATCH: query[0],
            QUERIES: query[labels.index(QUERIES)],
            HEADS: sizes.heads,
            KEYS: sizes.keys,
            _KEY_HEADS: sizes.key_heads,
            _KEY_WIDTH: sizes.key_width,
            _VALUE_WIDTH: sizes.value_width,
            _RESULT: sizes.heads * sizes.value_width,
        },
        products=[(*_SCORES, _KEY_WIDTH), (*_SCORES, _VALUE_WIDTH)],
        types={_PRESENT_VALUE: input_type(node, _VALUE) or input_type(node, _QUERY)},
    )


def _batched(node: ir.Node, *positions: int) -> dict[int, Labels] | None:
    """Labels for the inputs that start with the batch, of those that are present."""
    found: dict[int, Labels] = {}
    for index in positions:
        if (value := nodes.operand(node, index)) is not None:
            if (rank := values.rank(value)) is None:
                return None
            found[index] = (BATCH, *(f"{index}:{axis}" for axis in range(1, rank)))
    return found


def _with_cache(node: ir.Node, index: int, new: Dim) -> Dim | None:
    if nodes.operand(node, index) is None:
        return new
    cache = input_dims(node, index, [4])
    return None if cache is None else cache[2] + new


def _head_width(known: Dims, heads: Dim) -> Dim:
    return known[-1] if len(known) == _RANK_WITH_HEADS else known[-1] // heads


def _standard(node: ir.Node) -> IndexMap | None:
    query = input_dims(node, _QUERY, [3, 4])
    key = input_dims(node, _KEY, [3, 4])
    value = input_dims(node, _VALUE, [3, 4])
    operands = _batched(node, _KEY, _VALUE, _Standard.PAST_KEY, _Standard.PAST_VALUE, _Standard.KEY_LENGTHS)
    if query is None or key is None or value is None or operands is None:
        return None
    heads = query[1] if len(query) == _RANK_WITH_HEADS else count_attribute(node, "q_num_heads")
    key_heads = key[1] if len(key) == _RANK_WITH_HEADS else count_attribute(node, "kv_num_heads")
    keys = _with_cache(node, _Standard.PAST_KEY, key[-2])
    sizes = _Sizes(heads, key_heads, keys, _head_width(query, heads), _head_width(value, key_heads))
    windowed = any(nodes.attribute(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    causal = bool(nodes.attribute(node, "is_causal")) or windowed
    return _attention(node, sizes, {**operands, _Standard.MASK: _SCORES}, causal=causal)


def _multi_head(node: ir.Node) -> IndexMap | None:
    """Without packed inputs, a shared cache buffer, or a mask in one of its special encodings."""
    if nodes.operand(node, _VALUE) is None or nodes.operand(node, _MultiHead.PAST_LENGTH) is not None:
        return None
    query = input_dims(node, _QUERY, [3])
    key = input_dims(node, _KEY, [3, 4])
    value = input_dims(node, _VALUE, [3, 4])
    operands = _batched(node, _KEY, _VALUE, _MultiHead.PADDING_MASK, _MultiHead.PAST_KEY, _MultiHead.PAST_VALUE)
    if query is None or key is None or value is None or operands is None:
        return None
    if _MultiHead.PADDING_MASK in operands and len(operands[_MultiHead.PADDING_MASK]) != 2:
        return None
    heads = count_attribute(node, "num_heads")
    keys = _with_cache(node, _MultiHead.PAST_KEY, key[-2])
    sizes = _Sizes(heads, heads, keys, _head_width(query, heads), _head_width(value, heads))
    causal = bool(nodes.attribute(node, "unidirectional"))
    return _attention(node, sizes, {**operands, _MultiHead.SCORE_BIAS: _SCORES}, causal=causal)


def _grouped_query(node: ir.Node) -> IndexMap | None:
    query = input_dims(node, _QUERY, [3])
    operands = _batched(node, _KEY, _VALUE, *_Grouped)
    if query is None or operands is None or nodes.attribute(node, "kv_cache_bit_width"):
        return None
    heads = count_attribute(node, "num_heads")
    key_heads = count_attribute(node, "kv_num_heads")
    is_packed = nodes.operand(node, _KEY) is None
    width = query[-1] // (heads + 2 * key_heads if is_packed else heads)
    keys = _with_cache(node, _Grouped.PAST_KEY, query[1])
    described = _attention(node, _Sizes(heads, key_heads, keys, width, width), operands, causal=True)
    # A cache may be a buffer that is longer than what it holds, so its length comes from the data.
    stored: Label = "stored keys"
    outputs = [tuple(stored if label == KEYS else label for label in labels) for labels in described.outputs]
    return IndexMap(
        described.inputs,
        outputs,
        entire(BATCH, stored, *described.whole),
        pinned={stored, *described.pinned},
        lengths={**described.lengths, stored: None},
        products=described.products,
    )


def scores(node: ir.Node, described: IndexMap) -> Dims | None:
    """The dims of the scores of an attention op: batch, heads, queries and keys."""
    lengths = tuple(length for label in _SCORES if (length := described.length(node, label)) is not None)
    return lengths if len(lengths) == len(_SCORES) else None


def _rotary(node: ir.Node, positions: int, tables: tuple[int, int]) -> IndexMap | None:
    """The angles are looked up by `positions` in two tables, or else the tables have a row for each token."""
    if (x := input_dims(node, 0, [3, 4])) is None:
        return None
    labels: Labels = (BATCH, HEADS, QUERIES, "width") if len(x) == _RANK_WITH_HEADS else (BATCH, QUERIES, "width")
    inputs = {0: labels}
    whole = entire("width", "angles")
    if nodes.operand(node, positions) is None:
        inputs.update(dict.fromkeys(tables, (BATCH, QUERIES, "angles")))
    elif values.rank(node.inputs[positions]) == 2:
        inputs[positions] = (BATCH, QUERIES)
    else:  # only the first position is given
        whole.update(entire(BATCH, QUERIES))
    return IndexMap(inputs, [labels], whole, pinned=labels, lengths=dict(zip(labels, x)))


MAPS: dict[str, Describe] = {
    "Attention": _standard,
    "RotaryEmbedding": lambda node: _rotary(node, positions=3, tables=(1, 2)),
    "com.microsoft:GroupQueryAttention": _grouped_query,
    "com.microsoft:MultiHeadAttention": _multi_head,
    "com.microsoft:RotaryEmbedding": lambda node: _rotary(node, positions=1, tables=(2, 3)),
}
