"""What an older opset lacks is spelled with what it has, and gives the same outputs."""

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, ops, parse, run

import onnxfit

RNG = np.random.default_rng(0)
WEIGHTS = {
    **{name: np.int64([number]) for name, number in {"one": 1, "two": 2, "last": -1, "back": -2, "far": -99}.items()},
    "axis": np.int64(-1),
    "zero": 0.0,
    "half": 0.5,
    "pads": np.int64([0, 0, 1, 0, 0, 0, 0, 2]),
    "twice": np.float32([1, 1, 2, 2]),
    "uneven": np.float32([1, 1, 1.7, 0.6]),
    "shrunk": np.float32([1, 1, 0.7, 0.6]),
    "size": np.int64([2, 4, 1, 9]),
    "volume": np.int64([2, 4, 2, 3, 4]),
    "places": RNG.integers(-5, 5, (2, 4, 3, 7)),
    "corner": RNG.integers(-5, 5, (1, 2, 2, 7)),
    "rows": np.int64([[[0, 1], [1, 2]], [[0, 1], [0, -3]]]),
    "updates": (2, 4, 3, 7),
    "few": (1, 2, 2, 7),
    "planes": (2, 2, 3, 5),
    "matrix": (5, 6),
    "theta": (2, 2, 3),
    "theta3": (2, 3, 4),
    "grid": (2, 6, 7, 2),
}

