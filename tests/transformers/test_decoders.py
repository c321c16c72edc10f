"""A language model with a cache gives the same results in every kind of call, with less copied and stored."""

import re

import numpy as np
import onnx
import pytest
from support.attention import GUARD, optimized
from support.models import declined, fit, ops, parse, run

import onnxfit

TABLE = np.random.default_rng(1).standard_normal((40, 16)).astype(np.float32)
WEIGHTS = {
    "table": TABLE,
    "head": TABLE.T.copy(),
    **dict.fromkeys(("wq", "wo"), TABLE[:16] / 4),
    "wk": TABLE[16:32, :8] / 4,
    "wv": TABLE[16:32, 8:] / 4,
    "queries": [0, 0, 4, 4],
    "keys": [0, 0, 2, 4],
    "joined": [0, 0, 16],
    "groups": [2, 2],
    **{name: [number] for number, name in enumerate(("start", "one", "two", "three", "four"))},
    "zero": 0.0,
    "minus_infinity": -np.inf,
}

COPIES = """{n}b = Shape<end=1>({n}) {n}t = Shape<start=2, end=3>({n}) {n}u = Unsqueeze({n}, $two)
    {n}wide = Concat<axis=0>({n}b, $groups, {n}t, $four) {n}flat = Concat<axis=0>({n}b, $four, {n}t, $four)
    {n}e = Expand({n}u, {n}wide) {n}r = Reshape<allowzero=1>({n}e, {n}flat)"""
LAYER = f"""
    q0 = MatMul(x, $wq) q1 = Reshape(q0, $queries) q2 = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, $wk) k1 = Reshape(k0, $keys) k2 = Transpose<perm=[0,2,1,3]>(k1) key = Concat<axis=2>(oldkey, k2)
    v0 = MatMul(x, $wv) v1 = Reshape(v0, $keys) v2 = Transpose<perm=[0,2,1,3]>(v1) value = Concat<axis=2>(oldvalue, v2)
    {COPIES.format(n="key")} {COPIES.format(n="value")}
    count = Shape<start=2, end=3>(keyr) own = Slice(mask, $start, count, $three)
    bias = Where(own, $zero, $minus_infinity)
    kt = Transpose<perm=[0,1,3,2]>(keyr) s = MatMul(q2, kt) m = Add(s, bias) p = Softmax(m) {GUARD}
    o = MatMul(w, valuer) o1 = Transpose<perm=[0,2,1,3]>(o) o2 = Reshape(o1, $joined) o3 = MatMul(o2, $wo)
    y = Add(x, o3)"""


def decoder(opset=18, **changed):
    """Two layers, as optimum exports Llama's, but for the norms and the rotary embeddings."""
    caches = ", ".join(f"float[b,2,u,4] oldkey{n}, float[b,2,u,4] oldvalue{n}" for n in range(2))
    results = ", ".join(f"float[b,2,v,4] key{n}, float[b,2,v,4] value{n}" for n in range(2))
    text = f"g(int64[b,t] ids, bool[b,1,t,v] mask, {caches}) => (float[b,t,40] logits, {results}) {{ x0 = Gather($table, ids)"
    for n in range(2):
        local = r"(?<![$\w])(?!mask\b|\w+=)([a-z]\w*)"
        layer = re.sub(local, rf"\g<1>_{n}", LAYER).replace(f" y_{n} =", f" x{n + 1} =")
        text += re.sub(rf"\b(x|(?:old)?(?:key|value))_{n}\b", rf"\g<1>{n}", layer)
    return parse(text + " logits = MatMul(x2, $head) }", opset, **{**WEIGHTS, **changed})


def call(batch, past, new, padding=0, shorter=0):
    """The last sample is padded on the left. The second layer's cache is `shorter` than the first's."""
    rng = np.random.default_rng(0)
    mask = np.tile(np.tri(new, past + new, past, bool), (batch, 1, 1, 1))
    mask[-1:, ..., :padding] = False
    lengths = (past, past - shorter)
    caches = {f"old{kind}{n}": (batch, 2, lengths[n], 4) for kind in ("key", "value") for n in range(2)}
    feeds = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in caches.items()}
    return {"ids": rng.integers(0, 40, (batch, new)), "mask": mask, **feeds}


def spoiled(*names):
    feeds = call(2, 3, 2, 4)
    for name in names:
        feeds[name][:, 0, 1, 1] = np.nan
    return feeds


CALLS = [call(1, 0, 1), call(1, 0, 7), call(1, 5, 1), call(2, 0, 5, 3), call(2, 2, 2, 1), call(2, 5, 3, 2, shorter=2)]


@pytest.fixture(scope="module")
def fitted():
    odd = [spoiled("oldkey1"), spoiled("oldvalue1"), spoiled("oldkey1", "oldvalue1")]
    return optimized(decoder(), [*CALLS, *odd], target="cpu")


