import numpy as np
import pytest
from support.attention import CAUSAL, GUARD, PADDING, PLAIN, SIZES, optimized, self_attention, tokens, weights
from support.models import all_nodes, declined, fit, ops, parse

FUSED = "MultiHeadAttention"
ALL_TRUE = "all = Shape(s) kept = Expand($yes, all) add = Where(kept, $zero, $lowest) m = Add(s, add)"
LONG = {"target": "cpu", "options": {"fuse-attention": {"assume_long": True}}}


def padded(fill, guard=PLAIN, **options):
    return self_attention(f"{PADDING} add = Where(kept, $zero, ${fill}) m = Add(s, add)", guard, index=0, **options)


def causal(fill, guard=PLAIN, **options):
    masking = f"{PADDING} {CAUSAL} both = And(kept, causal) add = Where(both, $zero, ${fill}) m = Add(s, add)"
    return self_attention(masking, guard, index=0, **options)


def with_number(feeds, name, number):
    changed = feeds[name].copy()
    changed.flat[-3] = number
    return {**feeds, name: changed}


NOT_FINITE = [with_number(tokens(3, 5), "x", number) for number in (np.nan, np.inf)]


def fused_node(result):
    (node,) = (node for node in all_nodes(result.model.graph) if node.op_type == FUSED)
    return node


def test_a_mask_of_zeros_its_guard_and_one_scale_go():
    result = optimized(self_attention(ALL_TRUE, GUARD, yes=[True]), SIZES + NOT_FINITE)
    assert not {"Add", "Where", "IsNaN", "Expand", FUSED} & set(ops(result))
    assert ops(result).count("Mul") <= 1


@pytest.mark.parametrize(("shift", "stays"), [(1e-9, False), (1e9, True)])
def test_a_shift_of_all_scores_goes_unless_it_rounds_them(shift, stays):
    assert ("Add" in ops(optimized(self_attention("m = Add(s, $by)", by=shift)))) is stays


@pytest.mark.parametrize(("truth", "stays"), [(True, False), (False, True)])
def test_a_where_that_keeps_every_score_goes(truth, stays):
    model = self_attention("all = Shape(s) c = Expand($truth, all) m = Where(c, s, $zero)", truth=[truth])
    assert ("Where" in ops(optimized(model, only="no-ops,simplify-attention"))) is stays


def test_a_mask_of_zeros_that_adds_samples_stays():
    model = self_attention("m = Add(s, $zeros)", zeros=np.zeros((3, 1, 1, 1), np.float32))
    assert "Add" in ops(optimized(model, [tokens(1, 4), tokens(3, 4)], target="cpu"))


def test_a_finite_mask_needs_no_guard():
    assert "IsNaN" not in ops(optimized(padded("lowest", GUARD), SIZES + NOT_FINITE))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (padded("minus_infinity", GUARD), "mask may be infinite"),
        (padded("lowest", GUARD, normalized=False), "scores may be infinite"),
        (padded("lowest", GUARD, wq=np.full((8, 8), 1e30, np.float32)), "scores may be infinite"),
        (self_attention("m0 = Add(s, $lowest) m = Add(m0, $lowest)", GUARD), "mask may be infinite"),
    ],
)
def test_a_guard_that_may_act_stays(model, reason):
    result = optimized(model, only="simplify-attention")
    assert "IsNaN" in ops(result)
    assert reason in declined(result, "simplify-attention")


def test_a_padding_mask_loses_its_row_for_each_query():
    masking = f"{PADDING} all = Shape(s) wide = Expand(kept, all) add = Where(wide, $zero, $lowest) m = Add(s, add)"
    assert "Expand" not in ops(optimized(self_attention(masking, index=0)))


@pytest.mark.parametrize(("heads", "width"), [(2, 4), (1, 8), (4, 2), (8, 1)])
def test_attention_is_fused_for_the_cpu_with_no_transpose_left(heads, width):
    result = optimized(self_attention(ALL_TRUE, GUARD, yes=[True], heads=heads, width=width), target="cpu")
    assert ops(result) == ["LayerNormalization", "MatMul", "MatMul", "MatMul", FUSED]
    assert "only ONNX Runtime runs: MultiHeadAttention" in " ".join(result.report.notes)


@pytest.mark.parametrize("guard", [PLAIN, GUARD])
@pytest.mark.parametrize("fill", ["lowest", "minus_infinity", "small"])
@pytest.mark.parametrize(("masked", "inputs"), [(padded, 3), (causal, 6)])
def test_a_row_that_is_all_masked_gives_what_it_gave(masked, inputs, fill, guard):
    long = tokens(2, 3000)  # whole blocks of keys are masked
    cases = [*SIZES, long] if masked is padded and guard is GUARD else SIZES
    result = optimized(masked(fill, guard, small=-100.0), cases, target="cpu")
    assert len(fused_node(result).input) == inputs
    assert "IsNaN" not in ops(result)


