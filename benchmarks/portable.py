"""Runs each model and its default result on five runtimes, and prints the latency of the result over the original's.

    python benchmarks/portable.py PYTHON [FOLDER [NAME ...]]

PYTHON has the runtimes; `make portable` sets one up. The exit status is 1 if a result fails or is wrong where its
original is right. A dash means that the original is not.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import models
import numpy as np
import onnx
import portable_models
from portable_runner import LOADERS

import onnxfit
from onnxfit.runtime.base import Allowance
from onnxfit.runtime.isolated import IsolatedSession

RUNNER = Path(__file__).with_name("portable_runner.py").absolute()
# Of the largest output. Runtimes differ much more among themselves in quantized arithmetic.
FLOAT_ERROR = 1e-3
QUANTIZED_ERROR = 0.15
SECONDS = 600
BAD = ("fails", "wrong")


@dataclass(frozen=True)
class Bench:
    """A folder with original.onnx, result.onnx, and the original's inputs and outputs."""

    python: str
    folder: Path
    allowed_error: float

    def cell(self, runtime: str) -> str:
        alone = self._ask(runtime, "original.onnx")
        if alone is None or alone["errors"][0] > self.allowed_error:
            return "-"
        if (both := self._ask(runtime, "original.onnx", "result.onnx")) is None:
            return "fails"
        return "wrong" if both["errors"][1] > self.allowed_error else f"{both['latency'][1]:.2f}"

    def _ask(self, runtime: str, *files: str) -> dict[str, list[float]] | None:
        command = [self.python, "-I", RUNNER, runtime, "inputs.npz", "outputs.npz", *files]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, timeout=SECONDS, check=False)
        answers = [line for line in done.stdout.splitlines() if line.startswith(b'{"')]
        return json.loads(answers[-1]) if answers else None


def prepared(python: str, model: models.Model, folder: Path) -> Bench:
    feeds = model.feeds()
    original = model.pinned(feeds, folder / "original.onnx")
    onnxfit.optimize(original).save(folder / "result.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    with IsolatedSession(original) as session:
        np.savez(folder / "outputs.npz", **session.run(feeds, Allowance(SECONDS)))
    is_quantized = any(node.op_type == "DequantizeLinear" for node in onnx.load(original).graph.node)
    return Bench(python, folder, QUANTIZED_ERROR if is_quantized else FLOAT_ERROR)


def main(python: str, folder: str | None = None, *names: str) -> int:
    if (program := shutil.which(python)) is None:
        sys.exit(f"{python} is not a program")
    print("| Model |", " | ".join(LOADERS), "|")
    print("|---" * (1 + len(LOADERS)) + "|")
    cells: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [models.Model(path, {}) for path in portable_models.generated(Path(scratch))]
        if folder is not None:
            chosen += models.in_folder(Path(folder))
        for model in (model for model in chosen if not names or model.path.stem in names):
            bench = prepared(str(Path(program).absolute()), model, Path(tempfile.mkdtemp(dir=scratch)))
            row = [bench.cell(runtime) for runtime in LOADERS]
            print(f"| {model.path.stem} |", " | ".join(row), "|", flush=True)
            cells += row
    return int(any(cell in BAD for cell in cells))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
