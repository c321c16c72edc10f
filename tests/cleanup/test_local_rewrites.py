"""For each rewrite, a graph where it fires and one where it must not. `fit` compares the outputs."""

import math

import numpy as np
import onnx
import pytest
from support.models import declined, draw, fit, ops, parse, run

WEIGHTS = {
    **{
        name: [number]
        for name, number in {
            "i0": 0,
            "i1": 1,
            "i2": 2,
            "i3": 3,
            "i4": 4,
            "last": -1,
            "end": 2**63 - 1,
        }.items()
    },
    **{
        "zero": 0.0,
        "half": 0.5,
        "one": 1.0,
        "two": 2.0,
        "three": 3.0,
        "six": 6.0,
        "sixth": 1 / 6,
        "fifth": 0.2,
    },
    **{
        "tiny": 1e-9,
        "nearly": 1.000005,
        "root2": math.sqrt(2),
        "rough": 1.414,
        "c1": 0.044715,
        "c2": math.sqrt(2 / math.pi),
    },
    **{"eps": 1e-3, "ninf": -math.inf, "huge": 1e20, "flat": [2, -1], "other": [4, -1], "at1": np.array(1)},
    **{
        "pads": [0, 0, 1, 0, 0, 0, 1, 2],
        "even_pads": [0, 0, 1, 1, 0, 0, 1, 1],
        "nopads": [0] * 8,
        "channels": [0, 1, 0, 0, 0, 0, 0, 0],
        "halves": [2, 2],
    },
    **{
        "w": (4, 4, 3, 3),
        "dw": (4, 1, 3, 3),
        "tw": (4, 2, 2, 2),
        "b": (4,),
        "c": (4, 1, 1),
        "var": np.float32([1, 2, 3, 4]),
    },
    **{"order": [2, 0, 3, 1], "rows": [[0], [1]], "unit": np.float32([1, 1, 1, 1])},
}
CONV = "c0 = Conv <pads = [1,1,1,1]> (x, $w, $b)"
NORMALIZED = """m = ReduceMean (x, {0})  d = Sub (x, m)  p = Pow (d, $two)  v = ReduceMean (p, {0})
    e = Add (v, $eps)  s = Sqrt (e)  n = Div (d, s)"""
ERF = "d = Div (x, {})  e = Erf (d)  a = Add (e, $one)  m = Mul (x, a)  y = Mul (m, $half)"

