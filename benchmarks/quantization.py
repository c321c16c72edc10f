"""Quantizes an image classifier with onnxfit, ONNX Runtime's quantizer and NNCF, and compares the results.

    python benchmarks/quantization.py MODEL OUT_FOLDER [--photos FOLDER] [--mean R,G,B] [--std R,G,B]

MODEL is a file, or one of the names resnet50, mobilenetv3 and vit, and takes [1, 3, 224, 224]. Every tool gets the same
32 crops of half of the photos, and is measured on 64 crops of the others. Files that are in OUT_FOLDER already are not
made again. Prints Markdown.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"  # otherwise NNCF sends usage logs

import models
import numpy as np
import onnx
import speed
from PIL import Image
from speed import Feeds

import onnxfit

SIDE = 224
CALIBRATION, TESTS = 32, 64
BUNDLED = {
    "skimage": ["coffee.png", "chelsea.png", "motorcycle_left.png", "rocket.jpg", "coins.png", "astronaut.png"],
    "sklearn": ["china.jpg", "flower.jpg"],
}


def bundled_photos() -> list[Path]:
    """Those in the wheels of scikit-image and scikit-learn."""
    roots = {package: Path(find_spec(package).origin).parent for package in BUNDLED}
    return [next(roots[package].rglob(name)) for package, names in BUNDLED.items() for name in names]


def crops(paths: list[Path], count: int, mean: np.ndarray, std: np.ndarray) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    found = []
    for index in range(count):
        photo = Image.open(paths[index % len(paths)]).convert("RGB")
        side = rng.uniform(0.5, 1) * min(photo.size)
        left, top = (rng.uniform(0, length - side) for length in photo.size)
        pixels = np.asarray(photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side)))
        found.append(((pixels - mean) / std).transpose(2, 0, 1)[None].astype(np.float32, order="C"))
    return found


def with_onnxfit(source: Path, result: Path, data: list[Feeds], **options: str) -> None:
    onnxfit.optimize(source, target="cpu", data=data, latency=False, **options).save(result)


def with_onnxruntime(source: Path, result: Path, data: list[Feeds], *, tuned: bool) -> None:
    from onnxruntime import quantization

    reader = SimpleNamespace(get_next=partial(next, iter(data), None))
    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(source, result, reader, **options if tuned else {})


def with_nncf(source: Path, result: Path, data: list[Feeds]) -> None:
    import nncf

    onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(data), subset_size=len(data)), result)


TOOLS: dict[str, Callable[[Path, Path, list[Feeds]], None]] = {
    "onnxfit, float": with_onnxfit,
    "onnxfit, 5%": partial(with_onnxfit, precision="int8", max_error="5%"),
    "onnxfit, 10%": partial(with_onnxfit, precision="int8", max_error="10%"),
    "ONNX Runtime, defaults": partial(with_onnxruntime, tuned=False),
    "ONNX Runtime, uint8 with 7-bit weights per channel": partial(with_onnxruntime, tuned=True),
    "NNCF, defaults": with_nncf,
}


def logits(path: Path, tests: list[Feeds]) -> np.ndarray:
    session = speed.stock_session(path, 1)
    return np.concatenate([session.run(None, feeds)[0] for feeds in tests])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=models.file_or_trained)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--mean", default="123.675,116.28,103.53")
    parser.add_argument("--std", default="58.395,57.12,57.375")
    parser.add_argument("--only-make", action="store_true", help="measure later, when the machine is idle")
    asked = parser.parse_args()
    photos = sorted(asked.photos.iterdir()) if asked.photos else bundled_photos()
    scaling = [np.array(text.split(","), float) for text in (asked.mean, asked.std)]
    name = speed.stock_session(asked.model, 1).get_inputs()[0].name
    data, tests = (
        [{name: x} for x in crops(photos[half::2], count, *scaling)] for half, count in enumerate((CALIBRATION, TESTS))
    )
    asked.folder.mkdir(parents=True, exist_ok=True)
    results = {tool: asked.folder / f"{tool}.onnx" for tool in TOOLS}
    for tool, path in results.items():
        if not path.exists():
            TOOLS[tool](asked.model, path, data)
    if asked.only_make:
        return
    want = logits(asked.model, tests)
    print("| Tool | Error | Same top-1 | Latency | Size |\n|---|--:|--:|--:|--:|")
    for tool, path in results.items():
        got = logits(path, tests)
        error, same = np.linalg.norm(got - want) / np.linalg.norm(want), np.mean(got.argmax(1) == want.argmax(1))
        latency, size = speed.latency_ratio(asked.model, path, tests[0], 1), path.stat().st_size
        print(f"| {tool} | {error:.1%} | {same:.0%} | {latency:.2f} | {size / asked.model.stat().st_size:.2f} |")


if __name__ == "__main__":
    main()
