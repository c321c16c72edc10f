import itertools
import random

import numpy as np
import onnx
import pytest
from support.models import all_nodes, declined, draw, fit, ops, parse, run

import onnxfit
from onnxfit.layout import region
from onnxfit.layout.forms import ExtraForm

SHAPES = pytest.mark.parametrize("shape", [(2, 4, 5, 6), (4, 4, 4, 4)], ids=["distinct", "equal"])
LAST, FIRST = "Transpose <perm = [0,2,3,1]>", "Transpose <perm = [0,3,1,2]>"
EVERY_FORM = {"transpose-cut": {"forms": list(ExtraForm)}, "merge-transposes": {"any_rank": True}}


def typed(body, shape, opset=21, **weights):
    """A model from x to y, with the output's shape as the runtime finds it."""
    model = parse(f"g (float{list(shape)} x) => (y) {{ {body} }}", opset, **weights)
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, run(model, draw(model))[0].shape))
    return model


def test_two_transposed_inputs_share_one_transpose():
    result = fit(
        f"g (float[1,2,3,4] a, float[1,2,3,4] b) => (float[1,3,4,2] y) {{ p = {LAST} (a)  q = {LAST} (b)  y = Add (p, q) }}"
    )
    assert ops(result) == ["Add", "Transpose"]


WEIGHTS = {
    **{
        "c": (4,),
        "m": (4, 4),
        "one": [1],
        "two": [2],
        "three": [3],
        "ones": [1, 3, 1, 2],
        "pair": [1, 2],
        "at": np.array(1),
    },
    **{"pads": [0, 1, 0, 2, 0, 0, 1, 0], "s": np.float32([1, 2, 4, 8]) / 16, "up": np.float32([1, 2, 3, 1])},
}
FLEXIBLE = [
    "u = Elu (t)",
    "u = Mish (t)",
    "u = PRelu (t, $c)",
    "k = Greater (t, $c)  u = Where (k, t, $c)",
    "u = Concat <axis = -1> (t, t)",
    "a, b = Split <axis = 3, num_outputs = 2> (t)  u = Sub (a, b)",
    "u = Pad (t, $pads)",
    "u = Slice (t, $one, $three, $two)",
    "u = Tile (t, $ones)",
    "u = Softmax (t)",
    "u = Hardmax <axis = 1> (t)",
    "u = CumSum (t, $at)",
    "u = Gather <axis = 3> (t, $pair)",
    "u = ReduceL2 (t, $three)",
    "r = ReduceMax <keepdims = 0> (t, $two)  u = Unsqueeze (r, $two)",
    "k = ArgMax <axis = 3> (t)  u = Cast <to = 1> (k)",
    "q = QuantizeLinear <axis = -1> (t, $s)  u = DequantizeLinear <axis = 3> (q, $s)",
    'u = Resize <mode = "linear"> (t, "", $up)',
    "u = MatMul (t, $m)",
    "u = LayerNormalization (t, $c, $c)",
]


@SHAPES
@pytest.mark.parametrize("body", FLEXIBLE)
def test_a_flexible_op_lets_its_transposes_cancel(body, shape):
    model = typed(f"t = {LAST} (x)  {body}  y = {FIRST} (u)", shape, **WEIGHTS)
    assert "Transpose" not in ops(fit(model, options=EVERY_FORM))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("u = Conv (t, $w, $c)", ["MatMul", "Add"]),
        ("u = GlobalAveragePool (t)", ["ReduceMean"]),
        ("u = BatchNormalization (t, $c, $c, $c, $v)", ["Mul", "Add"]),
        ('u = Resize <mode = "cubic"> (t, "", $up)', ["Transpose", "Resize", "Transpose"]),
        ("u = Conv <pads = [1,1,1,1]> (t, $k)", ["Transpose", "Conv", "Transpose"]),
    ],
)
@pytest.mark.parametrize("shape", [(2, 5, 6, 4), (4, 4, 4, 4)])
def test_channels_first_ops_take_their_channels_last_form_if_they_have_one(body, expected, shape):
    weights = {
        "w": (4, 4, 1, 1),
        "k": (4, 4, 3, 3),
        "c": (4,),
        "v": np.float32([1, 2, 3, 4]),
        "up": np.float32([1, 1, 2, 2]),
    }
    assert ops(fit(typed(f"t = {FIRST} (x)  {body}  y = {LAST} (u)", shape, **weights), options=EVERY_FORM)) == expected