FIRES = {
    "no-ops": [
        ("a = Identity (x)  d = Dropout (a)  k = Cast <to = 1> (d)  y = Relu (k)", "Relu"),
        ("a = Mul (x, $one)  d = Add ($zero, a)  p = Pad (d, $nopads)  y = Relu (p)", "Relu"),
        ('a = Slice (x, $i0, $end, $i2)  r = Resize (a, "", $unit)  y = Relu (r)', "Relu"),
        ("a = Neg (x)  n = Neg (a)  p = MaxPool <kernel_shape = [1,1]> (n)  y = Relu (p)", "Relu"),
        ("p, q = Split <axis = 1> (x, $halves)  j = Concat <axis = 1> (p, q)  y = Relu (j)", "Relu"),
    ],
    "chains": [
        ("a = Reshape (x, $flat)  y = Reshape (a, $other)", "Reshape"),
        ("a = Unsqueeze (x, $i1)  s = Squeeze (a, $i1)  y = Relu (s)", "Relu"),
        ("a = Slice (x, $i1, $end, $last)  y = Slice (a, $i1, $i3, $i3)", "Slice"),
        ("a = Cast <to = 11> (x)  k = Cast <to = 1> (a)  y = Relu (k)", "Relu"),
        ("a = Concat <axis = 1> (x, x)  y = Concat <axis = 1> (a, x)", "Concat"),
        ("r = Relu (x)  a = Concat <axis = 1> (x, r)  y = Slice (a, $i4, $end, $i1)", "Relu"),
        ("a = Pad (x, $pads)  y = Pad (a, $channels)", "Pad"),
        ("a = Relu (x)  y = Min (a, $half)", "Clip"),
        ("a = Mul (x, $three)  y = Mul (a, $fifth)", "Mul"),
        ("g = Greater (x, $zero)  n = Not (g)  y = Where (n, x, $six)", "Greater Where"),
    ],
    "idioms": [
        ("p = Slice (x, $i0, $i2, $i1)  q = Slice (x, $i2, $end, $i1)  y = Sub (p, q)", "Split Sub"),
        ("r = ReduceSum <keepdims = 0> (x, $i2)  y = Unsqueeze (r, $i2)", "ReduceSum"),
        ("r = ReduceMax (x, $i2)  s = Shape (x)  e = Expand (r, s)  y = Sub (x, e)", "ReduceMax Sub"),
        ("s = SplitToSequence <axis = 1, keepdims = 0> (x)  y = SequenceAt (s, $at1)", "Slice Squeeze"),
        ("s = SequenceConstruct (x, x)  y = ConcatFromSequence <axis = 2> (s)", "Concat"),
        ("r = Relu (x)  y = ScatterND (x, $rows, r)", "Relu"),
    ],
    "duplicates": [("p = Add (x, $c)  q = Add ($c, x)  y = Mul (p, q)", "Add Mul")],
    "dead-code": [("unread = Sin (x)  y, i = MaxPool <kernel_shape = [2,2]> (x)", "MaxPool")],
    "fold-affine": [
        (f"{CONV}  y = BatchNormalization (c0, $b, $b, $b, $var)", "Conv"),
        (f"{CONV}  m = Mul (c0, $c)  y = Sub (m, $c)", "Conv"),
        (
            "t = ConvTranspose <group = 2> (x, $tw)  y = BatchNormalization (t, $b, $b, $b, $var)",
            "ConvTranspose",
        ),
        ("s = Sub (x, $c)  m = Mul (s, $c)  y = Conv <group = 4> (m, $dw)", "Conv"),
        ("g = Gather <axis = 1> (x, $order)  y = Conv (g, $w)", "Conv"),
        (
            "f = Flatten <axis = 3> (x)  g = Gemm <alpha = 2.0, beta = 3.0> (f, $m, $b)  y = Mul (g, $var)",
            "Flatten Gemm",
        ),
        ("p = MatMul (x, $m)  a = Add (p, $b)  y = Mul (a, $var)", "MatMul Add"),
    ],
    "fold-pads": [
        ("p = Pad (x, $pads)  y = Conv <pads = [1,0,0,1]> (p, $w)", "Conv"),
        ("p = Pad (x, $even_pads)  y = AveragePool <kernel_shape = [3,3]> (p)", "AveragePool"),
        ("p = Pad (x, $pads, $ninf)  y = MaxPool <kernel_shape = [3,3]> (p)", "MaxPool"),
    ],
    "fuse-gemm": [("f = Flatten <axis = 3> (x)  p = MatMul (f, $m)  y = Add ($b, p)", "Flatten Gemm")],
    "flatten-linear": [
        (
            "u = Unsqueeze (x, $i1)  p = MatMul (u, $m)  a = Add (p, $b)  y = Reshape (a, $flat)",
            "Reshape Gemm Reshape",
        )
    ],
    "fuse-activations": [
        (ERF.format("$root2"), "Gelu"),
        (
            "p = Pow (x, $three)  k = Mul (p, $c1)  a = Add (x, k)  s = Mul (a, $c2)  t = Tanh (s)  u = Add (t, $one)  h = Mul (x, $half)  y = Mul (h, u)",
            "Gelu",
        ),
        ("a = Add (x, $three)  k = Clip (a, $zero, $six)  m = Mul (x, k)  y = Div (m, $six)", "HardSwish"),
        ("a = Add (x, $three)  k = Clip (a, $zero, $six)  h = Mul (k, $sixth)  y = Mul (h, x)", "HardSwish"),
        ("m = Mul (x, $fifth)  a = Add (m, $half)  l = Min (a, $one)  y = Max (l, $zero)", "HardSigmoid"),
        (
            "r = Relu (x)  a = Abs (x)  s = Sub (x, a)  m = Mul (s, $c)  h = Mul (m, $half)  y = Add (r, h)",
            "PRelu",
        ),
        ("r = Relu (x)  n = Neg (x)  s = Relu (n)  m = Mul (s, $c)  y = Sub (r, m)", "PRelu"),
    ],
    "fuse-layer-norm": [(NORMALIZED.format("$last") + "  k = Mul (n, $row)  y = Add (k, $row)", "LayerNormalization")],
}

