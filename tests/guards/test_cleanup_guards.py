from support.near_misses import Fires, each_case

LAYER_NORM = """float[2,4,4] x: m = ReduceMean(x, `[2]`) c = Sub(x, m) s = Mul(c, c) v = ReduceMean(s, `[2]`)
    e = Add(v, `1e-5`) r = Sqrt(e) y = Div(c, r)"""

# fmt: off
TABLE = [
    Fires("fold-affine", "float[2,4,4,4] x: c = Conv(x, `(4,4,3,3)`, `(4,)`) y = Mul(c, `(4,1,1)`)", {
        "a factor of higher rank": "(4,1,1) => (1,1,1,1,1)",
        "a factor that adds channels": "(4,4,3,3) => (1,4,3,3); (4,) => (1,)",
        "a computed bias": "x: => x, float[4] b:; `(4,)` => b",
        "a quantized weight": "c = Conv(x, `(4,4,3,3)` => w = DequantizeLinear(`np.ones((4,4,3,3), i8)`, `0.5`) c = Conv(x, w",
        "a shared weight": "[2,4,4,4] => [2,64,4,4]; (4,4,3,3) => (4,64,3,3); y = => z = Conv(x, `(4,64,3,3)`) y =",
        "a division by zero": "Mul(c, `(4,1,1)`) => Div(c, `0.0`)",
        "an infinite shift": "Mul(c, `(4,1,1)`) => Add(c, `-inf`)",
    }),
    Fires("fold-affine", "float[2,4,4] x: p = MatMul(x, `(4,4)`) y = Mul(p, `(4,)`)", {
        "a norm over the tokens": "Mul(p, `(4,)`) => BatchNormalization(p, `(4,)`, `(4,)`, `(4,)`, `f32([1,2,3,4])`)",
        "integers": "float => int32; `(4,4)` => `np.ones((4,4), i32)`; Mul(p, `(4,)`) => Div(p, `i32(3)`)",
    }),
    Fires("fold-affine", "float[2,4] x: p = Gemm(x, `(4,4)`) y = BatchNormalization(p, `(4,)`, `(4,)`, `(4,)`, `f32([1,2,3,4])`)", {
        "a computed scale": "x: => x, float[4] s:; (p, `(4,)` => (p, s",
    }),
    Fires("fold-affine", "float16[1,2,3,3] x: c = Conv(x, `np.ones((1,2,1,1), f16)`, `f16([1])`) y = Add(c, `f16(2)`)", {
        "a bias that would overflow": "f16([1]) => f16([60000]); f16(2) => f16(60000)",
    }),
    Fires("fold-affine", "float16[1,2,3,3] x: a = Mul(x, `f16(1/64)`) y = Conv(a, `np.full((1,2,1,1), .5, f16)`)", {
        "a shift before a float16 Conv": "Mul => Add",
    }),
    Fires("fold-affine", "float[1,4,4,4] x: a = Mul(x, `(4,1,1)`) y = Conv(a, `(2,4,1,1)`)", {
        "a factor for each column": "`(4,1,1)` => `(4,)`",
        "a factor that spreads one channel": "[1,4,4,4] => [1,1,4,4]",
    }),
    Fires("fold-affine", "float[1,4,4,4] x: a = Gather<axis=1>(x, `[2,0,3,1]`) y = Conv(a, `(4,4,1,1)`)", {
        "an order of rows": "axis=1 => axis=2",
        "a repeated channel": "[2,0,3,1] => [2,0,2,1]",
        "some of the channels": "[1,4,4,4] => [1,6,4,4]",
        "a grouped Conv": "Conv(a, `(4,4,1,1)` => Conv<group=2>(a, `(4,2,1,1)`",
        "a computed weight": "x: => x, float[4,4,1,1] w:; `(4,4,1,1)` => w",
        "a shared weight": "(4,4,1,1) => (512,4,1,1); y = => z = Conv(x, `(512,4,1,1)`) y =",
    }),
    Fires("fuse-activations", "float[2,3] x: p = Relu(x) n = Min(x, `0.0`) s = Mul(n, `(3,)`) y = Add(p, s)", {
        "a slope that enlarges the input": "(3,) => (4,1,3)",
    }),
    Fires("fuse-activations", "float[2,3] x: a = Add(x, `f32(.5)`) y = Clip(a, `f32(0)`, `f32(1)`)", {
        "float64": "float => double; f32 => f64",
    }),
    Fires("chains", "float[9] x: a = Slice(x, `[1]`, `[8]`, `[0]`, `[1]`) y = Slice(a, `[2]`, `[6]`, `[0]`, `[2]`)", {
        "the first reverses": "`[1]`, `[8]`, `[0]`, `[1]` => `[8]`, `[-99]`, `[0]`, `[-1]`",
        "the second reverses": "`[2]`, `[6]`, `[0]`, `[2]` => `[6]`, `[-99]`, `[0]`, `[-1]`",
        "a dynamic length": "float[9] => float[n]",
        "a computed first start": "x: => x, int64[1] i:; (x, `[1]` => (x, i",
        "a computed second start": "x: => x, int64[1] i:; (a, `[2]` => (a, i",
    }),
    Fires("chains", "float[2,2] x, float[2,2] w: c = Concat<axis=0>(x, w) y = Slice(c, `[0]`, `[2]`, `[0]`)", {
        "a Slice of the other axis": "axis=0 => axis=1",
        "a Slice of two axes": "`[0]`, `[2]`, `[0]` => `[0,0]`, `[2,1]`, `[0,1]`",
    }),
    Fires("chains", "float[2,4] x, float[2,4] w: c = Concat<axis=0>(x, w) y, z = Split<axis=0>(c, `[2,2]`)", {
        "a Split elsewhere": "[2,2] => [1,3]",
        "a Split of the other axis": "Split<axis=0> => Split<axis=1>",
    }),
    Fires("chains", "int16[4] x: a = Cast<to=1>(x) y = Cast<to=6>(a)", {"an integer out of range": "to=6 => to=2"}),
    Fires("chains", "float[6] x: a = Pad(x, `[1,2]`) y = Pad(a, `[2,1]`)", {
        "a crop and then a Pad": "[1,2] => [-1,2]",
        "two reflections": 'Pad => Pad<mode="reflect">',
        "computed first widths": "a = Pad(x, `[1,2]`) => s = Shape(x) w = Concat<axis=0>(s, s) a = Pad(x, w)",
        "computed second widths": "y = Pad(a, `[2,1]`) => s = Shape(x) w = Concat<axis=0>(s, s) y = Pad(a, w)",
    }),
    Fires("chains", "float[6] x: a = Max(x, `f32(0)`) y = Min(a, `f32(1)`)", {
        "no upper bound, so that an infinity stays": "Min => Max",
        "float64": "float => double; f32 => f64",
        "a computed bound": "x: => x, float b:; `f32(1)` => b",
    }),
    Fires("chains", "float[6] x: a = Mul(x, `f32(3)`) y = Mul(a, `f32(5)`)", {"float16": "float => float16; f32 => f16"}),
    Fires("idioms", "float[2] x: c = ConstantOfShape<value=float[1]{1}>(`[2]`) i = Cast<to=6>(c) y = Gather(x, i)", {
        "a fill that a Cast would round": "{1} => {1.5}",
    }),
    Fires("idioms", "float[3,3,3] x: r = ReduceSum<keepdims=0>(x, `[1]`) y = Unsqueeze(r, `[-2]`)", {
        "another axis is put back": "[-2] => [0]",
        "the axis was kept": "keepdims=0 => keepdims=1; [-2] => [-3]",
    }),
    Fires("idioms", "float[3,2] x, float[3,2] u: y = ScatterND(x, `[[0],[1],[2]]`, u)", {
        "a scatter that adds": 'ScatterND => ScatterND<reduction="add">',
        "a scatter of one element": "[3,2] x => [2,2] x; [3,2] u => [1] u; [[0],[1],[2]] => [[0,1]]",
    }),
    Fires("idioms", "float[6,2] x: s = SplitToSequence(x, `2`) y = SequenceAt(s, `0`)", {
        "a sequence of dynamic length": "[6,2] => [n,2]",
        "keepdims=0 beside a split": "SplitToSequence(x, `2`) => SplitToSequence<keepdims=0>(x, `[2,4]`)",
    }),
    Fires("idioms", "float[4,2] x: y = Slice(x, `[0]`, `[1]`) z = Slice(x, `[1]`, `[4]`)", {
        "Slices of a DQ, whose groups have to stay apart": "float[4,2] x: => uint8[4,2] i: x = DequantizeLinear(i, `0.5`)",
        "Slices of a weight": "x: => i:; (x, => (`(4,2)`,",
    }),
    Fires("ceil-mode", "float[1,2,3,3] x: y = MaxPool<kernel_shape=[4,4], strides=[4,4], ceil_mode=1>(x)", {
        "indices that are read": "y = => y, z =",
        "a window with gaps": "kernel_shape=[4,4] => kernel_shape=[3,4], dilations=[2,1]",
        "an LpPool": "MaxPool => LpPool",
        "a narrow window": "kernel_shape=[4,4] => kernel_shape=[4,2]; ceil_mode=1 => ceil_mode=0",
    }, opset=22),
    Fires("ceil-mode", "float[1,2,6] x: y = MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x)", {
        "indices into rows that would be cut off": "y = => y, z =",
    }),
    Fires("fuse-layer-norm", LAYER_NORM, {
        "a variance over another axis": "(s, `[2]`) => (s, `[1]`)",
        "axes that are not the last": "[2]` => [1]`",
        "a dynamic width": "[2,4,4] => [2,4,n]",
        "float64": "float => double; `1e-5` => `f64(1e-5)`",
    }),
    Fires("fuse-layer-norm", "float[2,4,4] x: n = LayerNormalization(x, `(4,)`, `f32([1,2,3,4])`) y = Mul(n, `(1,4)`)", {
        "a factor for each token": "(1,4) => (4,1)",
        "a factor that adds an axis": "(1,4) => (1,1,1,4)",
        "a mean that is read": "n = => n, z =",
        "a computed scale": "x: => x, float[4] s:; `(4,)` => s",
        "a computed bias": "x: => x, float[4] b:; `f32([1,2,3,4])` => b",
    }),
    Fires("fold-pads", "float[1,2,5,5] x: p = Pad(x, `[0,0,1,1,0,0,1,1]`, `-inf`) y = MaxPool<kernel_shape=[2,2]>(p)", {
        "a pool that rounds up": "MaxPool< => MaxPool<ceil_mode=1, strides=[2,2],",
        "indices that are read": "y = => y, z =",
        "a dilated pool": "MaxPool< => MaxPool<dilations=[2,2],",
        "padding as wide as the window": "0,0,1,1] => 0,0,2,2]",
        "computed widths": "p = Pad(x, `[0,0,1,1,0,0,1,1]` => s = Shape(x) w = Concat<axis=0>(s, s) p = Pad(x, w",
    }),
    Fires("fuse-gemm", "float[1,3] x: p = MatMul(x, `(3,4)`) y = Add(p, `(4,)`)", {"a bias that adds rows": "(4,) => (2,4)"}),
    Fires("flatten-linear", "float[2,12] x: r = Reshape(x, `[2,3,4]`) p = MatMul(r, `(4,4)`) a = Add(p, `(4,)`) y = Reshape(a, `[0,-1]`)", {
        "a bias for each token": "(4,) => (3,4)",
        "a batched weight": "(4,4) => (2,4,4); (4,) => f32([[1,2,3,4]] * 4); [2,12] => [2,16]; [2,3,4] => [2,4,4]",
        "integers": "float => int32; `(4,4)` => `np.ones((4,4), i32)`; `(4,)` => `np.ones(4, i32)`",
        "two dynamic axes": "[2,12] => [n,t,2,2]; [2,3,4] => [0,0,4]; [0,-1] => [0,0,2,2]",
    }),
    Fires("absorb-transposes", "float[2,3] x: g = Gemm(x, `(3,2)`, `(2,)`) y = Transpose<perm=[1,0]>(g)", {
        "a Transpose that swaps nothing": "[1,0] => [0,1]",
        "a computed bias": "x: => x, float[2] b:; `(2,)` => b",
        "a batched product": "[2,3] x => [3] x; Gemm(x, `(3,2)`, `(2,)`) => MatMul(x, `(2,3,2)`)",
    }),
    Fires("pixel-layers", "float[2,4,1,1] x: t = Transpose<perm=[0,2,3,1]>(x) y = MatMul(t, `(4,3)`)", {
        "a computed weight": "x: => x, float[4,3] w:; `(4,3)` => w",
        "a batched weight": "(4,3) => (1,4,3)",
        "a column of pixels": "[0,2,3,1] => [0,1,2,3]; (4,3) => (1,3)",
        "float64": "float => double; `(4,3)` => `np.ones((4,3))`",
    }),
]
# fmt: on


@each_case(TABLE)
def test_one_edit_stops_the_pass(case, miss):
    case.check(miss)
