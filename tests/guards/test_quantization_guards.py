import pytest
from support.models import IS_OLDEST_RUNTIME
from support.near_misses import Fires, each_case

STEP = 1 / 32


def between(body, shape="1,4,4,4", scale="1/32"):
    """`body` reads a and writes p."""
    return f"""uint8[{shape}] x: a = DequantizeLinear(x, `1/32`, `u8(120)`) {body}
        q = QuantizeLinear(p, `{scale}`, `u8(120)`) y = DequantizeLinear(q, `{scale}`, `u8(120)`)"""


CONV = """w = DequantizeLinear<axis=0>(`np.arange(16, dtype=i8).reshape(4,4,1,1)`, `f32([1,2,4,8])/256`, `i8([0,0,0,0])`)
    b = DequantizeLinear<axis=0>(`i32([9,-9,30,0])`, `f32([1,2,4,8])/8192`, `i32([0,0,0,0])`) p = Conv(a, w, b)"""
TWO_PAIRS = """float[8] x: q = QuantizeLinear(x, `1/32`, `u8(120)`) a = DequantizeLinear(q, `1/32`, `u8(120)`)
    r = QuantizeLinear(a, `1/40`, `u8(128)`) y = DequantizeLinear(r, `1/40`, `u8(128)`)"""
SIXTEEN_BITS = "uint8 => uint16; u8 => u16"