# The opset that it is written in, the one that it goes to, and its nodes.
CASES = [
    (13, 9, "a = ReduceMean<axes=[-1]>(x) b = Softmax(x) c = Concat<axis=-1>(a, b) y = Gather<axis=-2>(c, $last)"),
    (13, 9, "a = Clip(x, $zero) m = ReduceMax<keepdims=0>(x) h = Mul(m, $half) b = Clip(a, , h) y = Pad(b, $pads, $half)"),
    (13, 9, "a = Slice(x, $last, $far, $last, $back) y = Slice(a, $one, $last, $one)"),
    (15, 9, "n = Shape<end=1>(x) y = Slice(x, $far, n, $last)"),
    (13, 10, "y = Slice(x, $one, $last, $last, $two)"),
    (14, 9, "t = Transpose<perm=[3,1,2,0]>(x) y = Trilu(t)"),
    (13, 9, "y = GatherElements<axis=-1>(x, $corner)"),
    (13, 9, "a = CumSum(x, $axis) y = CumSum<reverse=1>(a, $axis)"),
    (13, 9, "y, i = TopK<largest=0>(x, $two)"),
    (13, 9, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    (13, 9, "a = Add(x, x) b = Floor(a) c = Mul(b, $half) r = Round(c) e = Equal(r, c) y = Where(e, x, r)"),
    (13, 9, "f = Floor(x) d = Reciprocal(f) i = IsInf(d) y = Where(i, x, d)"),
    (13, 9, "i = Cast<to=7>(x) m = Mod(i, $back) y = Cast<to=1>(m)"),
    (13, 9, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
    (13, 9, "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
    (13, 9, "y = Resize(x, , $twice)"),
    (13, 9, "y = Resize(x, , $uneven)"),
    (10, 9, "a = Resize(x, $shrunk) y = Slice(a, $last, $far, $last, $back)"),
    (9, 10, 'y = Upsample<mode="linear">(x, $twice)'),
    (13, 10, 'y = Resize<mode="linear">(x, , $uneven)'),
    (13, 9, 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , $twice)'),
    (13, 9, 'y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, , , $size)'),
    (20, 18, "y = AffineGrid($theta, $size)"),
    (20, 9, "t = Mul($theta, $half) y = AffineGrid<align_corners=1>(t, $size)"),
    (20, 17, "m = ReduceMean<keepdims=0>(x) t = Add($theta3, m) g = AffineGrid(t, $volume) y = ReduceSum<keepdims=0>(g, $one)"),
    (20, 17, "m = ReduceMean<keepdims=0>(x) t = Add($theta, m) y = AffineGrid<align_corners=1>(t, $size)"),
    (16, 11, "y = GridSample(x, $grid)"),
    (20, 9, 'y = GridSample<mode="nearest", padding_mode="border", align_corners=1>(x, $grid)'),
    (16, 13, 'y = ScatterElements<axis=-1, reduction="add">(x, $places, $updates)'),
    (18, 9, 'y = ScatterElements<axis=-1, reduction="max">(x, $corner, $few)'),
    (16, 11, 'y = ScatterND<reduction="add">(x, $rows, $planes)'),
]  # fmt: skip


def lowered(model, opset):
    result = onnxfit.optimize(model, opset=opset, verify=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert [entry.version for entry in result.model.opset_import] == [opset]
    return result.model


@pytest.mark.parametrize(("old", "new", "body"), CASES)
def test_the_outputs_stay(old, new, body):
    model = parse(f"g(float[n,4,3,5] x) => (float[a,b,c,d] y) {{ {body} }}", old, **WEIGHTS)
    result = lowered(model, new)
    assert_same_outputs(model, result, lengths={"n": 2})
    axes = [a for node in result.graph.node for a in node.attribute if a.name in ("axis", "axes")]
    assert new >= 11 or min((n for a in axes for n in (a.i, *a.ints)), default=0) >= 0


def test_a_small_static_scatter_needs_no_loop():
    body = 'y = ScatterElements<axis=-1, reduction="add">(x, $places, $updates)'
    model = parse(f"g(float[2,4,3,5] x) => (float[2,4,3,5] y) {{ {body} }}", 16, **WEIGHTS)
    result = lowered(model, 13)
    assert "Loop" not in ops(result)
    assert_same_outputs(model, result)


@pytest.mark.parametrize("lengths", ["23456", "33333", "nmkpq"])
@pytest.mark.parametrize(
    "equation",
    ["abc,cd->abd", "abc,acde->abde", "abcd,cde->abe", "abc,dc->dba", "ab,cb,cd->ad", "ab,c->cab", "abc,b->", "...c,...c"],
)  # fmt: skip
def test_an_einsum_becomes_matmuls(equation, lengths):
    terms = equation.partition("->")[0].replace("...", "ab").split(",")
    spelled = dict(zip("abcde", lengths))
    inputs = ", ".join(f"float[{','.join(map(spelled.get, term))}] x{index}" for index, term in enumerate(terms))
    rank = len(equation.partition("->")[2]) if "->" in equation else 2
    output = f"float[{','.join('?' * rank)}]" if rank else "float"
    names = ", ".join(f"x{index}" for index in range(len(terms)))
    model = parse(f'g({inputs}) => ({output} y) {{ y = Einsum<equation="{equation}">({names}) }}', 13)
    result = lowered(model, 11)
    assert_same_outputs(model, result)
    if equation == "abc,cd->abd":
        assert ops(result) == ["MatMul"]


@pytest.mark.parametrize("kind", ["uint8", "int16", "int32", "uint32", "int64"])
def test_bitwise_ops_hold_for_every_bit(kind):
    limits = np.iinfo(kind)
    body = "y = BitwiseAnd(a, $mask) n = BitwiseNot(a) z = BitwiseOr($mask, n) w = BitwiseXor(a, b)"
    mask = np.array(-6).astype(kind)
    model = parse(f"g({kind}[n] a, {kind}[n] b) => ({kind}[n] y, {kind}[n] z, {kind}[n] w) {{ {body} }}", 18, mask=mask)
    a, b = np.append(RNG.integers(limits.min, limits.max, (2, 50), kind), np.array([[limits.min, limits.max]] * 2, kind), 1)  # fmt: skip
    got = run(onnxfit.optimize(model, opset=13, only=[], verify=False).model, {"a": a, "b": b})
    np.testing.assert_array_equal(got, [a & mask, mask | ~a, a ^ b], strict=True)
