"""Writes attention as ONNX Runtime's MultiHeadAttention.

Without a mask its CPU kernel works in blocks that fit the cache, and never holds the scores.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.transformers import guards, recognition
from onnxfit.transformers.recognition import Attention, known_dims

_FUSED = "com.microsoft:MultiHeadAttention"
_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_SWAP_LAST_TWO = (0, 1, 3, 2)
_FIRST_OPSET = 11
_FEWEST_MASKED_KEYS = 128


@dataclass(frozen=True)
class FuseAttention(Tunable, NodeOptimizer):
    """Writes attention as ONNX Runtime's com.microsoft MultiHeadAttention.

    With `quadratic` off, only where the fused op holds nothing of the size of queries times keys.
    With `assume_long`, also where it pays only for longer sequences than the shapes show.
    """

    name = "fuse-attention"
    stage = Stage.FUSION
    default = False
    variants = ({"assume_long": True}, {"quadratic": False})

    quadratic: bool = True
    assume_long: bool = False

    def rules(self) -> Mapping[str, Rule]:
        return {"MatMul": self._spelled_out, "Attention": _standard}

    def _spelled_out(self, node: ir.Node, context: Context) -> Decision:
        if (attention := recognition.ending_at(node)) is None:
            return None
        masks = attention.scores.masks
        holds_scores = not all(_is_padding(nodes.required(mask.node, mask.position)) for mask in masks)
        if holds_scores and not self.quadratic:
            return None
        if holds_scores and attention.scores.keys.graph is not node.graph:
            return Declined(attention.softmax, "its keys come from outside a body, and each step would copy them")
        if context.opset < _FIRST_OPSET or values.dtype(attention.values) is not ir.DataType.FLOAT:
            return Declined(attention.softmax, f"the fused op needs float32, and opset {_FIRST_OPSET} around it")
        if attention.scores.shape_readers:
            return _shape_from_operands(attention, context)
        if any(not mask.is_added for mask in masks):
            return guards.added_mask(attention)
        if attention.guard is not None:
            return guards.behind_product(attention, assume_long=self.assume_long)
        block = _block(attention)
        if isinstance(block, str):
            return Declined(attention.softmax, block)
        if masks and isinstance(block.keys, int) and block.keys < _FEWEST_MASKED_KEYS and not self.assume_long:
            return Declined(attention.softmax, "with a mask, the fused op is no faster for so few keys")
        return Selection.replacing(node, lambda editor: _write_spelled_out(editor, attention, block))


@dataclass(frozen=True)
class _Block:
    """The lengths of one attention."""

    batch: Dim
    heads: int
    queries: Dim
    keys: Dim
    key_width: int
    value_width: int


def _shape_from_operands(attention: Attention, context: Context) -> Decision:
    """Lets a Shape do without the scores, which will not be there."""
    scores = attention.scores
    reader = scores.shape_readers[0]
    sources = Sources([scores.query, scores.keys], context.opset)
    wanted = values.contents(reader.outputs[0])
    if wanted is None or not all(map(sources.give, wanted)):
        return Declined(attention.softmax, "the shape of its scores is read, and is not known from its operands")
    return Selection.replacing(reader, lambda editor: Lengths(editor, sources).vector(list(wanted)))


def _is_padding(mask: ir.Value) -> bool:
    """Whether all queries share one row of the mask."""
    known = values.dims(mask)
    return known is not None and known[-2:-1] in ((), (1,))


def _block(attention: Attention) -> _Block | str:
    """The fused op broadcasts nothing, so it takes only operands that provably agree."""
    scores = attention.scores
    query, keys, held = map(known_dims, (scores.query, scores.keys, attention.values))
    weights = known_dims(attention.softmax.outputs[0])
    if len(query) not in (3, 4) or len(weights) not in (len(query), 4):
        return "it has more axes than a batch and heads"
    if not query[:-2] == keys[:-2] == held[:-2]:
        return "its query, keys and values may differ in batch or heads; pin the input shapes"
    leading = weights[:-2] if len(weights) == 4 else (weights[0], 1)
    if symbolic.product(leading) != symbolic.product(query[:-2]) or weights[-2] != query[-2]:
        return "its mask may have more samples or queries than the scores; pin the input shapes"
    if len(scores.masks) > 1 or (scores.masks and keys[-1] != held[-2]):
        return "it has several masks, or its keys and values may differ in length"
    if any(values.dims(mask.node.outputs[0]) != weights for mask in scores.masks):
        return "its mask is added in another shape than the Softmax has"
    heads = leading[1]
    key_width = query[-1]
    value_width = held[-1]
    if not (isinstance(heads, int) and isinstance(key_width, int) and isinstance(value_width, int)):
        return "the number of heads or their width is not fixed"
    if 0 in (heads, key_width, value_width):
        return "it has no heads, or empty ones"
    block = _Block(leading[0], heads, query[-2], keys[-1], key_width, value_width)
    result = (*leading, block.queries, value_width)
    regroupings = [(known, (*leading, *known[-2:])) for known in (query, keys, held)]
    regroupings.append((result, known_dims(attention.output.outputs[0])))
    if len(weights) == 4 and any(a != b and build.reshape_operand(a, b) is None for a, b in regroupings):
        return "no constant shape parts its batch from its heads"
    return block


def _write_spelled_out(editor: Editor, attention: Attention, block: _Block) -> ir.Value:
    scores = attention.scores
    has_heads = values.rank(attention.softmax.outputs[0]) == 4

    def with_heads(x: ir.Value) -> ir.Value:
        if has_heads:
            return build.reshape(editor, x, (block.batch, block.heads, *known_dims(x)[-2:]))
        return build.unsqueeze(editor, x, [1])

    query = with_heads(scores.query)
    keys = build.transpose(editor, with_heads(scores.keys), _SWAP_LAST_TWO)
    operands = _Operands(query, keys, with_heads(attention.values), scores.scale)
    if not scores.masks:
        joined = _unmasked(editor, operands)
    else:
        mask = scores.masks[0].operand
        rank = len(known_dims(mask))
        added = [1] if rank == 3 and not has_heads else range(4 - rank)
        joined = _masked(
            editor, operands, build.unsqueeze(editor, mask, list(added)), block, _layer_inputs(attention.output)
        )
    if not has_heads:
        return joined
    return build.reshape(editor, _parted(editor, joined, block.heads), known_dims(attention.output.outputs[0]))


@dataclass(frozen=True)
class _Operands:
    """Each is [batch, heads, tokens, width]."""

    query: ir.Value
    keys: ir.Value
    values: ir.Value
    scale: float

    @property
    def heads(self) -> int:
        return _fixed(self.query, 1)

    @property
    def key_width(self) -> int:
        return _fixed(self.query, 3)


def _fixed(x: ir.Value, axis: int) -> int:
    """A number of heads or a width, which the rule has seen to be fixed."""
    length = known_dims(x)[axis]
    assert isinstance(length, int)
    return length


def _tokens_first(editor: Editor, x: ir.Value) -> ir.Value:
    """The clean-up cancels this against the Transpose that the exporter wrote."""
    return build.transpose(editor, x, _SWAP_HEADS_AND_TOKENS)


def _joined(editor: Editor, x: ir.Value) -> ir.Value:
    """[batch, tokens, heads, width] as [batch, tokens, heads * width]."""
    return editor.op("Reshape", x, editor.integers([0, 0, _fixed(x, 2) * _fixed(x, 3)]))


def _parted(editor: Editor, x: ir.Value, heads: int) -> ir.Value:
    """[batch, tokens, heads * width] as [batch, heads, tokens, width]."""
    parted = editor.op("Reshape", x, editor.integers([0, 0, heads, _fixed(x, 2) // heads]))
    return build.transpose(editor, parted, _SWAP_HEADS_AND_TOKENS)


def _unmasked(editor: Editor, operands: _Operands) -> ir.Value:
    inputs = [_joined(editor, _tokens_first(editor, x)) for x in (operands.query, operands.keys, operands.values)]
    return editor.op(_FUSED, *inputs, num_heads=operands.heads, scale=float(operands.scale))


def _layer_inputs(last: ir.Node) -> list[ir.Value]:
    """The graph's inputs, and those of the linear layers up to the node.

    Each length is read from the first that has it, so that all layers share one expanded mask.
    """
    assert last.graph is not None
    before = itertools.takewhile(lambda node: node is not last, last.graph)
    layers = (node for node in before if nodes.op(node) == "MatMul" and values.is_constant(node.inputs[1]))
    return [*last.graph.inputs, *map(nodes.required, layers)]


def _masked(editor: Editor, operands: _Operands, mask: ir.Value, block: _Block, earlier: list[ir.Value]) -> ir.Value:
    lengths = Lengths(editor, Sources([*earlier, operands.query, operands.keys], editor.opset))
    if _is_padding(mask) and block.queries != 1:  # one query has too few scores to pay for a copy of the keys
        return _mask_as_feature(editor, operands, mask, lengths.vector([block.batch, block.heads, 1, block.keys]))
    if known_dims(mask)[2:] != (block.queries, block.keys):
        mask = editor.op("Expand", mask, lengths.vector([block.queries, block.keys]))
    query = _joined(editor, _tokens_first(editor, operands.query))
    others = [operands.keys, operands.values]
    # A cache has its heads first already, and the op takes that too.
    if not nodes.source(operands.values, "Concat") or block.key_width != block.value_width:
        others = [_joined(editor, _tokens_first(editor, x)) for x in others]
    return editor.op(_FUSED, query, *others, None, None, mask, num_heads=block.heads, scale=float(operands.scale))


def _mask_as_feature(editor: Editor, operands: _Operands, mask: ir.Value, shape: ir.Value) -> ir.Value:
    """query . key + mask = [query, 1] . [key, mask], so the op needs no mask and holds no scores.

    The scale goes into the query, since the op would scale the mask too.
    """
    feature = build.transpose(editor, editor.op("Expand", mask, shape), (0, 3, 1, 2))
    keys = build.concat(editor, [_tokens_first(editor, operands.keys), feature], 3)
    joined = _joined(editor, _tokens_first(editor, operands.query))
    scaled = editor.op("Mul", joined, editor.constant_like(joined, operands.scale))
    parted = editor.op("Reshape", scaled, editor.integers([0, 0, operands.heads, operands.key_width]))
    query = build.pad(editor, parted, [(0, 0), (0, 0), (0, 0), (0, 1)], editor.constant_like(parted, 1))
    widened = editor.integers([0, 0, operands.heads * (operands.key_width + 1)])
    inputs = [editor.op("Reshape", x, widened) for x in (query, keys)]
    return editor.op(
        _FUSED, *inputs, _joined(editor, _tokens_first(editor, operands.values)), num_heads=operands.heads, scale=1.0
    )


def _standard(node: ir.Node, _: Context) -> Decision:
    """The standard op's kernel holds the scores, even without a mask."""
    plain = {"is_causal": 0, "softcap": 0, "left_window_size": -1, "right_window_size": -1}
    is_plain = all(nodes.attribute(node, name, wanted) == wanted for name, wanted in plain.items())
    if not is_plain or len(nodes.present(node)) > 3 or len(nodes.results(node)) > 1:
        return Declined(node, "with a mask or a cache the standard op is as fast")
    inputs = nodes.present(node)
    if any(values.dtype(x) is not ir.DataType.FLOAT or values.rank(x) != 4 for x in inputs):
        return None
    shapes: list[Dims] = [known_dims(x) for x in inputs]
    if not all(isinstance(length, int) and length for shape in shapes for length in shape[1::2]):
        return Declined(node, "the number of heads or their width is not fixed")
    if len({shape[1] for shape in shapes}) > 1:
        return Declined(node, "its queries share heads of the keys")
    scale = nodes.attribute(node, "scale", _fixed(inputs[0], 3) ** -0.5)
    operands = _Operands(inputs[0], inputs[1], inputs[2], scale)
    if not scale:  # which the fused op would read as its default
        return None
    return Selection.replacing(node, lambda editor: _parted(editor, _unmasked(editor, operands), operands.heads))
