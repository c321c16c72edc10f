"""Compares the resize that --frame-size puts into a model with OpenCV's and Pillow's.

    python benchmarks/frames.py PHOTO

It needs opencv-python-headless and pillow. The photo is first scaled to 1920x1080, to stand for a camera's frame.
"""

from __future__ import annotations

import os
import sys
import timeit
from functools import partial

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import cv2
import numpy as np
import onnx
import onnxruntime
from PIL import Image

import onnxfit

FRAME = (1920, 1080)
SIZES = ((224, 224), (320, 320), (640, 360), (640, 640))
SHOWS_ITS_INPUT = """<ir_version: 10, opset_import: ["": 21]>
g (float[1,3,{1},{0}] x) => (float[1,3,{1},{0}] y) {{ y = Relu (x) }}"""


def fitted(size: tuple[int, int]) -> onnxruntime.InferenceSession:
    model = onnx.parser.parse_model(SHOWS_ITS_INPUT.format(*size))
    frames = {"frame_size": FRAME, "frame_fit": "stretch", "input_layout": "nhwc", "input_type": "uint8"}
    result = onnxfit.optimize(model, current_layout="nchw", **frames)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(result.model.SerializeToString(), options)


def with_opencv(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR).transpose(2, 0, 1).astype(np.float32, order="C")


def main(photo: str) -> None:
    cv2.setNumThreads(1)
    picture = Image.open(photo).convert("RGB").resize(FRAME, Image.Resampling.LANCZOS)
    frame = np.asarray(picture)
    print("| Model's size | From OpenCV: mean, largest | From Pillow: mean, largest | In the model | With OpenCV |")
    print("|---|--:|--:|--:|--:|")
    for size in SIZES:
        ours = partial(fitted(size).run, None, {"x": frame[None]})
        opencv = partial(with_opencv, frame, size)
        pillow = np.asarray(picture.resize(size, Image.Resampling.BILINEAR)).transpose(2, 0, 1)
        gaps = [np.abs(ours()[0][0] - other) for other in (opencv(), pillow)]
        times = [min(timeit.repeat(run, number=1, repeat=50)) for run in (ours, opencv)]
        cells = [*(f"{gap.mean():.2f}, {gap.max():.0f}" for gap in gaps), *(f"{1000 * t:.1f} ms" for t in times)]
        print(f"| {size[0]}x{size[1]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1])
