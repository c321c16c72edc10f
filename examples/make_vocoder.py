"""Writes a tiny vocoder for whole signals, which turns each frame of 16 features into 32 samples.

    python examples/make_vocoder.py vocoder.onnx

The weights are seeded noise.
"""

from __future__ import annotations

import argparse
import math

import numpy as np
import onnx

TEXT = """
<ir_version: 8, opset_import: ["": 17]>
vocoder (float[1,16,frames] mel) => (float[1,1,samples] audio) {
    wide = Conv<pads=[3,3]>(mel, first)
    active = LeakyRelu(wide)
    fine = ConvTranspose<strides=[32], pads=[16,16]>(active, upsampling)
    inner = LeakyRelu(fine)
    change = Conv<dilations=[3], pads=[3,3]>(inner, residual)
    sum = Add(fine, change)
    wave = Conv<pads=[3,3]>(sum, last)
    audio = Tanh(wave)
}
"""
WEIGHTS = {"first": (32, 16, 7), "upsampling": (32, 8, 64), "residual": (8, 8, 3), "last": (1, 8, 7)}


def build() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(TEXT), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        taps = rng.standard_normal(shape) / math.sqrt(shape[1] * shape[2])
        model.graph.initializer.append(onnx.numpy_helper.from_array(taps.astype(np.float32), name))
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    onnx.save(build(), parser.parse_args().output)