DECLINES = {
    "no-ops": [("a = Abs (x)  e = Add (a, $tiny)  y = Log (e)", ""), ("y = Mul (x, $nearly)", "")],
    "chains": [
        ("a = Cast <to = 6> (x)  y = Cast <to = 1> (a)", "changes some values"),
        ("a = Clip (x, $zero, $one)  y = Clip (a, $two, $three)", "do not overlap"),
        ("a = Pad (x, $pads, $one)  y = Pad (a, $pads)", "one fill value"),
        ("a = Mul (x, $huge)  y = Mul (a, $tiny)", "extreme"),
    ],
    "idioms": [("p = Slice (x, $i0, $i2, $i1)  q = Slice (x, $i1, $i3, $i1)  y = Sub (p, q)", "")],
    "duplicates": [("p = Sub (x, $c)  q = Sub ($c, x)  y = Mul (p, q)", "")],
    "dead-code": [("p, i = MaxPool <kernel_shape = [2,2]> (x)  k = Cast <to = 1> (i)  y = Add (p, k)", "")],
    "fold-affine": [
        (f"{CONV}  y = Mul (c0, $row)", "does not run along"),
        (f"{CONV}  m = Mul (c0, $c)  y = Add (m, c0)", "other readers"),
        ("s = Sub (x, $c)  y = Conv <pads = [1,1,1,1]> (s, $w)", "pads with zeros"),
    ],
    "fold-pads": [
        ("p = Pad (x, $pads)  y = MaxPool <kernel_shape = [3,3]> (p)", "fill"),
        ('p = Pad <mode = "reflect"> (x, $pads)  y = Conv (p, $w)', "fill"),
        ("p = Pad (x, $pads)  y = AveragePool <kernel_shape = [4,4], pads = [1,1,1,1]> (p)", "own padding"),
        ("p = Pad (x, $pads)  y = AveragePool <kernel_shape = [3,3]> (p)", "widths differ"),
    ],
    "fuse-gemm": [("f = Flatten <axis = 3> (x)  p = MatMul (f, $m)  a = Add (p, $b)  y = Mul (a, p)", "other readers")],
    "flatten-linear": [("p = MatMul (x, $m)  a = Add (p, $b)  y = Reshape (a, $flat)", "")],
    "fuse-activations": [(ERF.format("$rough"), "")],
    "fuse-layer-norm": [(NORMALIZED.format("$i1") + "  y = Relu (n)", "only over the last axes")],
}


def fitted(body, shape, **options):
    weights = WEIGHTS | {"row": (shape[-1],), "m": (shape[-1], 4)}
    model = parse(f"g (float{list(shape)} x) => (y) {{ {body} }}", options.pop("opset", 21), **weights)
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, run(model, draw(model))[0].shape))
    return model, fit(model, **options)


def listed(table):
    return [
        pytest.param(name, *case, id=f"{name}-{index}")
        for name, cases in table.items()
        for index, case in enumerate(cases)
    ]


SHAPES = pytest.mark.parametrize("shape", [(2, 4, 5, 6), (2, 4, 4, 4)], ids=["distinct", "equal"])


@SHAPES
@pytest.mark.parametrize(("name", "body", "expected"), listed(FIRES))
def test_it_fires(name, body, expected, shape):
    _, result = fitted(body, shape, enable=name)
    assert ops(result) == expected.split()
    assert any(record.name == name and record.applied for record in result.report.passes)


@SHAPES
@pytest.mark.parametrize(("name", "body", "reason"), listed(DECLINES))
def test_it_declines(name, body, reason, shape):
    model, result = fitted(body, shape, only=name)
    assert ops(result) == ops(model)
    assert reason in declined(result, name)


@pytest.mark.parametrize("options", [{"opset": 19}, {"target": "nnapi"}])
def test_nothing_is_fused_into_an_op_that_the_opset_or_the_target_lacks(options):
    _, result = fitted(ERF.format("$root2"), (2, 4, 5, 6), **options)
    assert "Gelu" not in ops(result)
    assert "lacks Gelu" in declined(result, "fuse-activations")


@pytest.mark.parametrize(("length", "expected"), [(6, ["Slice", "MaxPool", "Reshape"]), (7, ["MaxPool", "Reshape"])])
def test_a_ceil_mode_window_in_the_padding_does_not_break_a_folded_shape(length, expected):
    text = f"""g (float[2,1,{length}] x) => (float[2,a,b] y) {{
        p = MaxPool <kernel_shape = [1], strides = [3], ceil_mode = 1> (x)
        s = Shape (p)  t = Gather (s, $order)  y = Reshape (p, t) }}"""
    assert ops(fit(text, 17, weights={"order": [0, 2, 1]})) == expected


def test_a_spelled_out_gelu_stays_whole_for_the_runtime_to_fuse():
    model, result = fitted(ERF.format("$root2").replace("y =", "g =") + "  y = Conv (g, $w)", (2, 4, 5, 6), opset=17)
    assert ops(result) == ops(model)


@SHAPES
@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "AveragePool <count_include_pad = 1,"])
def test_a_window_larger_than_its_input_is_a_global_pool(pool, shape):
    attributes = "kernel_shape = [9,9], strides = [9,9], ceil_mode = 1>"
    _, result = fitted(f"y = {pool} {'' if '<' in pool else '<'}{attributes} (x)", shape)
    assert ops(result) == [f"Global{pool.split()[0]}"]


def test_a_constant_times_itself_before_a_conv():
    text = "g (float[2,1,1,1] w) => (float[1,2,1,1] y) { m = Mul ($c, $c)  y = Conv (m, w) }"
    assert ops(fit(text, weights={"c": (1, 1, 1, 1)}, only="fold-affine")) == ["Mul", "Conv"]