@SHAPES
def test_softmax_before_opset_13_is_fixed(shape):
    assert (
        ops(fit(typed(f"t = {LAST} (x)  u = Softmax <axis = 2> (t)  y = {FIRST} (u)", shape, 11))).count("Transpose")
        == 2
    )


def test_a_channels_last_accelerator_keeps_its_native_forms():
    model = typed(
        f"t = {LAST} (x)  n = LayerNormalization (t, $c)  u = MatMul (n, $m)  y = {FIRST} (u)",
        (2, 4, 5, 6),
        **WEIGHTS,
    )
    assert ops(fit(model, target="qnn")) == ["Transpose", "LayerNormalization", "MatMul", "Transpose"]


@pytest.mark.parametrize("dims", ["2,4,5,6", "N,4,5,6"])
def test_the_cut_sees_through_merged_axes_to_the_narrowest_tensor(dims):
    text = f"""g (float[{dims}] x) => (float[n,4,30] y) {{
        t = {LAST} (x)  r = Reshape (t, $tokens)  p = MatMul (r, $wide)  a = Relu (p)  q = MatMul (a, $narrow)
        y = Transpose <perm = [0,2,1]> (q) }}"""
    assert ops(fit(text, weights={"tokens": [0, 30, 4], "wide": (4, 16), "narrow": (16, 4)}, options=EVERY_FORM)) == [
        "Reshape",
        "Conv",
        "Relu",
        "Conv",
    ]


def test_a_gemm_on_flattened_pixels_becomes_a_conv():
    body = f"t = {LAST} (x)  r = Reshape (t, $flat)  a = Relu (r)  g = Gemm <transB = 1> (a, $m, $c)  e = Elu (g)  u = Reshape (e, $image)  y = {FIRST} (u)"
    result = fit(typed(body, (1, 4, 5, 6), flat=[30, 4], image=[1, 5, 6, 4], **WEIGHTS), options=EVERY_FORM)
    assert ops(result, without=["Reshape"]) == ["Relu", "Conv", "Elu"]


@SHAPES
@pytest.mark.parametrize("layer", ["MatMul (f, $w)", "Gemm <transB = 1> (f, $t)"])
def test_the_next_layers_weights_absorb_a_transpose(layer, shape):
    size = int(np.prod(shape[1:]))
    result = fit(typed(f"p = {LAST} (x)  r = Relu (p)  f = Flatten (r)  y = {layer}", shape, w=(size, 3), t=(3, size)))
    assert "Transpose" not in ops(result)


@pytest.mark.parametrize("shape", [(3, 5), (4, 4)])
@pytest.mark.parametrize(
    "body", ["t = Transpose (x)  y = MatMul (t, x)", "p = Gemm <transA = 1> (x, x, $b)  y = Transpose (p)"]
)
def test_gemms_flags_absorb_a_transpose(body, shape):
    assert ops(fit(typed(body, shape, b=shape[1:]))) == ["Gemm"]


def test_gemms_flags_are_not_used_on_a_target_that_refuses_them():
    assert ops(fit(typed("t = Transpose (x)  y = MatMul (t, x)", (3, 5)), target="coreml")) == [
        "Transpose",
        "MatMul",
    ]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("u = Reshape (x, $unit)  y = Transpose <perm = [1,0,2]> (u)", ["Reshape"]),
        (f"t = {LAST} (x)  r = Reshape (t, $tokens)  y = Transpose <perm = [0,2,1]> (r)", ["Reshape"]),
        (
            "r = Reshape (x, $six)  t = Transpose <perm = [0,1,4,5,2,3]> (r)  y = Reshape (t, $tokens)",
            ["Reshape", "Transpose", "Reshape"],
        ),
        (f"t = {LAST} (x)  r = Reshape (t, $odd)  y = Transpose (r)", ["Transpose", "Reshape", "Transpose"]),
        (
            "r = Reshape (x, $tokens)  a = Relu (r)  b = Add (a, $half)  y = Reshape (b, $same)",
            ["Relu", "Add"],
        ),
        (
            "r = Reshape (x, $tokens)  a = Softmax (r)  y = Reshape (a, $same)",
            ["Reshape", "Softmax", "Reshape"],
        ),
    ],
)
def test_runs_of_reshapes_and_transposes_collapse(body, expected):
    shapes = {
        "unit": [1, 8, 30],
        "tokens": [2, 30, 4],
        "six": [2, 2, 2, 5, 2, 3],
        "odd": [16, 15],
        "same": [2, 4, 5, 6],
        "half": 0.5,
    }
    result = fit(typed(body, (2, 4, 5, 6), **shapes), options=EVERY_FORM)
    assert ops(result) == expected
    assert all(len(node.attribute[0].ints) <= 4 for node in all_nodes(result.model.graph) if node.attribute)


