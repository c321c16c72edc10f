"""Matrix products, in all their spellings."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops.index_map import Combiner, IndexMap, Label, Labels, entire, numbered
from onnxfit.ops.maps.reading import NOT_SCALAR, Describe, count_attribute, input_dims, input_type
from onnxfit.ops.misfit import MisfitError

ROWS = "m"
DEPTH = "k"
COLUMNS = "n"
_ELLIPSIS = "..."
_QGEMM_RESULT_ZERO_POINT = 8


def _matmul(node: ir.Node, right: int = 1) -> IndexMap | None:
    """`right` is the position of the second factor."""
    a = input_dims(node, 0, NOT_SCALAR)
    b = input_dims(node, right, NOT_SCALAR)
    if a is None or b is None:
        return None
    rows: Labels = (ROWS,) if len(a) > 1 else ()
    columns: Labels = (COLUMNS,) if len(b) > 1 else ()
    batch = numbered(max(len(a), len(b)) - 2)
    is_layer = len(b) <= 2  # every axis but the last is then one more batch of rows
    return IndexMap(
        inputs={0: (*(batch if rows else ()), *rows, DEPTH), right: (*(() if is_layer else batch), DEPTH, *columns)},
        outputs=[(*batch, *rows, *columns)],
        whole={DEPTH: Combiner.SUM},
        pinned={DEPTH, COLUMNS} if is_layer else {ROWS, DEPTH, COLUMNS},
        becomes={DEPTH: COLUMNS},
        lengths={DEPTH: a[-1]},
        products=[(*batch, *rows, DEPTH, *columns)],
    )


def _quantized_matmul(
    node: ir.Node, right: int, of_rows: Sequence[int], of_columns: Sequence[int], result: int | ir.DataType
) -> IndexMap | None:
    """Scales, zero points and biases are at `of_rows` and `of_columns`. `result` is a type, or the input with it."""
    if (plain := _matmul(node, right)) is None:
        return None
    types = {0: result if isinstance(result, ir.DataType) else input_type(node, result)}
    single = [values.dims(value) in ((), (1,)) for i in of_rows if (value := nodes.operand(node, i)) is not None]
    vectors = [values.rank(value) in (0, 1) for i in of_columns if (value := nodes.operand(node, i)) is not None]
    if all(single) and all(vectors):
        return replace(plain, whole=entire(DEPTH, COLUMNS), types=types)
    return replace(plain, whole=entire(*plain.products[0]), pinned=plain.products[0], types=types)


def _dynamically_quantized_matmul(node: ir.Node) -> IndexMap | None:
    """It takes the range of all of its input first."""
    plain = _matmul(node)
    return None if plain is None else replace(plain, whole=entire(*plain.products[0]))


def _packed_matmul(node: ir.Node) -> IndexMap | None:
    """The weight is packed to a few bits, so attributes state its size."""
    if (a := input_dims(node, 0, NOT_SCALAR)) is None:
        return None
    rows = numbered(len(a) - 1)
    return IndexMap(
        inputs={0: (*rows, DEPTH)},
        outputs=[(*rows, COLUMNS)],
        whole=entire(DEPTH, COLUMNS),
        pinned={DEPTH, COLUMNS},
        becomes={DEPTH: COLUMNS},
        lengths={DEPTH: count_attribute(node, "K"), COLUMNS: count_attribute(node, "N")},
        products=[(*rows, DEPTH, COLUMNS)],
    )


def _turned(node: ir.Node, flag: str, labels: Labels) -> Labels:
    return (*labels[:-2], labels[-1], labels[-2]) if nodes.attribute(node, flag) and len(labels) > 1 else labels


def _gemm(node: ir.Node, right: int = 1, bias: int = 2) -> IndexMap:
    a = input_dims(node, 0, [2])
    input_dims(node, right, [2])
    left = _turned(node, "transA", (ROWS, DEPTH))
    return IndexMap(
        inputs={0: left, right: _turned(node, "transB", (DEPTH, COLUMNS)), bias: (ROWS, COLUMNS)},
        outputs=[(ROWS, COLUMNS)],
        whole={DEPTH: Combiner.SUM},
        pinned={ROWS, DEPTH, COLUMNS},
        becomes={DEPTH: COLUMNS},
        lengths={DEPTH: None if a is None else a[left.index(DEPTH)]},
        products=[(ROWS, DEPTH, COLUMNS)],
    )


def _fused_gemm(node: ir.Node) -> IndexMap:
    return replace(_gemm(node), whole=entire(DEPTH))


def _quantized_gemm(node: ir.Node) -> IndexMap:
    zero_point = nodes.operand(node, _QGEMM_RESULT_ZERO_POINT)
    kind = ir.DataType.FLOAT if zero_point is None else values.dtype(zero_point)
    return replace(_gemm(node, right=3, bias=6), whole=entire(DEPTH, COLUMNS), types={0: kind})


def _fused_matmul(node: ir.Node) -> IndexMap | None:
    plain = _matmul(node)
    if plain is None or nodes.attribute(node, "transBatchA") or nodes.attribute(node, "transBatchB"):
        return None
    a = input_dims(node)
    if a is None or len(a) < 2:
        return None
    inputs = {0: _turned(node, "transA", plain.inputs[0]), 1: _turned(node, "transB", plain.inputs[1])}
    depth = a[-2] if nodes.attribute(node, "transA") else a[-1]
    return replace(plain, inputs=inputs, pinned={ROWS, DEPTH, COLUMNS}, lengths={DEPTH: depth})


def _einsum(node: ir.Node) -> IndexMap | None:
    left, arrow, right = "".join(nodes.attribute(node, "equation", "").split()).partition("->")
    terms = left.split(",")
    operands = [input_dims(node, index) for index in range(len(terms))]
    ranks = [len(known) for known in operands if known is not None]
    if len(ranks) < len(terms):
        return None
    if not arrow:
        once = sorted(letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())
        right = _ELLIPSIS + "".join(once)
    spare = [rank - len(term.replace(_ELLIPSIS, "")) for term, rank in zip(terms, ranks)]
    if len(terms) != len(node.inputs) or any(n < 0 or (n and _ELLIPSIS not in t) for t, n in zip(terms, spare)):
        raise MisfitError("the equation does not fit the inputs")
    batch = numbered(max(spare))
    inputs = [_subscripts(term, batch[len(batch) - count :]) for term, count in zip(terms, spare)]
    output = _subscripts(right, batch)
    every = tuple(dict.fromkeys(label for labels in inputs for label in labels))
    diagonal = [label for labels in inputs for label in labels if labels.count(label) > 1]
    shared = set(output).intersection(*inputs)
    return IndexMap(
        inputs=dict(enumerate(inputs)),
        outputs=[output],
        whole={**{label: Combiner.SUM for label in every if label not in output}, **entire(*diagonal)},
        # Any order could be spelled, but a runtime would then make the Transposes itself.
        pinned={*every} - shared | {*diagonal},
        products=[every] if len(inputs) > 1 else [],
        respell=_equation,
    )


def _subscripts(term: str, batch: Labels) -> Labels:
    before, ellipsis, after = term.partition(_ELLIPSIS)
    return (*before, *(batch if ellipsis else ()), *after)


def _equation(moved: IndexMap) -> Mapping[str, object] | None:
    tensors = [*moved.inputs.values(), *moved.outputs]
    every = dict.fromkeys(label for labels in tensors for label in labels)
    if len(every) > len(string.ascii_lowercase):
        return None
    letters: dict[Label, str] = dict(zip(every, string.ascii_lowercase))
    *terms, result = ("".join(map(letters.__getitem__, labels)) for labels in tensors)
    return {"equation": f"{','.join(terms)}->{result}"}


def _recurrent(node: ir.Node) -> IndexMap | None:
    """LSTM, GRU and RNN. Each step needs all the steps before it."""
    if any(input_dims(node, index, [3]) is None for index in range(3)):
        return None
    steps: Labels = ("steps", "batch")
    state: Labels = ("directions", "batch", "hidden")
    sequence: Labels = ("steps", *state)
    if nodes.attribute(node, "layout"):
        steps = steps[::-1]
        state = ("batch", "directions", "hidden")
        sequence = ("batch", "steps", "directions", "hidden")
    weights = {1: ("directions", "gates", "features"), 2: ("directions", "gates", "hidden")}
    return IndexMap(
        inputs={0: (*steps, "features"), **weights, 4: ("batch",), 5: state, 6: state},
        outputs=[sequence, state, state][: len(node.outputs)],
        whole=entire("steps", "directions", "hidden", "features", "gates"),
        pinned={*sequence, "features", "gates"},
        products=[(*steps, *labels) for labels in weights.values()],
    )


MAPS: dict[str, Describe] = {
    "MatMul": _matmul,
    "MatMulInteger": partial(_quantized_matmul, right=1, of_rows=[2], of_columns=[3], result=ir.DataType.INT32),
    "QLinearMatMul": partial(_quantized_matmul, right=3, of_rows=[1, 2, 6, 7], of_columns=[4, 5], result=7),
    "Gemm": _gemm,
    "Einsum": _einsum,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    "com.microsoft:MatMulIntegerToFloat": partial(
        _quantized_matmul, right=1, of_rows=[2, 4], of_columns=[3, 5, 6], result=2
    ),
    "com.microsoft:MatMulNBits": _packed_matmul,
    "com.microsoft:FusedMatMul": _fused_matmul,
    "com.microsoft:QGemm": _quantized_gemm,
    "com.microsoft:FusedGemm": _fused_gemm,
    "com.microsoft:DynamicQuantizeMatMul": _dynamically_quantized_matmul,
}
