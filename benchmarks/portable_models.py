"""Small generated models, each of a kind that a rewrite for ONNX Runtime would make worse on another runtime."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import onnx

LAST = "Transpose <perm = [0,2,3,1]>"
FIRST = "Transpose <perm = [0,3,1,2]>"
HEADS = "Transpose <perm = [0,2,1,3]>"

# w[dims] is a random weight, i[...] an int64 constant and f[...] a float one.
MODELS = {
    "convnext_block": f"""(float[1,48,56,56] x) => (float[1,48,56,56] y) {{
        d = Conv <group = 48, pads = [3,3,3,3]> (x, w[48,1,7,7], w[48])  t = {LAST} (d)
        n = LayerNormalization (t, w[48], w[48])  a = MatMul (n, w[48,192])  b = Add (a, w[192])  r = Relu (b)
        c = MatMul (r, w[192,48])  e = Add (c, w[48])  s = Mul (e, w[48])  u = {FIRST} (s)  y = Add (x, u) }}""",
    "channels_last_gate": f"""(float[1,56,56,32] x) => (float[1,56,56,32] y) {{
        a = MatMul (x, w[32,96])  b = Relu (a)  t = {FIRST} (b)
        d = Conv <group = 96, pads = [1,1,1,1]> (t, w[96,1,3,3])  u = {LAST} (d)  m = ReduceMean (u, i[1,2])
        p = MatMul (m, w[96,24])  q = Sub (p, w[1,1,1,24])  r = Relu (q)  s = MatMul (r, w[24,96])  g = Sigmoid (s)
        k = Mul (u, g)  y = MatMul (k, w[96,32]) }}""",
    "attention": f"""(float[1,196,96] x) => (float[1,196,96] y) {{
        n = LayerNormalization (x, w[96], w[96])
        q1 = MatMul (n, w[96,96])  q2 = Add (q1, w[96])  q3 = Reshape (q2, i[1,196,-1,32])  q = {HEADS} (q3)
        k1 = MatMul (n, w[96,96])  k2 = Add (k1, w[96])  k3 = Reshape (k2, i[1,196,-1,32])  k = {LAST} (k3)
        v1 = MatMul (n, w[96,96])  v2 = Add (v1, w[96])  v3 = Reshape (v2, i[1,196,-1,32])  v = {HEADS} (v3)
        s = MatMul (q, k)  z = Mul (s, f[0.177])  p = Softmax (z)  o = MatMul (p, v)  same = Reshape (o, i[1,-1,196,32])
        t = {HEADS} (same)  r = Reshape (t, i[1,196,96])  e = MatMul (r, w[96,96])  y = Add (x, e) }}""",
    "patches": f"""(float[1,64,32,32] x) => (float[1,4,256,64] y) {{
        c = Conv (x, w[64,64,1,1])  r = Reshape (c, i[1024,2,16,2])  t = {HEADS} (r)  p = Reshape (t, i[1,64,256,4])
        u = Transpose <perm = [0,3,2,1]> (p)  y = LayerNormalization (u, w[64], w[64]) }}""",
    "channels_last_upsampling": f"""(float[1,48,48,32] x) => (float[1,96,96,32] y) {{
        a = LayerNormalization (x, w[32], w[32])  t = {FIRST} (a)  p = PRelu (t, w[32,1,1])
        r = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (p, "", f[1,1,2,2])
        u = {LAST} (r)  y = LayerNormalization (u, w[32], w[32]) }}""",
}

_CONSTANT = re.compile(r"\b([wif])\[([-\d.,]+)\]")


def generated(folder: Path) -> list[Path]:
    paths = [folder / f"{name}.onnx" for name in MODELS]
    for path in paths:
        onnx.save(_parsed(MODELS[path.stem]), path)
    return paths


def _parsed(text: str) -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    constants: list[onnx.TensorProto] = []

    def stored(match: re.Match[str]) -> str:
        numbers = np.array(match[2].split(","), float)
        if match[1] == "w":
            array = (0.2 * rng.standard_normal(numbers.astype(int))).astype(np.float32)
        else:
            array = numbers.astype(np.int64) if match[1] == "i" else numbers.astype(np.float32).squeeze()
        constants.append(onnx.numpy_helper.from_array(array, f"constant{len(constants)}"))
        return constants[-1].name

    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {_CONSTANT.sub(stored, text)}')
    model.graph.initializer.extend(constants)
    return model