@SHAPES
def test_carried_values_and_scan_outputs_change_layout_with_the_body(shape):
    body = f"""t = {LAST} (x)
        final, all = Loop ($n, $go, t) <body = b (int64 i, bool c, float[a,h,w,k] v) => (bool d, float[a,h,w,k] u, float[a,h,w,k] s) {{
            d = Identity (c)  m = Add (v, t)  f = {FIRST} (m)  k = Conv <pads = [1,1,1,1]> (f, $w)  u = {LAST} (k)  s = Relu (u) }}>
        p = Transpose <perm = [0,1,4,2,3]> (all)  q = {FIRST} (final)  y = Add (p, q)"""
    assert "Transpose" not in ops(fit(typed(body, shape, n=2, go=True, w=(4, 4, 3, 3))))


def test_branch_results_change_layout_with_their_branches():
    text = f"""g (bool c, float[2,3,4,5] x) => (float[2,3,4,5] y) {{
        u = If (c) <then_branch = t () => (float[2,4,5,3] p) {{ a = Relu (x)  p = {LAST} (a) }},
                    else_branch = e () => (float[2,4,5,3] q) {{ b = {LAST} (x)  q = Neg (b) }}>
        y = {FIRST} (u) }}"""
    assert ops(fit(text)) == ["If", "Relu", "Neg"]


QUANTIZED = {
    "s": 0.0625,
    "z": np.uint8(128),
    "w": np.arange(16, dtype=np.int8).reshape(4, 4),
    "ws": np.float32([1, 2, 4, 8]) / 64,
}


def snapped(x, y):
    return f"{y}_q = QuantizeLinear ({x}, $s, $z)  {y} = DequantizeLinear ({y}_q, $s, $z)"


@SHAPES
def test_a_quantized_matmul_becomes_a_quantized_conv(shape):
    body = f"""t = {LAST} (x)  {snapped("t", "a")}  k = DequantizeLinear <axis = 1> ($w, $ws)  p = MatMul (a, k)
        {snapped("p", "u")}  y = {FIRST} (u)"""
    assert ops(fit(typed(body, shape, **QUANTIZED))) == ["Q", "DQ", "DQ", "Conv", "Q", "DQ"]


def test_a_transpose_in_a_group_stays_in_one():
    body = f"{snapped('x', 'a')}  t = {LAST} (a)  {snapped('t', 'b')}  k = Slice (b, $zero, $one, $one)  {snapped('k', 'y')}"
    result = fit(typed(body, (2, 4, 5, 6), zero=[0], one=[1], **QUANTIZED))
    assert ops(result) == ["Q", "DQ", "Slice", "Q", "DQ", "Transpose", "Q", "DQ"]


def test_the_report_says_what_pins_each_transpose():
    result = fit(typed(f"t = {FIRST} (x)  r = Relu (t)  [first] y = Conv (r, $w)", (1, 5, 6, 4), w=(8, 4, 3, 3)))
    (left,) = result.report.transposes
    assert (left.bytes, left.pinned_above, left.pinned_below) == (480, "input x", "Conv first")


@pytest.mark.parametrize("seed", range(60))
def test_the_cut_equals_the_brute_force_optimum(seed):
    """Inputs and outputs are fixed on random sides; Concats between them give the tensors different sizes."""
    pick = random.Random(seed)
    count, flexible = pick.randint(1, 3), pick.randint(2, 7)
    sides = [pick.randrange(2) for _ in range(count + flexible)]
    rows = [pick.randint(2, 4) for _ in range(count)]
    sources = [pick.choices(range(count + index), k=2) for index in range(flexible)]
    for pair in sources:
        rows.append(sum(rows[source] for source in pair))
    read = {source for pair in sources for source in pair}
    outputs = [(t, pick.randrange(2)) for t in range(len(rows)) if t not in read or pick.random() < 0.3]

    def on_side(tensor, side, name):
        return f"{name} = {'Identity' if side == sides[tensor] else LAST if side else FIRST} (t{tensor})"

    def declared(name, tensor, side):
        return f"float[{rows[tensor]},{'3,5,2' if side else '2,3,5'}] {name}"

    lines = []
    for index, pair in enumerate(sources, count):
        lines += [on_side(source, sides[index], f"r{index}_{n}") for n, source in enumerate(pair)]
        lines.append(f"t{index} = Concat <axis = 0> (r{index}_0, r{index}_1)")
    lines += [on_side(tensor, side, f"y{tensor}") for tensor, side in outputs]
    inputs = ", ".join(declared(f"t{t}", t, sides[t]) for t in range(count))
    text = f"g ({inputs}) => ({', '.join(declared(f'y{t}', t, side) for t, side in outputs)}) {{ {'  '.join(lines)} }}"

    def cost(choice):
        chosen = [*sides[:count], *choice]
        uses = [
            *outputs,
            *((source, chosen[index]) for index, pair in enumerate(sources, count) for source in pair),
        ]
        return sum(120 * rows[tensor] for tensor in {tensor for tensor, side in uses if side != chosen[tensor]})

    result = fit(text, only="no-ops,transpose-cut")
    assert result.report.after.transposed_bytes == min(map(cost, itertools.product((0, 1), repeat=flexible)))


