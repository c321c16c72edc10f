"""A model keeps its outputs in another opset, or the node that cannot go there is named."""

import numpy as np
import onnx
import pytest
from support.models import IS_OLDEST_RUNTIME, assert_same_outputs, ops, parse, run

import onnxfit

WEIGHTS = {
    "s": (5,),
    "c": (4,),
    "one": np.int64([1]),
    "twice": np.float32([1, 1, 2, 2]),
    "half": np.float32([1, 1, 0.6, 0.6]),
    "two": np.float32([2, 2]),
    "pads": np.int64([1, 2]),
    "flat": np.int64([-1, 4, 3, 5]),
    "limit": np.int64(0),
    "power": np.int64(2),
    "square": (1, 4, 3, 3),
    "unit": 1.0,
}

# The opset that it is written in, the one that it goes to, and its nodes.
CASES = [
    (20, 11, 'a = Gelu(x) b = Gelu<approximate="tanh">(a) c = Mish(b) y = HardSwish(c)'),
    (17, 11, "y = LayerNormalization(x, $s, $s)"),
    (21, 17, "y = GroupNormalization<num_groups=2>(x, $c, $c)"),
    (18, 17, "y = GroupNormalization<num_groups=2>(x, $two, $two)"),
    (23, 17, "y = RMSNormalization(x, $s)"),
    (23, 13, "y = Attention<is_causal=1>(x, x, x)"),
    (13, 11, "y = Softmax<axis=1>(x)"),
    (13, 11, "y = LogSoftmax(x)"),
    (18, 11, "a = ReduceMean(x, $one) b = ReduceSum<keepdims=0>(x, $one) c = Unsqueeze(b, $one) y = Add(a, c)"),
    (18, 13, "a, y = Split<axis=3, num_outputs=2>(x)"),
    (18, 11, "y = Pad(x, $pads, , $one)"),
    (19, 11, 'y = Resize<axes=[2,3], mode="linear">(x, , $two)'),
    (14, 13, "e = Exp(x) r = Reshape<allowzero=1>(e, $flat) y = Trilu<upper=0>(r)"),
    (15, 11, "s = Shape<start=0, end=1>(x) f = Cast<to=1>(s) y = Mul(x, f)"),
    (13, 11, "i = Cast<to=7>(x) m = Max(i, $limit) f = Cast<to=1>(m) y = Pow(f, $power)"),
    (11, 21, "y = Softmax<axis=1>(x)"),
    (11, 13, "y = Hardmax<axis=2>(x)"),
    (11, 21, "a = ReduceMean<axes=[1], keepdims=0>(x) b = Unsqueeze<axes=[1]>(a) c, y = Split<axis=1>(x) "),
    (9, 13, 'y = Upsample<mode="linear">(x, $twice)'),
    (9, 13, "y = MeanVarianceNormalization(x)"),
    (10, 19, "y = Resize(x, $half)"),
    (9, 17, "a = Clip<min=0.0>(x) b = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(a) y = Slice<starts=[1], ends=[3], axes=[2]>(b)"),
]  # fmt: skip


def model_of(body, opset):
    return parse(f"g(float[n,4,3,5] x) => (float[a,b,c,d] y) {{ {body} }}", opset, **WEIGHTS)


@pytest.mark.parametrize(("old", "new", "body"), CASES)
def test_the_outputs_stay(old, new, body):
    if old == 23:
        pytest.importorskip("onnxruntime", minversion="1.23")
    model = model_of(body, old)
    result = onnxfit.optimize(model, opset=new, verify=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert [entry.version for entry in result.model.opset_import] == [new]
    assert_same_outputs(model, result.model)


@pytest.mark.parametrize(
    ("old", "new", "body", "cause"),
    [
        (19, 18, 'y = Pad<mode="wrap">(x, $pads, , $one)', "Pad 'y' has mode=wrap"),
        (18, 17, 'y = Resize<antialias=1, mode="linear">(x, , $half)', "Resize 'y' has antialias=1"),
        (16, 13, 'y = GridSample<mode="bicubic">(x, x)', "GridSample 'y' is not in opset 13"),
        (13, 11, 'y = Einsum<equation="abcd,abcc->abcd">(x, $square)', "Einsum 'y' is not in opset 11"),
        (13, 10, 'y = Resize<mode="cubic">(x, , $twice)', "Resize 'y' is a cubic Resize"),
        (13, 9, "q = QuantizeLinear(x, $unit) y = DequantizeLinear(q, $unit)", "'q' is not in opset 9"),
        (13, 11, "q = QuantizeLinear(x, $c) y = DequantizeLinear(q, $c)", "'q' has a scale for each channel"),
    ],
)
def test_a_refusal_names_the_node(old, new, body, cause):
    with pytest.raises(onnxfit.UnmetError, match=cause):
        onnxfit.optimize(model_of(body, old), opset=new)


def test_an_old_definition_of_attention_is_not_trusted(monkeypatch):
    model = model_of("y = Attention(x, x, x)", 23)
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 23)
    with pytest.raises(onnxfit.UnmetError, match=r"Attention 'y' needs onnx 1\.20"):
        onnxfit.optimize(model, opset=17)


