"""Seeded random models. Each tensor's shape is learnt by running the graph so far, not from onnxfit."""

import random

import numpy as np
import onnx
from onnx import helper

from support.models import session

BATCH = 2
AXIS_NAMES = ("batch", "channels", "height", "width")


class Builder:
    def __init__(self, seed, opset=None, rows=None, dynamic_axes=None):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.opset = opset or self.random.choice([9, 11, 13, 17, 18, 21])
        self.graph, self.nodes, self.count = onnx.GraphProto(name="random"), [], 0
        self.dynamic, self.quantized = self.random.random() < 0.3, False
        side = self.random.choice([4, 6])
        equal = self.random.random() < 0.4
        shape = [side] * 4 if equal else [self.random.choice([1, BATCH]), self.random.choice([1, 3, 4]), 8, 6]
        if rows:
            shape = [self.random.choice([1, BATCH]), 4, *rows]
        self.arrays = {"x": self.rng.standard_normal(shape).astype(np.float32)}
        self.feeds = dict(self.arrays)
        if dynamic_axes is None:
            dynamic_axes = [0] if self.dynamic else []
        declared = [AXIS_NAMES[axis] if axis in dynamic_axes else length for axis, length in enumerate(shape)]
        self.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, declared))

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def constant(self, data, dtype=np.int64):
        self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data, dtype), self.name()))
        return self.graph.initializer[-1].name

    def weight(self, *shape):
        return self.constant(self.rng.standard_normal(shape) / 2, np.float32)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def listed(self, op_type, x, key, items, since, **attributes):
        if self.opset >= since:
            return self.op(op_type, x, self.constant(items), **attributes)
        return self.op(op_type, x, **{key: items}, **attributes)

    def model(self, outputs):
        graph = onnx.GraphProto()
        graph.CopyFrom(self.graph)
        graph.node.extend(self.nodes)
        for name in outputs:
            shape = [None] * self.arrays[name].ndim if name in self.arrays else None
            graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def grow(self, step, x):
        """Keeps the step if the runtime can run it and the result is of a handy size. Returns the new tensor."""
        kept = len(self.nodes)
        try:
            y = step(self, x, self.arrays[x].shape)
            (array,) = session(self.model([y])).run(None, self.feeds)
            if 0 < array.size < 40_000 and 1 < array.ndim < 7 and np.abs(array).max() < 1e3:
                self.arrays[y] = array
                onnx.checker.check_model(self.model([y]), full_check=True)
                return y
        except Exception:  # a step that does not fit its input, in whichever way
            pass
        self.arrays = {k: v for k, v in self.arrays.items() if not any(k in n.output for n in self.nodes[kept:])}
        del self.nodes[kept:]
        return x

    def like(self, shape, free_axis=None):
        def key(dims):
            return [d for axis, d in enumerate(dims) if axis != free_axis], len(dims)

        return self.random.choice([name for name, array in self.arrays.items() if key(array.shape) == key(shape)])

    def axis(self, shape):
        return self.random.randrange(-len(shape) if self.opset >= 11 else 0, len(shape))


def transpose(b, x, shape):
    rank = len(shape)
    usual = [[0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]]
    return b.op("Transpose", x, perm=b.random.choice([*usual, *usual, b.random.sample(range(rank), rank)]))


def unary(b, x, shape):
    return b.op(b.random.choice(["Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Identity", "LeakyRelu", "Softsign"]), x)


def binary(b, x, shape):
    return b.op(b.random.choice(["Add", "Mul", "Sub", "Max"]), x, b.like(shape))


def affine(b, x, shape):
    dims = [length if axis and b.random.random() < 0.4 else 1 for axis, length in enumerate(shape)]
    operands = [x, b.weight(*dims[b.random.randrange(len(shape) + 1) :])]
    return b.op(b.random.choice(["Add", "Mul", "Sub"]), *b.random.sample(operands, 2))