def test_keys_are_not_copied_although_their_shape_is_read(fitted):
    assert "Expand" not in ops(fitted)


def test_the_mask_is_made_once_and_the_guards_read_results(fitted):
    writers = {node.output[0]: node.op_type for node in fitted.model.graph.node}
    assert ops(fitted).count("Where") == 3
    assert [writers[node.input[0]] for node in fitted.model.graph.node if node.op_type == "IsNaN"] == ["MatMul"] * 2


def test_no_shapes_are_declared_that_would_make_a_session_hold_buffers(fitted):
    assert not fitted.model.graph.value_info
    pinned = {name: array.shape for name, array in call(1, 5, 1).items()}
    assert onnxfit.optimize(decoder(), input_shape=pinned, verify=False).model.graph.value_info


def test_a_tied_table_is_no_transpose_that_is_left(fitted):
    assert not [left for left in fitted.report.transposes if left.pinned_above.startswith("weight")]


def tables(result):
    return sum(40 in weight.dims for weight in result.model.graph.initializer)


def test_a_tied_table_is_stored_once(fitted):
    assert tables(fitted) == 1


TIED = "g(int64[b,t] ids) => (float[b,t,40] y) { x = Gather($table, ids) y = MatMul(x, $head) }"


def test_a_tied_table_takes_empty_calls():
    calls = [{"ids": np.zeros(shape, np.int64)} for shape in ((0, 3), (2, 0), (2, 2))]
    assert tables(optimized(parse(TIED, **WEIGHTS), calls, target="cpu")) == 1


def test_a_head_that_differs_in_one_weight_is_kept():
    head = TABLE.T.copy()
    head[-1, -1] += 1e-3
    assert tables(onnxfit.optimize(parse(TIED, table=TABLE, head=head), target="cpu", verify=False)) == 2


def test_a_small_table_beside_large_weights_stays_twice_and_says_why():
    text = TIED.replace("y = MatMul(x,", "w = MatMul(x, $up) r = Relu(w) n = MatMul(r, $down) y = MatMul(n,")
    result = onnxfit.optimize(parse(text, up=(16, 2000), down=(2000, 16), **WEIGHTS), target="cpu", verify=False)
    assert tables(result) == 2
    assert "too small a share" in declined(result, "tie-embeddings")


def test_nothing_copies_the_logits_of_a_tied_head(fitted):
    assert [node.op_type for node in fitted.model.graph.node if "logits" in node.output] == ["MatMul"]


SHAPES = {"axis": [2], "times": [1, 1, 3, 1, 1], "flat": [1, 6, 5, 4], "each": [0, 0, 0, 1, 1, 1], "turns": [0, 1] * 3}
SHAPES |= {"inner": [3], "late": [1, 5, 2, 3, 4], "by_token": [1, 5, 6, 4], "first": [0]}


def repeated(copying, outputs=""):
    text = f"""g(float[1,6,3,5] w, float[1,2,5,4] v) => (float[1,6,3,4] y {outputs}) {{ {copying} y = MatMul(w, r) }}"""
    return fit(text, weights=SHAPES, only="share-key-heads")


@pytest.mark.parametrize(
    "copying",
    [
        "u = Unsqueeze(v, $axis) e = Tile(u, $times) r = Reshape(e, $flat)",
        "u = Unsqueeze(v, $axis) e = Concat<axis=2>(u, u, u) r = Reshape(e, $flat)",
        "r = Gather<axis=1>(v, $each)",
        "u = Gather<axis=1>(v, $first) r = Expand(u, $flat)",
        """t = Transpose<perm=[0,2,1,3]>(v) u = Unsqueeze(t, $inner) e = Expand(u, $late) f = Reshape(e, $by_token)
        r = Transpose<perm=[0,2,1,3]>(f)""",
    ],
)
def test_every_spelling_of_the_copies_goes(copying):
    assert [record.applied for record in repeated(copying).report.passes] == [1]


def test_heads_that_take_turns_are_no_group():
    assert "Gather" in ops(repeated("r = Gather<axis=1>(v, $turns)"))


def test_copies_that_are_needed_anyway_stay_with_a_reason():
    result = repeated("r = Gather<axis=1>(v, $each)", ", float[1,6,5,4] r")
    assert "other readers" in declined(result, "share-key-heads")


def test_a_guard_on_few_fixed_scores_stays():
    text = f"g(float[2,3] s, float[3,8] v) => (float[2,8] y) {{ p = Softmax(s) {GUARD} y = MatMul(w, v) }}"
    assert "long sequences" in declined(fit(text, weights=WEIGHTS, only="move-guards"), "move-guards")