def test_an_empty_batch_works_without_allowzero():
    text = """g(float[n,m,6] x) => (float[n,m,3,2] y) {
        s = Shape<end=2>(x) target = Concat<axis=0>(s, $rest) y = Reshape<allowzero=1>(x, target) }"""
    result = onnxfit.optimize(parse(text, rest=np.int64([-1, 2])), opset=13, verify=False)
    assert run(result.model, {"x": np.zeros((0, 4, 6), np.float32)})[0].shape == (0, 4, 3, 2)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("target", ["Gather(s, $turn)", "Concat<axis=0>(m, $open, n)", "Concat<axis=0>(m, n, $two)"])
def test_every_empty_tensor_keeps_its_shape_without_allowzero(target, opset):
    text = f"""g(float[n,m,2] x) => (float[a,b,c] y) {{
        s = Shape(x) n = Shape<end=1>(x) m = Shape<start=1, end=2>(x) t = {target} y = Reshape<allowzero=1>(x, t) }}"""
    model = parse(text, turn=np.int64([1, 2, 0]), open=np.int64([-1]), two=np.int64([2]))
    result = onnxfit.optimize(model, opset=opset, verify=False)
    assert result.report.notes == []
    for shape in [(3, 4, 2), (0, 4, 2), (3, 0, 2), (0, 0, 2)]:
        feeds = {"x": np.arange(np.prod(shape), dtype=np.float32).reshape(shape)}
        if "open" not in target or 0 not in shape or not IS_OLDEST_RUNTIME:
            np.testing.assert_array_equal(run(result.model, feeds)[0], run(model, feeds)[0], strict=True)


def test_a_layer_norm_does_not_cancel_whatever_it_returns():
    model = parse("g(float[n,5] x) => (float[n,5] y, float[n,1] m, float[n,1] i) { y, m, i = LayerNormalization(x, $s) }", 17, **WEIGHTS)  # fmt: skip
    x = np.float32([[999, 1000, 1001, 1000.5, 998]])
    _, mean, inverse = run(onnxfit.optimize(model, opset=13, verify=False).model, {"x": x})
    np.testing.assert_allclose([mean.item(), inverse.item()], [x.mean(), 1 / x.astype(float).std()], rtol=1e-4)


def test_opset_6_broadcasts_from_an_axis():
    body = """a = Add<broadcast=1, axis=1>(x, $c) b = PRelu(a, $c) d = Dropout<is_test=1>(b)
        e = BatchNormalization<is_test=1>(d, $c, $c, $c, $ones) y = Upsample<height_scale=2.0, width_scale=1.0>(e)"""
    c = np.float32([1, -2, 3, 0.5])
    model = parse(f"g(float[n,4,4,4] x) => (float[n,4,8,4] y) {{ {body} }}", 6, c=c, ones=np.ones(4, np.float32))
    x = np.random.default_rng(0).standard_normal((2, 4, 4, 4)).astype(np.float32)
    c = c[:, None, None]
    want = ((np.where(x + c < 0, (x + c) * c, x + c) - c) * c + c).repeat(2, 2)
    for opset in (9, 13):
        result = onnxfit.optimize(model, opset=opset, verify=False).model
        onnx.checker.check_model(result, full_check=True)
        np.testing.assert_allclose(run(result, {"x": x})[0], want, atol=1e-3)


@pytest.mark.parametrize("old", [13, 17])
def test_an_ir_version_that_is_too_new_is_lowered(old):
    assert onnxfit.optimize(model_of("y = Sin(x)", old), opset=17, verify=False).model.ir_version == 8


def test_going_down_lowers_the_ir_version():
    result = onnxfit.optimize(model_of("y = Gelu(x)", 20), opset=11)
    assert result.report.verification.status == "verified"
    assert result.model.ir_version == 6


def test_going_up_lets_the_passes_fuse():
    low = onnxfit.optimize(model_of("y = LayerNormalization(x, $s, $s)", 17), opset=13).model
    assert ops(onnxfit.optimize(low, opset=17)) == ["LayerNormalization"]


def test_a_target_states_its_highest_opset(tmp_path):
    profile = tmp_path / "old.toml"
    profile.write_text('format_version = 1\nextends = "generic"\nmax_opset = 17\n')
    result = onnxfit.optimize(model_of("y = Gelu(x)", 20), target=profile)
    assert result.report.changes == [onnxfit.Change("opset", "from 20 to 17, the highest that old takes")]
    assert onnxfit.optimize(model_of("y = Relu(x)", 13), target=profile).report.changes == []
    with pytest.raises(onnxfit.UsageError, match="opset 17 at most"):
        onnxfit.optimize(model_of("y = Relu(x)", 13), target=profile, opset=18)


def test_the_newest_opset_is_written_even_if_the_runtime_is_older():
    newest = onnx.defs.onnx_opset_version()
    result = onnxfit.optimize(model_of("y = Softmax(x)", 13), opset=newest)
    assert result.model.opset_import[0].version == newest
    assert result.report.verification or result.report.verification.unchecked


def test_mish_keeps_its_tail():
    result = onnxfit.optimize(model_of("y = Mish(x)", 18), opset=17)
    assert (ops(result), result.report.verification.status) == (["Softplus", "Tanh", "Mul"], "verified")