def window_attributes(b, shape, pool):
    count, pick = len(shape) - 2, b.random.choice
    kernel = [pick([1, 2, 3, 3, 5]) for _ in range(count)]
    attributes = {"kernel_shape": kernel, "strides": [pick([1, 1, 2, 3]) for _ in range(count)]}
    if b.random.random() < 0.3:
        return attributes | {"auto_pad": pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    if not pool and b.random.random() < 0.3:
        attributes["dilations"] = [pick([1, 2]) for _ in range(count)]
    return attributes | {"pads": [b.random.randrange(size) for size in kernel * 2]}


def conv(b, x, shape):
    attributes, groups = window_attributes(b, shape, pool=False), b.random.choice([1, 1, shape[1]])
    channels = groups * b.random.choice([1, 2]) if groups > 1 else b.random.choice([2, 4, 6])
    bias = [b.weight(channels)] * b.random.randrange(2)
    weight = b.weight(channels, shape[1] // groups, *attributes["kernel_shape"])
    return b.op("Conv", x, weight, *bias, group=groups, **attributes)


def same_conv(b, x, shape):
    size = b.random.choice([1, 1, 3])
    return b.op(
        "Conv",
        x,
        b.weight(shape[1], shape[1], *[size] * (len(shape) - 2)),
        pads=[size // 2] * 2 * (len(shape) - 2),
    )


def conv_transpose(b, x, shape):
    attributes = window_attributes(b, shape, pool=False)
    if "pads" in attributes:
        attributes["output_padding"] = [b.random.randrange(stride) for stride in attributes["strides"]]
    return b.op("ConvTranspose", x, b.weight(shape[1], 4, *attributes["kernel_shape"]), b.weight(4), **attributes)


def pool(b, x, shape):
    attributes = window_attributes(b, shape, pool=True)
    if b.opset >= 10 and "pads" in attributes:
        attributes["ceil_mode"] = b.random.randrange(2)
    if b.random.random() < 0.5:
        return b.op("MaxPool", x, **attributes)
    return b.op("AveragePool", x, count_include_pad=b.random.randrange(2), **attributes)


def pad(b, x, shape):
    mode = b.random.choice(["constant", "constant", "reflect", "edge"])
    pads = [b.random.randrange(-(mode == "constant"), 3) * (axis > 1) for axis in range(len(shape))]
    return b.listed("Pad", x, "pads", pads + [abs(amount) for amount in pads], 11, mode=mode)


def resize(b, x, shape):
    factor = b.random.choice([2, 2, 3, 0.5])
    scales = b.constant([1, 1, *[factor] * (len(shape) - 2)], np.float32)
    if b.opset < 11:
        return b.op("Upsample", x, scales, mode=b.random.choice(["nearest", "linear"]))
    attributes = {
        "mode": b.random.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": b.random.choice(["half_pixel", "asymmetric", "align_corners"]),
        "nearest_mode": b.random.choice(["floor", "ceil", "round_prefer_floor"]),
    }
    return b.op("Resize", x, b.constant([], np.float32), scales, **attributes)


def blocks(b, x, shape):
    return b.op(b.random.choice(["DepthToSpace", "SpaceToDepth"]), x, blocksize=2)


def batch_norm(b, x, shape):
    variance = b.constant(b.rng.uniform(0.5, 2, shape[1]), np.float32)
    return b.op("BatchNormalization", x, *(b.weight(shape[1]) for _ in range(3)), variance)


def layer_norm(b, x, shape):
    return b.op("LayerNormalization", x, b.weight(shape[-1]), b.weight(shape[-1]), epsilon=0.01)


def matmul(b, x, shape):
    width = b.random.choice([shape[-1], 4])
    return b.op("Add", b.op("MatMul", x, b.weight(shape[-1], width)), b.weight(width))


def softmax(b, x, shape):
    return b.op("Softmax", x, axis=b.random.choice([1, b.axis(shape)]))


def reduce(b, x, shape):
    op = b.random.choice(["ReduceMean", "ReduceMax", "ReduceSum", "ReduceL1"])
    axes = sorted(b.random.sample(range(1, len(shape)), b.random.choice([1, 1, 2])))
    return b.listed(op, x, "axes", axes, 13 if op == "ReduceSum" else 18, keepdims=b.random.choice([1, 1, 0]))


def gate(b, x, shape):
    return b.op("Mul", x, b.op("Sigmoid", b.op("GlobalAveragePool", x)))


def concat(b, x, shape):
    axis = b.random.choice([1, b.random.randrange(1, len(shape))])
    return b.op("Concat", x, b.like(shape, axis), axis=axis)


def split(b, x, shape):
    axis = b.random.choice([1, b.random.randrange(1, len(shape))])
    return b.op("Mul", *b.listed("Split", x, "split", [shape[axis] // 2] * 2, 13, axis=axis, outputs=2))


def slice_(b, x, shape):
    axis, start, end = (
        b.random.randrange(1, len(shape)),
        b.random.choice([0, 1, -3]),
        b.random.choice([-1, 3, 2**63 - 1]),
    )
    if b.opset < 10:
        return b.op("Slice", x, starts=[start], ends=[end], axes=[axis])
    bounds = b.random.choice([(start, end, 1), (start, end, 2), (-1, -(2**63), -1)])
    return b.op("Slice", x, *(b.constant([number]) for number in (*bounds[:2], axis, bounds[2])))


def gather(b, x, shape):
    return b.op("Gather", x, b.constant(b.random.choice([0, [1, 0]])), axis=b.random.randrange(1, len(shape)))


def reshape(b, x, shape):
    axis, dims = b.random.randrange(1, len(shape)), list(shape)
    if b.random.random() < 0.5:
        dims[axis : axis + 2] = [-1]
    else:
        dims[axis : axis + 1] = b.random.choice([[2, -1], [-1, 2], [1, -1], [-1, 1]])
    if b.random.random() < 0.5:
        return b.op("Reshape", x, b.constant([0, *dims[1:]]))
    batch = b.op("Gather", b.op("Shape", x), b.constant([0]))
    return b.op("Reshape", x, b.op("Concat", batch, b.constant(dims[1:]), axis=0))


def regroup(b, x, shape):
    """Joins two axes or adds one, by a shape that is computed in full, as exporters write it: with no -1."""
    whole = b.op("Shape", x)
    lengths = [b.op("Gather", whole, b.constant([axis])) for axis in range(len(shape))]
    axis = b.random.randrange(len(shape))
    if axis + 1 < len(shape) and b.random.random() < 0.7:
        lengths[axis : axis + 2] = [b.op("Mul", *lengths[axis : axis + 2])]
    else:
        lengths.insert(axis, b.constant([1]))
    zeros = {"allowzero": b.random.randrange(2)} if b.opset >= 14 else {}
    return b.op("Reshape", x, b.op("Concat", *lengths, axis=0), **zeros)


def flatten(b, x, shape):
    return b.op("Flatten", x, axis=b.random.randrange(1, len(shape)))


def squeeze(b, x, shape):
    return b.listed(b.random.choice(["Squeeze", "Unsqueeze"]), x, "axes", [b.random.randrange(1, len(shape))], 13)


def snap(b, x, kind, scale, zero):
    b.quantized = True
    operands = b.constant(scale, np.float32), b.constant(zero, kind)
    return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *operands), *operands)


def quantized(b, x, shape):
    """An op between Q/DQ pairs. Scales are powers of 2, so that sums are exact in any order."""
    kind, zero = b.random.choice([(np.uint8, 120), (np.uint8, 0), (np.int8, -128), (np.int8, 3)])
    x, choice = snap(b, x, kind, 2**-4, zero), b.random.choice(["conv", "conv", "move", "raw"])
    if choice == "raw":
        dq = b.nodes.pop()
        moved = b.random.choice([transpose, reshape, slice_])(b, dq.input[0], shape)
        return b.op("DequantizeLinear", moved, *dq.input[1:])
    if choice == "move":
        return snap(b, b.random.choice([transpose, reshape, slice_, unary, pool])(b, x, shape), kind, 2**-4, zero)
    size, spatial = b.random.choice([1, 3]), len(shape) - 2
    scales = 2.0 ** -b.rng.integers(6, 9, 4 if b.opset >= 13 else ())
    axis = {"axis": 0} if scales.ndim else {}
    stored = b.constant(b.rng.integers(-60, 60, (4, shape[1], *[size] * spatial)), np.int8)
    weight = b.op("DequantizeLinear", stored, b.constant(scales, np.float32), **axis)
    bias = b.op(
        "DequantizeLinear",
        b.constant(b.rng.integers(-99, 99, 4), np.int32),
        b.constant(scales / 16, np.float32),
        **axis,
    )
    y = b.op("Conv", x, weight, bias, pads=[size // 2] * 2 * spatial)
    return snap(b, b.op("Relu", y) if b.random.random() < 0.5 else y, kind, 2**-4, zero)


def subgraph(b, build, inputs):
    outer, b.nodes = b.nodes, []
    try:
        outputs = [helper.make_value_info(name, onnx.TypeProto()) for name in build()]
        return helper.make_graph(b.nodes, b.name(), inputs, outputs)
    finally:
        b.nodes = outer


def there_and_back(b, x, shape):
    perm = b.random.choice([[0, *range(2, len(shape)), 1], [0, len(shape) - 1, *range(1, len(shape) - 1)]])
    inner = [shape[axis] for axis in perm]
    y = b.random.choice([unary, affine, same_conv, softmax, batch_norm])(b, b.op("Transpose", x, perm=perm), inner)
    return b.op("Transpose", y, perm=np.argsort(perm).tolist())


def branch(b, x, shape):
    first, second = (subgraph(b, lambda: [there_and_back(b, b.like(shape), shape)], []) for _ in range(2))
    varying = b.op("Greater", b.op("ReduceMax", x, keepdims=0), b.constant(b.random.choice([-1e3, 1e3]), np.float32))
    return b.op("If", b.random.choice([varying, b.constant(True, bool)]), then_branch=first, else_branch=second)


def loop(b, x, shape):
    step, proceed, state = b.name(), b.name(), b.name()
    kinds = onnx.TensorProto
    inputs = [
        helper.make_tensor_value_info(*info)
        for info in ((step, kinds.INT64, []), (proceed, kinds.BOOL, []), (state, kinds.FLOAT, None))
    ]

    def body():
        following = b.op("Tanh", b.op("Add", there_and_back(b, state, shape), b.like(shape)))
        return [b.op("Identity", proceed), following, there_and_back(b, following, shape)]

    final, stacked = b.op("Loop", b.constant(2), b.constant(True, bool), x, outputs=2, body=subgraph(b, body, inputs))
    return b.random.choice([final, b.op("Add", final, b.op("Gather", stacked, b.constant(1)))])


def uneven_branch(b, x, shape):
    """The branches give different lengths, and the condition comes from a length."""
    assert b.opset >= 11
    first, second = (subgraph(b, lambda s=step: [s(b, x, shape)], []) for step in (slice_, unary))
    length = b.op("Gather", b.op("Shape", x), b.constant([b.random.randrange(len(shape))]))
    return b.op("If", b.op("Equal", length, b.constant([BATCH])), then_branch=first, else_branch=second)


def selection(b, x, shape):
    """A length that comes from the data, and may be 0."""
    axis = b.random.randrange(len(shape))
    others = [other for other in range(len(shape)) if other != axis]
    peak = b.listed("ReduceMax", "x" if len(shape) == 4 else x, "axes", others, 18, keepdims=0)
    return b.op("Compress", x, b.op("Greater", peak, b.constant(2.3, np.float32)), axis=axis)


def computed_slice(b, x, shape):
    axis = b.random.randrange(len(shape))
    end = b.op("Sub", b.op("Gather", b.op("Shape", x), b.constant([axis])), b.constant([b.random.randrange(3)]))
    return b.op("Slice", x, b.constant([0]), end, b.constant([axis]))


def open_reversal(b, x, shape):
    return b.op("Slice", x, *(b.constant([number]) for number in (-1, 2**63 - 1, b.axis(shape), -1)))


def expand(b, x, shape):
    return b.op("Add", x, b.op("Expand", b.weight(1), b.op("Shape", b.like(shape))))


LOCAL = [
    conv,
    conv,
    same_conv,
    conv_transpose,
    pool,
    pad,
    resize,
    blocks,
    unary,
    binary,
    binary,
    affine,
    batch_norm,
    concat,
    split,
    softmax,
]
ANY = [
    *LOCAL,
    *[transpose] * 8,
    there_and_back,
    layer_norm,
    matmul,
    matmul,
    reduce,
    gate,
    slice_,
    gather,
    reshape,
    reshape,
    squeeze,
    branch,
    loop,
]

# Lengths that are computed, or that only a run can tell.
UNCERTAIN = [regroup, regroup, flatten, uneven_branch, selection, computed_slice, open_reversal, expand]
# Windows refuse an empty image, so only a graph without them can be run on one.
WINDOWLESS = [
    *(step for step in ANY if step not in (conv, same_conv, conv_transpose, pool, gate)),
    *UNCERTAIN * 2,
]


def random_model(seed, steps=ANY, length=14, quantize=False, first=same_conv, **options):
    """Returns the model and an input that it runs on."""
    b, x = Builder(seed, **options), "x"
    steps = [*steps, *[quantized] * (len(steps) // 3)] if quantize and b.opset >= 10 else steps
    x = b.grow(first, x)
    for _ in range(length):
        x = b.grow(b.random.choice(steps), x if b.random.random() < 0.85 else b.random.choice(list(b.arrays)))
    outputs = dict.fromkeys([x, list(b.arrays)[-1], b.random.choice(list(b.arrays)[1:])])
    return b.model([name for name in outputs if name != "x"]), b.feeds


def other_sizes(model, feeds):
    """Inputs with the dynamic axes at 0, 1 and another length, each by itself, that the model runs on."""
    original, rng = session(model), np.random.default_rng(0)
    # A selection is empty by itself. Beside a second 0, a computed Reshape copies lengths at random.
    least = int(any(node.op_type == "Compress" for node in model.graph.node))
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        for length in (least, 1, 2 * feeds["x"].shape[axis]) if dim.dim_param else ():
            shape = list(feeds["x"].shape)
            shape[axis] = length
            resized = {"x": rng.standard_normal(shape).astype(np.float32)}
            try:
                outputs = original.run(None, resized)
            except Exception:  # the runtime's exceptions share no base class
                continue
            if all(np.abs(output).max(initial=0) < 1e4 for output in outputs):
                yield resized


def assert_close(model, result, feeds):
    """Once a model is quantized, a rounding that falls the other way moves a few elements by whole steps."""
    rounds = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    for want, got in zip(session(model).run(None, feeds), session(result).run(None, feeds), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert np.isfinite(want).all()
        assert np.isfinite(got).all()
        wrong = np.abs(got - want) > 2e-4 * np.abs(want).max(initial=1)
        assert wrong.sum() <= (0.02 * wrong.size if rounds else 0)