def test_masks_with_other_fills_are_not_shared():
    text = """g(bool[t,v] mask, float[u] a, float[w] b) => (float[t,?] y, float[t,?] z) {
        n = Shape(a) m = Shape(b) c = Slice(mask, $start, n, $one) d = Slice(mask, $start, m, $one)
        y = Where(c, $zero, $low) z = Where(d, $low, $zero) }"""
    assert fit(text, weights={**WEIGHTS, "low": -9.0}, only="share-masks").report.passes == []


def test_the_last_token_alone_is_computed():
    model = decoder(head=(16, 4000))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 4000
    result = onnxfit.optimize(model, target="cpu", last_token=True, data=CALLS[4])
    assert result.report.verification.status == "verified"
    assert [node.op_type for node in result.model.graph.node if "logits" in node.output] == ["MatMul"]
    onnx.checker.check_model(result.model, full_check=True)
    for feeds in CALLS:
        logits, *caches = run(model, feeds)
        for want, got in zip((logits[:, -1:], *caches), run(result.model, feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
    assert onnxfit.verify(model, result.model, data=CALLS[3]).report.status == "verified"


def test_the_last_position_is_right_beside_an_operand_that_may_be_broadcast():
    text = "g(float[1,t,16] x, float[1,u,16] p) => (float[1,t,4000] y) { s = Add(x, p) y = MatMul(s, $head) }"
    model = parse(text, head=(16, 4000))
    result = onnxfit.optimize(model, last_token=True, verify=False)
    assert ops(result) == ["Slice", "Slice", "Add", "MatMul"]
    for t, u in ((3, 3), (3, 1), (1, 3)):
        feeds = {"x": TABLE[None, :t], "p": TABLE[None, 5 : 5 + u]}
        np.testing.assert_allclose(run(result.model, feeds)[0], run(model, feeds)[0][:, -1:], atol=1e-4)


@pytest.mark.parametrize(
    ("outputs", "body", "message"),
    [
        ("float[6,4] y", "y = Flatten<axis=2>(x)", "the model has none"),
        ("float[2,3,4] y, float[2,3,4] z", "y = Neg(x) z = Abs(x)", "cannot tell which"),
    ],
)
def test_logits_that_cannot_be_found_are_an_error(outputs, body, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        onnxfit.optimize(parse(f"g(float[2,3,4] x) => ({outputs}) {{ {body} }}"), last_token=True)


def projections(second):
    text = f"""g(float[b,t,8] x) => (float[b,t,8] q, float[b,t,4] y) {{
        q = MatMul(x, $wq) k = MatMul(x, $wk) n = Neg(x) v = MatMul({second}) y = Mul(k, v) }}"""
    return fit(text, weights={"wq": (8, 8), "wk": (8, 4), "wv": (8, 4)}, only="merge-projections")


@pytest.mark.parametrize(("second", "products"), [("x, $wv", 1), ("n, $wv", 2)])
def test_layers_that_read_one_tensor_are_merged(second, products):
    assert ops(projections(second)).count("MatMul") == products


def test_merging_stores_no_weight_twice():
    assert "stored twice" in declined(projections("n, $wk"), "merge-projections")


def test_a_merged_decoder_is_cut_and_tied_in_each_branch():
    text = """g(int64[b,t] ids, bool cached) => (float[b,t,4000] logits) { logits = If(cached) <
        then_branch = a() => (float[b,t,4000] y) { x = Gather($table, ids) y = MatMul(x, $head) },
        else_branch = b() => (float[b,t,4000] z) { u = Gather($table, ids) v = Neg(u) z = MatMul(v, $head) }> }"""
    table = np.tile(TABLE, (100, 1))
    model = parse(text, table=table, head=table.T.copy())
    result = onnxfit.optimize(model, target="cpu", last_token=True, verify=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert sum(4000 in weight.dims for weight in result.model.graph.initializer) == 1
    for branch in (attribute.g for attribute in result.model.graph.node[-1].attribute):
        names = [node.op_type for node in branch.node]
        assert names.index("Slice") < names.index("MatMul")
    for cached in (True, False):
        feeds = {"ids": np.arange(6).reshape(2, 3), "cached": np.array(cached)}
        np.testing.assert_allclose(run(result.model, feeds)[0], run(model, feeds)[0][:, -1:], atol=1e-4, strict=True)


def test_a_tied_head_is_counted_as_a_weight():
    table = np.tile(TABLE, (100, 1))
    report = onnxfit.optimize(parse(TIED, table=table, head=table.T.copy()), target="cpu", verify=False).report
    assert report.after.weight_bytes == report.before.weight_bytes // 2
    assert (report.after.transposed_bytes, report.memory_after.live_peak) == (0, report.memory_before.live_peak)
