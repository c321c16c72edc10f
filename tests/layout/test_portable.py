"""The default keeps to the forms that every runtime runs well; `--target cpu` may use the others."""

import numpy as np
import pytest
from support import quantized
from support.models import all_nodes, declined, fit, ops

import onnxfit

LAST, FIRST, SWAP = "Transpose <perm = [0,2,3,1]>", "Transpose <perm = [0,3,1,2]>", "Transpose <perm = [0,2,1]>"
WEIGHTS = {"c": (4,), "v": np.float32([1, 2, 3, 4]), "m": (4, 4), "slopes": (4, 1, 1), "up": np.float32([1, 1, 2, 2])}
EXTRA = {
    "layer-norm": (f"t = {LAST} (x)  u = LayerNormalization (t, $c)  y = {FIRST} (u)", (2, 4, 5, 6)),
    "batch-norm": (f"t = {FIRST} (x)  u = BatchNormalization (t, $c, $c, $c, $v)  y = {LAST} (u)", (2, 5, 6, 4)),
    "global-pool": (f"t = {FIRST} (x)  p = GlobalMaxPool (t)  u = Mul (t, p)  y = {LAST} (u)", (2, 5, 6, 4)),
    "prelu": (f"t = {FIRST} (x)  u = PRelu (t, $slopes)  y = {LAST} (u)", (4, 4, 4, 4)),
    "sequence-conv": (f"t = {SWAP} (x)  u = MatMul (t, $m)  y = {SWAP} (u)", (2, 4, 9)),
}


def model(body, shape, **weights):
    return quantized.model(body, shape, **(WEIGHTS | weights))


def constant_of(result, op, index):
    name = next(node for node in all_nodes(result.model.graph) if node.op_type == op).input[index]
    return next(tensor for tensor in result.model.graph.initializer if tensor.name == name)


@pytest.mark.parametrize("form", EXTRA)
def test_a_form_that_is_not_portable_has_to_be_asked_for(form):
    source = model(*EXTRA[form])
    assert "Transpose" in ops(fit(source))
    assert "Transpose" not in ops(fit(source, options={"transpose-cut": {"forms": form}}))
    assert "Transpose" not in ops(fit(source, target="cpu"))


def test_an_unknown_form_is_refused_with_the_nearest_one():
    with pytest.raises(onnxfit.UsageError, match="layer-norm"):
        onnxfit.optimize(model(*EXTRA["prelu"]), options={"transpose-cut": {"forms": "layernorm"}})


def test_a_resize_stays_channels_first():
    source = model(f't = {FIRST} (x)  u = Resize (t, "", $up)  y = {LAST} (u)', (2, 5, 6, 4))
    assert ops(fit(source)) == ["Transpose", "Resize", "Transpose"]
    assert ops(fit(source, target="cpu")) == ["Resize"]


def test_the_windows_of_attention_keep_their_rank():
    body = "r = Reshape (x, $six)  t = Transpose <perm = [0,1,3,2,4,5]> (r)  y = Reshape (t, $windows)"
    source = model(body, (1, 6, 6, 4), six=[1, 2, 3, 2, 3, 4], windows=[4, 9, 4])
    assert constant_of(fit(source), "Reshape", 1).dims == [6]
    assert constant_of(fit(source, target="cpu"), "Reshape", 1).dims == [4]


def test_transposes_are_not_merged_into_one_of_rank_5():
    body = """r = Reshape (x, $rows)  t = Transpose <perm = [0,2,1,3]> (r)
        p = Reshape (t, $patches)  y = Transpose <perm = [0,3,2,1]> (p)"""
    source = model(body, (1, 5, 6, 8), rows=[15, 2, 4, 2], patches=[1, 5, 12, 4])
    assert ops(fit(source)).count("Transpose") == 2
    assert ops(fit(source, target="cpu")).count("Transpose") == 1


def test_the_activation_before_a_q_stays():
    source = quantized.model(quantized.between("p = Relu (a)", "$s, $u", "$s, $u0"))
    assert "Relu" in ops(fit(source))
    assert "Relu" not in ops(fit(source, target="qnn"))


GATE = f"""p = GlobalAveragePool (x)  t = {LAST} (p)  a = MatMul (t, $in)  b = Add (a, $padded)  r = Relu (b)
    e = MatMul (r, $out)  s = Sigmoid (e)  g = {FIRST} (s)  y = Mul (x, g)"""


@pytest.mark.parametrize(("shape", "narrow"), [((2, 4, 5, 6), 3), ((4, 4, 4, 4), 4)])
def test_the_layers_of_a_channel_gate_become_convs(shape, narrow):
    source = model(GATE, shape, **{"in": (4, narrow), "padded": (1, 1, 1, narrow), "out": (narrow, 4)})
    assert ops(fit(source)) == ["GlobalAveragePool", "Conv", "Relu", "Conv", "Sigmoid", "Mul"]


def test_a_gate_whose_weight_is_shared_keeps_its_matmul():
    body = GATE.replace("$out", "$in")
    result = fit(model(body, (1, 40, 2, 3), **{"in": (40, 40), "padded": (1, 1, 1, 40)}))
    assert ops(result).count("MatMul") == 2
    assert "shared" in declined(result, "pixel-layers")


def test_a_pixel_that_was_never_channels_first_keeps_its_matmul_with_a_vector_as_bias():
    result = fit(model("p = MatMul (x, $m)  y = Add ($padded, p)", (2, 1, 1, 4), padded=(1, 1, 1, 4)))
    assert ops(result) == ["MatMul", "Add"]
    assert constant_of(result, "Add", 1).dims == [4]


@pytest.mark.parametrize("bias", [(1, 1, 1, 4), (3, 4)])
def test_a_bias_that_adds_an_axis_or_spans_two_keeps_its_shape(bias):
    result = fit(model("p = MatMul (x, $m)  y = Add (p, $bias)", (2, 3, 4), bias=bias))
    assert constant_of(result, "Add", 1).dims == list(bias)


@pytest.mark.parametrize(
    ("features", "asked", "stated"),
    [("8", [0, 0, -1, 4], [0, 0, 2, 4]), ("16", [0, 0, 4, -1], [0, 0, 4, 4]), ("F", [0, 0, -1, 1], [0, 0, -1, 1])],
)
def test_the_number_of_heads_is_written_out_where_it_is_fixed(features, asked, stated):
    text = f"g (float[N,T,{features}] x) => (float[N,T,h,d] y) {{ y = Reshape (x, $heads) }}"
    written = constant_of(fit(text, weights={"heads": asked}), "Reshape", 1)
    assert np.frombuffer(written.raw_data, np.int64).tolist() == stated
