"""Finds attention: Softmax(query x keys * scale + masks) x values, however an exporter spells it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfit.analysis import intervals
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.ops import families
from onnxfit.rewrite import patterns
from onnxfit.rewrite.matching import Op

GUARD = Op("Where", Op("IsNaN", "weights"), 0, "weights")
_MAX_STEPS = 8
_LARGEST_FACTOR = 1e12  # past this, the order of two products can matter

# Scores below this leave the most negative float32 as it is when they are added to it.
_LARGEST_SCORE = 1e30


@dataclass(frozen=True)
class Mask:
    """An Add or a Where between the product and the Softmax. `scores` is the position of the scores in its inputs."""

    node: ir.Node
    scores: int

    @property
    def is_added(self) -> bool:
        return nodes.op(self.node) == "Add"

    @property
    def operand(self) -> ir.Value:
        """What is added, or what takes the place of a score."""
        return nodes.required(self.node, (1 if self.is_added else 3) - self.scores)

    @property
    def position(self) -> int:
        """Of the input that says which scores are masked: what is added, or the condition."""
        return 1 - self.scores if self.is_added else 0


@dataclass(frozen=True)
class Scores:
    """`scale` includes the factors that the two operands had. `keys` is transposed: [..., width, keys].

    `shape_readers` are the Shape nodes that read the scores on their way, as for `mask.expand_as(scores)`.
    """

    product: ir.Node
    query: ir.Value
    keys: ir.Value
    scale: float
    masks: tuple[Mask, ...] = ()
    shape_readers: tuple[ir.Node, ...] = ()


@dataclass(frozen=True)
class Attention:
    """Nothing else reads the numbers between the two products. `guard` is the Where that turns NaN into 0."""

    scores: Scores
    softmax: ir.Node
    guard: ir.Node | None
    output: ir.Node

    @property
    def values(self) -> ir.Value:
        return nodes.required(self.output, 1)


def known_dims(value: ir.Value) -> Dims:
    """Of a tensor of an `Attention`, all of which have a known rank."""
    known = values.dims(value)
    assert known is not None
    return known


def is_softmax_of_rows(node: ir.Node) -> bool:
    rank = values.rank(node.inputs[0])
    axis = nodes.attribute(node, "axis", -1 if nodes.opset(node) >= 13 else 1)
    return nodes.op(node) == "Softmax" and rank is not None and axis in (-1, rank - 1)


def ending_at(output: ir.Node) -> Attention | None:
    """The attention whose second product is this MatMul."""
    weights = nodes.required(output)
    if (regrouping := nodes.private_source(weights, *families.RESHAPING)) is not None and _keeps_matrices(regrouping):
        weights = nodes.required(regrouping)
    guard = nodes.private_source(weights, "Where")
    guarded = None if guard is None else GUARD.match(guard)
    if guarded is not None and values.use_count(guarded["weights"]) == 2:
        softmax = nodes.source(guarded["weights"], "Softmax")
    else:
        softmax = nodes.private_source(weights, "Softmax")
    if softmax is None or softmax.graph is not output.graph or not is_softmax_of_rows(softmax):
        return None
    if (scores := _scores(nodes.required(softmax), _MAX_STEPS)) is None:
        return None
    ranks = [values.rank(value) for value in (scores.query, scores.keys, output.inputs[1], output.outputs[0])]
    if any(rank is None or rank < 2 for rank in ranks):
        return None
    return Attention(scores, softmax, guard, output)


def _keeps_matrices(reshape: ir.Node) -> bool:
    before = values.dims(reshape.inputs[0])
    after = values.dims(reshape.outputs[0])
    return before is not None and after is not None and len(before) > 1 and before[-2:] == after[-2:]


@dataclass(frozen=True)
class Scaled:
    tensor: ir.Value
    factor: float


def scaled(value: ir.Value) -> Scaled:
    """The value as a tensor times a number, which is 1 unless a Mul or a Div says otherwise."""
    node = nodes.private_source(value, "Mul", "Div")
    return Scaled(value, 1.0) if node is None else _scaling(node)


def _scaling(node: ir.Node) -> Scaled:
    if (operands := patterns.with_scalar(node)) is not None:
        tensor, number = operands
        if 1 / _LARGEST_FACTOR < abs(number) < _LARGEST_FACTOR:
            return Scaled(tensor, number if nodes.op(node) == "Mul" else 1 / number)
    return Scaled(node.outputs[0], 1.0)


def _scores(value: ir.Value, steps: int) -> Scores | None:
    node = nodes.source(value, "MatMul", "Mul", "Div", "Add", "Where", *families.RESHAPING)
    if node is None or steps == 0 or values.dtype(value) not in families.FLOATS:
        return None
    readers = value.consumers()
    shapes = [reader for reader in readers if nodes.op(reader) == "Shape"]
    if values.use_count(value) != 1 + len(shapes) or any(reader.graph is not node.graph for reader in readers):
        return None
    found = _scores_from(node, steps)
    return None if found is None else replace(found, shape_readers=(*found.shape_readers, *shapes))


def _scores_from(node: ir.Node, steps: int) -> Scores | None:
    op = nodes.op(node)
    if op == "MatMul":
        query, keys = map(scaled, nodes.present(node))
        return Scores(node, query.tensor, keys.tensor, query.factor * keys.factor)
    if op in families.RESHAPING:
        return _scores(nodes.required(node), steps - 1) if _keeps_matrices(node) else None
    if op in ("Mul", "Div"):
        step = _scaling(node)
        inner = None if step.tensor is node.outputs[0] else _scores(step.tensor, steps - 1)
        return None if inner is None or inner.masks else replace(inner, scale=inner.scale * step.factor)
    for position in (0, 1) if op == "Add" else (1, 2):
        if (inner := _scores(nodes.required(node, position), steps - 1)) is not None:
            return replace(inner, masks=(*inner.masks, Mask(node, position)))
    return None


def has_finite_scores(attention: Attention) -> bool:
    """Whether the scores are finite before they are masked, or else the result is NaN in any case.

    That holds for self-attention on a normalized tensor. Its size is bounded, and a NaN in it reaches the
    values too, where no weight can hide it.
    """
    scores = attention.scores
    width = known_dims(scores.query)[-1]
    if not isinstance(width, int) or values.dtype(scores.query) is ir.DataType.FLOAT16:
        return False
    if (query := intervals.of(scores.query)) is None or (keys := intervals.of(scores.keys)) is None:
        return False
    if not query.magnitude * keys.magnitude * width * max(abs(scores.scale), 1) < _LARGEST_SCORE:
        return False
    if not (sources := query.nan_from | keys.nan_from):
        return True
    held = intervals.of(attention.values)
    return (
        len(sources) == 1 and held is not None and held.nan_from == sources and _sees_every_token(attention, *sources)
    )


def _sees_every_token(attention: Attention, normalized: ir.Value) -> bool:
    """Whether the values have a row for each row of the tensor: for each sample, or for each sample and head."""
    weights = known_dims(attention.softmax.outputs[0])
    tokens = symbolic.product(known_dims(normalized)[:-1])
    projected = attention.values
    while (move := nodes.source(projected, "Transpose", *families.RESHAPING)) is not None:
        projected = nodes.required(move)
    if (known := values.dims(projected)) is not None and symbolic.product(known[:-1]) == tokens:
        return True
    copies = symbolic.quotient(symbolic.product(known_dims(attention.values)[:-1]), tokens)
    return isinstance(copies, int) and (len(weights) != 4 or copies == weights[1])