def test_only_a_padding_mask_is_fused_without_quadratic_memory():
    options = {"enable": "fuse-attention", "options": {"fuse-attention": {"quadratic": False}}}
    assert FUSED in ops(optimized(padded("lowest"), **options))
    assert FUSED not in ops(optimized(causal("lowest"), **options))


@pytest.mark.parametrize(("fill", "is_fused"), [("lowest", True), ("minus_infinity", True), ("small", False)])
def test_a_masked_fill_is_fused_only_where_adding_is_the_same(fill, is_fused):
    result = optimized(self_attention(f"{PADDING} m = Where(kept, s, ${fill})", index=0, small=-100.0), target="cpu")
    assert (FUSED in ops(result)) is is_fused


def test_a_mask_from_another_input_may_have_more_samples():
    model = self_attention("m = Add(s, mask)", inputs=", float[c,1,1,t] mask")
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "either"
    feeds = {**tokens(1, 4), "mask": np.arange(12, dtype=np.float32).reshape(3, 1, 1, 4) % 5}
    assert "more samples" in declined(optimized(model, [feeds], target="cpu"), "fuse-attention")
    shapes = {"x": (3, 4, 8), "mask": (3, 1, 1, 4)}
    assert FUSED in ops(optimized(model, [{**feeds, **tokens(3, 4)}], **LONG, input_shape=shapes))


def test_weights_that_are_an_output_stay_apart():
    model = self_attention()
    model.graph.output.add().CopyFrom(parse("g () => (float[b,2,t,t] p) {}").graph.output[0])
    assert FUSED not in ops(optimized(model, target="cpu"))


def apart(body, shapes, opset=20, result="?,?,?,?", **held):
    """Attention on inputs q, k and v, with feeds for it."""
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    return parse(f"g ({inputs}) => (float[{result}] y) {{ {body} }}", opset, **weights(**held)), feeds


@pytest.mark.parametrize(("count", "moves"), [(130, True), (3, False)])
def test_a_guard_on_unbounded_scores_moves_behind_the_product(count, moves):
    shapes = {"q": (2, 3, count, 4), "k": (2, 3, 4, count), "v": (2, 3, count, 5), "mask": (2, 1, count, count)}
    model, feeds = apart(f"s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) {GUARD} y = MatMul(w, v)", shapes)
    feeds["mask"][:, :, 1] = -np.inf
    odd = [with_number(feeds, name, number) for name in "qkv" for number in (np.nan, np.inf)]
    assert (FUSED in ops(optimized(model, [feeds, *odd], target="cpu"))) is moves


@pytest.mark.parametrize("mask", [(7,), (5, 7), (6, 5, 7), (6, 1, 7), (5, 1)])
def test_attention_on_three_axes(mask):
    shapes = {"q": (6, 5, 4), "k": (6, 4, 7), "v": (6, 7, 3), "mask": mask}
    body = "s = MatMul(q, k) d = Div(s, $root) m = Add(mask, d) p = Softmax<axis=2>(m) y = MatMul(p, v)"
    model, feeds = apart(body, shapes, 11, "?,?,?")
    assert FUSED in ops(optimized(model, [feeds], **LONG))
    assert "so few keys" in declined(optimized(model, [feeds], target="cpu"), "fuse-attention")


def test_keras_parts_the_heads_only_for_the_softmax():
    body = """s = MatMul(q, k) s1 = Reshape(s, $four) d = Mul(s1, $root) m = Add(d, mask) p = Softmax(m)
              p1 = Reshape(p, $three) y = MatMul(p1, v)"""
    shapes = {"q": (6, 5, 4), "k": (6, 4, 7), "v": (6, 7, 4), "mask": (2, 1, 5, 7)}
    model, feeds = apart(body, shapes, result="?,?,?", four=[2, 3, 5, 7], three=[6, 5, 7])
    assert FUSED in ops(optimized(model, [feeds], **LONG, only="fuse-attention"))


@pytest.mark.parametrize("count", [1, 5])
def test_a_cache_keeps_its_layout(count):
    body = """keys = Concat<axis=2>(old, k) held = Concat<axis=2>(old, v) t = Transpose<perm=[0,1,3,2]>(keys)
              s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, held)"""
    shapes = {**dict.fromkeys("qkv", (2, 3, count, 4)), "old": (2, 3, 6, 4), "mask": (2, 1, count, count + 6)}
    model, feeds = apart(body, shapes)
    result = optimized(model, [feeds], **LONG)
    writers = {node.output[0]: node.op_type for node in result.model.graph.node}
    assert [writers[name] for name in fused_node(result).input[1:3]] == ["Concat", "Concat"]


