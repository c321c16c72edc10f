"""Small QDQ models."""

import numpy as np
import onnx

from support.models import draw, parse, run

SCALES = np.float32([1, 2, 4, 8]) / 256
WEIGHTS = {
    **{
        "s": 1 / 32,
        "s2": 1 / 16,
        "bad": -1 / 32,
        "prob": 1 / 256,
        "u": np.uint8(120),
        "u0": np.uint8(0),
        "i": np.int8(-8),
    },
    **{
        "w": np.random.default_rng(0).integers(-60, 60, (4, 4, 1, 1)).astype(np.int8),
        "ws": SCALES,
        "f": (4, 4, 1, 1),
        "fb": (4,),
    },
    **{
        "b": np.int32([100, -200, 300, 0]),
        "bs": SCALES / 32,
        "flat": [-1, 4],
        "zero": 0.0,
        "six": 6.0,
        "ten": 10.0,
    },
    **{
        "m": np.random.default_rng(1).integers(-60, 60, (4, 4)).astype(np.int8),
        "up": np.float32([1, 1, 2, 2]),
    },
}
CONV = "k = DequantizeLinear <axis = 0> ($w, $ws)  c = DequantizeLinear <axis = 0> ($b, $bs)  p = Conv (a, k, c)"
MATRIX = "k = DequantizeLinear <axis = 1> ($m, $ws)"


def pair(x, y, grid="$s, $u"):
    return f"{y}_q = QuantizeLinear ({x}, {grid})  {y} = DequantizeLinear ({y}_q, {grid})"


def between(body, grid="$s, $u", out=None):
    """`body` reads `a` and writes `p`, between two Q/DQ pairs."""
    return f"{pair('x', 'a', grid)}  {body}  {pair('p', 'y', out or grid)}"


def model(body, shape=(2, 4, 6, 4), opset=21, kind="float", **weights):
    """From x to y, with the output as the runtime finds it."""
    built = parse(f"g ({kind}{list(shape)} x) => (y) {{ {body} }}", opset, **(WEIGHTS | weights))
    (array,) = run(built, draw(built))
    built.graph.output[0].type.CopyFrom(
        onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
    )
    return built
