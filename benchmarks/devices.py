"""Measures what a split for two equal devices gains, with two cores of this CPU as the devices.

    python benchmarks/devices.py [NAME ...]

Prints Markdown; docs/devices.md has the method.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import models
import speed

import onnxfit

NAMES = ["resnet50", "mobilenetv3", "yolov8n_nudenet", "vit", "minilm"]
ROUNDS = 9


def prepare(model: models.Model, folder: Path) -> None:
    shapes = {name: array.shape for name, array in model.feeds().items()}
    onnxfit.optimize(model.path, input_shape=shapes, verify=False).save(folder / "whole.onnx")
    shared = onnxfit.split(model.path, input_shape=shapes, ratio="1:1", devices="a,b", verify=False)
    onnxfit.partition(shared.model, export=folder / "parts")


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def row(model: models.Model, folder: Path) -> str:
    feeds = model.feeds()
    one, two = (speed.stock_session(folder / "whole.onnx", threads) for threads in (1, 2))
    rounds = []
    with onnxfit.Runner(folder / "parts", threads=1) as runner:
        for _ in range(ROUNDS):
            shared = runner.time(feeds, seconds=0)
            whole, threaded = (
                statistics.median(seconds(lambda s=s: s.run(None, feeds)) for _ in range(3)) for s in (one, two)
            )
            rounds.append([taken / whole for taken in (shared.predicted, shared.measured, threaded)])
    ratios = " | ".join(f"{statistics.median(column):.2f}" for column in zip(*rounds))
    return f"| {model.path.stem} | {len(shared.steps)} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    print("| Model | Parts | Predicted | Measured | Unsplit, on two threads |\n|---|--:|--:|--:|--:|")
    for model in models.public(parser.parse_args().names):
        with tempfile.TemporaryDirectory() as scratch:
            prepare(model, Path(scratch))
            print(row(model, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