@pytest.mark.parametrize("shape", [(2, 4, 9), (4, 4, 4)])
def test_layer_norm_over_the_channels_of_a_sequence(shape):
    swap = "Transpose <perm = [0,2,1]>"
    result = fit(
        typed(f"t = {swap} (x)  n = LayerNormalization (t, $c, $c)  y = {swap} (n)", shape, c=(4,)), options=EVERY_FORM
    )
    assert ops(result) == ["Conv", "Sub", "Mul", "Conv", "Sqrt", "Div", "Mul", "Add"]


@pytest.mark.parametrize("perm", ["1, 2, 3, 0", "3, 0, 1, 2"])
@pytest.mark.parametrize(
    "unknown_lengths",
    [
        """If (c) <then_branch = a () => (float[?,?,?,?] p) { p = Concat <axis = 0> (x, x) },
                   else_branch = b () => (float[?,?,?,?] q) { q = Relu (x) }>""",
        """Loop ($two, , x) <body = b (int64 i, bool go, float[?,?,?,?] s) => (bool on, float[?,?,?,?] e) {
            on = Identity (go)  e = Concat <axis = 0> (s, s) }>""",
    ],
)
def test_the_cut_settles_where_lengths_are_not_known(unknown_lengths, perm):
    fit(
        f"""g (float[2,3,4,5] x, bool c) => (float[?,?,?,?] y) {{
            u = {unknown_lengths}  t = Transpose <perm = [{perm}]> (u)  y = Tanh (t) }}""",
        weights={"two": np.int64(2)},
    )


def test_regions_do_not_regrow_over_a_graph_of_many_permutations(monkeypatch):
    grown = []
    cut = region.CutRegion.cut
    monkeypatch.setattr(region.CutRegion, "cut", lambda self: grown.append(len(self.nets)) or cut(self))

    def nets_for(count):
        perms = itertools.cycle(["0, 2, 3, 1", "0, 1, 3, 2", "0, 2, 1, 3"])
        body = " ".join(
            f"a{i} = Transpose <perm = [{perm}]> (t{i})  b{i} = Add (a{i}, t{max(i - 1, 0)})  t{i + 1} = Sin (b{i})"
            for i, perm in zip(range(count), perms)
        )
        grown.clear()
        onnxfit.optimize(parse(f"g (float[1,4,4,4] t0) => (float[1,4,4,4] t{count}) {{ {body} }}"), verify=False)
        return sum(grown)

    assert nets_for(240) < 5 * nets_for(60)


def test_a_cut_that_would_never_settle_stops_with_a_correct_model(monkeypatch):
    def flip_everything(self):
        transforms = [node for net in self.nets for node in net.transforms]
        return region.Cut([movable.vertex for movable in self._movable.values()], transforms, wraps_integers=False)

    monkeypatch.setattr(region.CutRegion, "cut", flip_everything)
    model = parse("g (float[2,3] x) => (float[3,2] y) { t = Transpose (x)  y = Tanh (t) }")
    result = onnxfit.optimize(model)
    assert (result.report.rolled_back, result.report.verification.status) == ([], "verified")
    assert "not settled" in declined(result, "transpose-cut")


def test_a_slice_moves_although_the_type_of_its_start_is_unknown():
    text = """g (float[2,3,4] x, int64[1] k) => (float[?,?,?] y) {
        s = vendor.Start (k)  a = Transpose <perm = [2,0,1]> (x)
        b = Slice (a, s, $ends, $axes)  y = Transpose <perm = [1,2,0]> (b) }"""
    result = onnxfit.optimize(parse(text, ends=[3], axes=[0]), verify=False)
    assert ops(result) == ["Start", "Slice"]
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in result.model.graph.initializer}
    axes = stored[result.model.graph.node[-1].input[3]]
    assert (axes.dtype, axes.tolist()) == (np.int64, [2])