@pytest.mark.parametrize(
    ("softmax", "keys"), [("Softmax<axis=2>", (2, 3, 4, 4)), ("Softmax", (1, 3, 4, 4)), ("Softmax", (2, 1, 4, 4))]
)
def test_another_axis_or_a_broadcast_is_left(softmax, keys):
    shapes = {"q": (2, 3, 4, 4), "k": keys, "v": keys}
    model, feeds = apart(f"s = MatMul(q, k) p = {softmax}(s) y = MatMul(p, v)", shapes)
    assert FUSED not in ops(optimized(model, [feeds], target="cpu"))


@pytest.mark.parametrize(
    ("attributes", "truth", "expected"),
    [("", True, FUSED), ("<scale=0.3>", True, FUSED), ("<is_causal=1>", True, "Attention"), ("", False, "Attention")],
)
def test_the_standard_op_loses_an_idle_mask_and_is_fused(attributes, truth, expected):
    mask = np.ones((5, 7), bool)
    mask[2, 3] = truth
    shapes = {"q": (2, 3, 5, 4), "k": (2, 3, 7, 4), "v": (2, 3, 7, 6)}
    model, feeds = apart(f"y = Attention{attributes}(q, k, v, $mask)", shapes, 23, mask=mask)
    assert expected in ops(optimized(model, [feeds], target="cpu"))


def grouped(shape):
    """Six heads read two heads of keys and of values, which `shape` says how to copy."""
    text = f"""g (float[b,6,t,4] q, float[b,2,u,4] k) => (float[b,6,t,4] y) {{
        batch = Shape<end=1>({shape}) count = Shape<start=2, end=3>({shape})
        wide = Concat<axis=0>(batch, $groups, count, $four) flat = Concat<axis=0>(batch, $six, count, $four)
        k1 = Unsqueeze(k, $two) k2 = Expand(k1, wide) k3 = Reshape<allowzero=1>(k2, flat)
        k4 = Transpose<perm=[0,1,3,2]>(k3) s = MatMul(q, k4) p = Softmax(s)
        v = Neg(k) v1 = Unsqueeze(v, $two) v2 = Expand(v1, wide) v3 = Reshape<allowzero=1>(v2, flat) y = MatMul(p, v3)
    }}"""
    return parse(text, groups=[2, 3], four=[4], six=[6], two=[2])


def grouped_feeds(batch, queries, key_batch, keys):
    rng = np.random.default_rng(0)
    shapes = {"q": (batch, 6, queries, 4), "k": (key_batch, 2, keys, 4)}
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def test_grouped_heads_are_not_copied():
    sizes = [(2, 3, 2, 5), (2, 2, 2, 2), (1, 1, 1, 7), (2, 3, 1, 5), (2, 0, 2, 5), (2, 3, 2, 0), (0, 3, 0, 5)]
    result = optimized(grouped("k"), [grouped_feeds(*size) for size in sizes], target="cpu")
    assert "Expand" not in ops(result)


def test_an_expand_that_may_stretch_more_still_does():
    sizes = [(2, 3, 2, 3), (2, 3, 1, 3), (2, 3, 2, 1), (2, 0, 2, 0)]
    result = optimized(grouped("q"), [grouped_feeds(*size) for size in sizes], only="share-key-heads")
    assert [record.applied for record in result.report.passes] == [2]


def test_heads_that_are_tiled_are_no_group():
    text = "g (float[1,6,3,4] q, float[1,1,2,4,5] k) => (float[1,6,3,5] y) { a = Expand(k, $wide) b = Reshape(a, $flat) y = MatMul(q, b) }"
    assert "Expand" in ops(fit(text, weights={"wide": [1, 3, 2, 4, 5], "flat": [1, 6, 4, 5]}, target="cpu"))


HEADS = """g (float[b,t,8] x, float[b,t] other, float[b,2,u,2] old) => (float[?,?,?,?] y, float[?,?,?,?] z) {{
    lengths = Shape(other) shape = Concat<axis=0>(lengths, $open)
    y = Reshape<allowzero=1>(x, shape)
    narrow = MatMul(x, $w) k = Reshape<allowzero=1>(narrow, shape) new = Transpose<perm=[0,2,1,3]>(k)
    {use}
}}"""


@pytest.mark.parametrize(("use", "heads"), [("z = Concat<axis=2>(old, new)", 4), ("z = Neg(new)", None)])
def test_a_cache_shows_how_many_heads_there_are(use, heads):
    model = parse(HEADS.format(use=use), w=(8, 4), open=[-1, 2])
    feeds = {"x": tokens(2, 3)["x"], "other": np.ones((2, 3), np.float32), "old": np.ones((2, 2, 5, 2), np.float32)}
    cases = [feeds] if heads else [feeds, {**feeds, "other": np.ones((1, 3), np.float32)}]
    result = optimized(model, cases)
    assert ("settle-heads" in [record.name for record in result.report.passes]) is (heads is not None)
