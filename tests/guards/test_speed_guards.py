from support.near_misses import Fires, each_case

CPU = {"target": "cpu"}
ATTENTION = "float[2,2,5,4] q, float[2,2,6,4] k, float[2,2,6,4] v: y = Attention(q, k, v)"

# fmt: off
TABLE = [
    Fires("fast-elementwise", "float[1,4,32,32] x: y = PRelu(x, `f32([[[.1]],[[.2]],[[.3]],[[.4]]])`)", {
        "a computed slope": "x: => x, float[4,1,1] s:; `f32([[[.1]],[[.2]],[[.3]],[[.4]]])` => s",
        "a small tensor": "32,32 => 2,2",
    }, options=CPU),
    Fires("fast-elementwise", "float[512,3,3] x: y = Sub(x, `(3,)`)", {
        "a number for each row": "(3,) => (3,1)",
        "a constant that adds an axis": "(3,) => (1,1,1,3)",
        "a single number": "(3,) => (1,)",
    }, options=CPU),
    Fires("spell-softmax", "float[2,8,16,16] x: y = Softmax<axis=1>(x)", {
        "an axis that may be empty": "[2,8, => [2,n,",
        "float64": "float => double",
        "a quantized input": "float => uint8; y = Softmax<axis=1>(x) => a = DequantizeLinear(x, `0.5`) y = Softmax<axis=1>(a)",
    }, options=CPU),
    Fires("merge-siblings", "float[1,4,4,4] x: a = Conv<group=1>(x, `(4,4,1,1)`) b = Conv<group=1>(x, `np.ones((4,4,1,1), f32)`) y = Concat<axis=1>(a, b)", {
        "results joined by rows": "axis=1 => axis=2",
        "grouped Convs": "group=1 => group=2; 4,4,1,1 => 4,2,1,1",
    }),
    Fires("split-conv-outputs", "float[1,32,64,64] x: c = Conv(x, `(64,32,1,1)`) y, z = Split<axis=1, num_outputs=2>(c)", {
        "a Split of rows": "axis=1 => axis=2",
        "a sum with an input, which would have to be cut": "x: => x, float[1,64,64,64] w:; c = Conv(x, `(64,32,1,1)`) => b = Conv(x, `(64,32,1,1)`) c = Add(b, w)",
    }, options=CPU),
    Fires("conv-before-shuffle", "float[1,64,8,8] x: d = DepthToSpace<blocksize=2>(x) y = Conv<pads=[1,1,1,1]>(d, `(2,16,3,3)`)", {
        "a stride": "Conv< => Conv<strides=[2,2],",
        "groups": "Conv< => Conv<group=2,; (2,16, => (2,8,",
    }, options=CPU),
    Fires("conv-before-shuffle", "float[1,16,8,8] x: c = Conv(x, `(64,16,1,1)`) d = DepthToSpace<blocksize=2>(c) y = PRelu(d, `(16,1,1)`)", {
        "a slope for each column": "`(16,1,1)` => `(16,)`",
    }, options=CPU),
    Fires("fast-upsampling", "float[1,8,6] x: y = ConvTranspose<strides=[4]>(x, `(8,16,8)`)", {
        "groups": "strides => group=2, strides",
        "a computed weight": "x: => x, float[8,16,8] w:; `(8,16,8)` => w",
        "a stated output shape": "strides => output_shape=[26], strides",
        "a shared weight": "(8,16,8) => (8,32,8); y = => z = ConvTranspose(x, `(8,32,8)`) y =",
    }, options=CPU),
    Fires("fast-upsampling", 'float[2,5,9,13] x: t = Tanh(x) y = Resize<mode="linear">(t, , `f32([1,1,4.3,5.5])`)', {
        "cubic": "linear => cubic",
        "a shrinking axis": "4.3,5.5 => .9,50",
        "antialiasing": "<mode => <antialias=1, mode",
        "symmetric coordinates": '<mode => <coordinate_transformation_mode="half_pixel_symmetric", mode',
        "a dynamic height": "9,13 => h,13",
        "a dynamic width": "9,13 => 9,w",
        "computed factors": "y = Resize => s = Abs(`f32([1,1,4.3,5.5])`) y = Resize; , `f32([1,1,4.3,5.5])`) => , s)",
    }, options=CPU),
    Fires("decompose", "float[1,2,5,5] x: y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", {
        "a pool that rounds up": "AveragePool< => AveragePool<ceil_mode=1, strides=[3,3],",
        "a quantized pool": "float => uint8; y = => a = DequantizeLinear(x, `0.5`) y =; >(x) => >(a)",
    }, options={"target": "nnapi"}),
    Fires("fuse-attention", """float[2,2,300,4] q, float[2,2,4,300] k, float[2,2,300,4] v, float[2,1,1,300] mask:
        s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)""", {
        "two masks": "m = Add(s, mask) => n = Add(s, mask) m = Add(n, mask)",
        "five axes": "[2,2, => [2,2,2,; [2,1,1, => [2,1,1,1,",
        "a mask with more queries": "[2,2,300,4] q => [2,2,1,4] q; [2,1,1,300] => [2,1,300,300]",
        "a dynamic width": "[2,2,300,4] v => [2,2,300,w] v",
        "spelled out in float64": "float => double",
    }, options=CPU),
    Fires("fuse-attention", ATTENTION, {
        "heads that share keys": "[2,2,6,4] => [2,1,6,4]",
        "a mask": "(q, k, v) => (q, k, v, `(5,6)`)",
        "a cache that is returned": "y = Attention(q, k, v) => y, z, w = Attention(q, k, v, , `(2,2,1,4)`, `(2,2,1,4)`)",
        "a dynamic number of heads": "[2,2, => [2,h,",
        "float16": "float => float16",
    }, opset=23, options=CPU),
]
# fmt: on


@each_case(TABLE)
def test_one_edit_stops_the_pass(case, miss):
    case.check(miss)
