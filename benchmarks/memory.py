"""Measures what `--memory-budget min` saves on a stock ONNX Runtime session, and how good the estimate is.

    python benchmarks/memory.py [NAME ...] [--target generic] [--no-timing]

The models are the generated ones, which stay dynamic. Prints Markdown; docs/benchmarks.md has the method. Needs Linux.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import models
import speed
from generated import RECIPES

import onnxfit
from onnxfit.runtime import process

MIB = 1 << 20


def row(name: str, target: str, timed: bool, scratch: Path) -> str:
    shape = RECIPES[name].largest
    model = models.generated(name, shape)
    feeds = model.feeds()
    result = onnxfit.optimize(model.path, target=target, memory_budget="min", max_shape=shape, verify=False)
    result.save(fitted := scratch / "fitted.onnx")
    before = process.measure(model.path, feeds)
    after = process.measure(fitted, feeds)
    latency = f"{speed.latency_ratio(model.path, fitted, feeds, threads=1):.2f}x" if timed else ""
    errors = result.report.memory_before.session_estimate / before, result.report.memory_after.session_estimate / after
    return (
        f"| {name} at {'x'.join(map(str, shape))} | {before / MIB:,.0f} MiB | {after / MIB:.0f} MiB "
        f"| {before / after:.1f}x | {latency} | {errors[0]:.2f}, {errors[1]:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[name for name, recipe in RECIPES.items() if recipe.largest])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--no-timing", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Before | After | Less by | Latency | Estimate over measured |\n|---|--:|--:|--:|--:|--:|")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(name, arguments.target, not arguments.no_timing, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