# fmt: off
TABLE = [
    Fires("drop-qdq", between("p = MaxPool<kernel_shape=[2,2]>(a)"), {
        "16 bits, which have no kernel": SIXTEEN_BITS,
        "a negative scale": "1/32 => -1/32",
        "another grid after it": "(p, `1/32` => (p, `1/16`; kernel_shape=[2,2]>(a) => kernel_shape=[1,1]>(a)",
        "signed DepthToSpace": "MaxPool<kernel_shape=[2,2]> => DepthToSpace<blocksize=2>; uint8 => int8; u8 => i8",
        "a computed bound": "x: => x, float low:; MaxPool<kernel_shape=[2,2]>(a) => Clip(a, low)",
        "a reduction of an axis that may be empty": "[1,4,4,4] => [1,4,4,n]; MaxPool<kernel_shape=[2,2]>(a) => ReduceMax(a, `[3]`)",
    }),
    Fires("fuse-qlinear", between(CONV), {
        "16 bits": SIXTEEN_BITS,
        "a computed scale": "x: => x, float[4] s:; `f32([1,2,4,8])/256` => s",
        "a zero point for each channel": "i8([0,0,0,0]) => i8([0,1,0,2])",
        **({} if IS_OLDEST_RUNTIME else {"a bias with a zero point": "i32([0,0,0,0]) => i32([5,5,5,5])"}),
        "an input scale for each channel": "(x, `1/32`, `u8(120)`) => (x, `f32([1,2,3,4])`, `u8([1,2,3,4])`)",
    }, step=STEP),
    Fires("fuse-qlinear", between("w = DequantizeLinear<axis=-1>(`np.ones((4,4), i8)`, `f32([1,2,4,8])/256`) p = MatMul(a, w)"), {
        "a batched weight with several scales": "(4,4), => (4,4,4),",
        "a blocked weight": "axis=-1 => axis=-1, block_size=2; f32([1,2,4,8]) => np.ones((4,2), f32)",
    }, step=STEP),
    Fires("fuse-microsoft", between("p = AveragePool<kernel_shape=[2,2]>(a)"), {
        "a dilated pool": "AveragePool< => AveragePool<dilations=[2,2],",
        "a pool that rounds up": "AveragePool< => AveragePool<ceil_mode=1, strides=[3,3],",
    }, step=STEP),
    Fires("fuse-microsoft", between("p = Softmax(a)", scale="1/256").replace("120", "0"), {
        "a Softmax with another scale": "1/256 => 1/100",
    }, step=STEP),
    Fires("fold-q", "float[2] x: q = QuantizeLinear(`f32([1,2])`, `f32(.3)`, `u8(1)`) d = Cast<to=1>(q) y = Add(x, d)", {
        "float16, which rounds its division": "f32 => f16",
    }),
    Fires("fold-dq", "float[2] x: d = DequantizeLinear(`i8([1,2])`, `0.5`) y = Add(x, d)", {
        "a negative scale": "0.5 => -0.5",
        "computed integers": "x: => x, int8[2] i:; `i8([1,2])` => i",
        "a type that was not listed": "i8 => u8",
    }, options={"options": {"fold-dq": {"types": ["int8"]}}}),
    Fires("quantize-weights", between("p = Gemm(a, `np.eye(4, dtype=f32)`, `(4,)`)", "4,4"), {
        "an infinite weight": "np.eye(4, dtype=f32) => np.full((4,4), inf, f32)",
        "a bias for each row": "`(4,)` => `(4,4)`",
        "a float input": "uint8 => float; DequantizeLinear(x, `1/32`, `u8(120)`) => Abs(x)",
        "a float result": "q = QuantizeLinear(p, => t = Tanh(p) q = QuantizeLinear(t,",
        "a computed weight": "x: => x, float[4,4] w:; `np.eye(4, dtype=f32)` => w",
    }, step=2 * STEP),
    Fires("dq-q-pairs", between("").replace("(p,", "(a,"), {"a scale for each channel": "`1/32`, `u8(120)` => `f32([1,2,3,4])`, `u8([1,2,3,4])`"}),
    Fires("merge-unequal-pairs", TWO_PAIRS, {
        "a first pair that rescales": "(q, `1/32` => (q, `1/16`",
        "a second pair that rescales": "(r, `1/40` => (r, `1/16`",
        "a negative first scale": "1/32 => -1/32",
        "a negative second scale": "1/40 => -1/40",
        "ranges that only touch": "120 => 0; 128 => 255",
        "integers that are returned": "r = => z =; (r, => (z,",
        "integers that are read": "y = => z = Cast<to=1>(r) y =",
    }, step=2 * STEP),
    Fires("propagate-qdq", "uint8[1,4,4,4] x: a = DequantizeLinear(x, `0.5`) y = MaxPool<kernel_shape=[2,2]>(a)", {
        "indices after a DQ": "y = => y, z =",
        "a scale for each channel": "`0.5` => `f32([1,2,3,4])`",
    }),
    Fires("propagate-qdq", "float[1,4,4,4] x: p = MaxPool<kernel_shape=[2,2]>(x) y = QuantizeLinear(p, `0.5`)", {
        "indices before a Q, which rounding would tie": "p = => p, z =",
    }),
]
FOUR_BITS = Fires("fuse-microsoft", """float[3,512] x:
    w = DequantizeLinear<axis=0, block_size=32>(`np.ones((512,32), "int4")`, `np.full((16,32), .5, f32)`) y = MatMul(x, w)""", {
    "blocks of 8": "=32 => =8; (16,32) => (64,32)",
    "blocks of 48": "=32 => =48; (16,32) => (11,32)",
    "blocks of 512": "=32 => =512; (16,32) => (1,32)",
    "blocks along the outputs": "axis=0 => axis=1; (16,32) => (512,1)",
    "8 bits": "int4 => int8",
    "a negative scale": ".5 => -.5",
    "computed scales": "x: => x, float[16,32] s:; `np.full((16,32), .5, f32)` => s",
    "a batched weight": "(512,32) => (32,512,2); (16,32) => (1,512,2)",
    "a shared weight": "y = => z = Abs(w) y =",
})
# fmt: on


@each_case(TABLE)
def test_one_edit_stops_the_pass(case, miss):
    case.check(miss)


@each_case([FOUR_BITS])
def test_one_edit_stops_the_four_bit_kernel(case, miss):
    pytest.importorskip("onnx", minversion="1.19", reason="it has no NumPy type for four bits")
    case.check(miss)
