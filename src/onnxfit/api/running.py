"""`onnxfit run`: exported partitions, from a file of inputs to a file of outputs."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit import files, samples
from onnxfit.api.results import Outcome
from onnxfit.api.runner import Runner
from onnxfit.api.sources import Sources
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph.tensors import Array
from onnxfit.options import Options
from onnxfit.report import RunReport
from onnxfit.runtime.base import Outputs
from onnxfit.samples import fitting
from onnxfit.samples.reading import Data


def run(folder: Path, asked: Options) -> Outcome[RunReport]:
    if asked.data is None:
        raise UsageError("run needs --data, such as inputs.npz")
    data = Data(asked.data)
    sources = Sources.of([], samples=data.files)
    if asked.save is not None:
        files.check_writable(asked.save, sources.files)
        if asked.save.suffix.lower() != ".npz":
            raise UsageError(f"--save writes NumPy arrays, so it needs a name that ends in .npz, not {asked.save}")
    with Runner(folder, asked.provider, asked.device_threads) as runner:
        inputs = dict.fromkeys(runner.manifest.inputs, fitting.Input(None, None, None, is_needed=False))
        inputs |= {entry.name: _described(entry) for entry in runner.inputs}
        fed = samples.for_inputs(data, inputs)
        if fed.batched == {entry.name for entry in runner.inputs}:  # it takes them at once, and keeps their batch
            fed = samples.Samples(1, lambda _: fitting.fitted(data.entries[0], inputs))
        results = [runner.run(feeds) for feeds in fed]
        report = replace(runner.time(fed[0]), samples=len(fed))
    if asked.save is not None:
        _save(asked.save, results)
    return Outcome(report, sources)


def _described(entry: Any) -> fitting.Input:
    """The runtime gives a scalar and a tensor of unknown rank the same empty shape, so neither is checked."""
    kind = ir.DataType.__members__.get(entry.type.removeprefix("tensor(").removesuffix(")").upper())
    return fitting.Input(tuple(entry.shape) or None, ir.Shape(entry.shape), kind, is_needed=True)


def _save(path: Path, results: Sequence[Outputs]) -> None:
    """`numpy.savez` would take an output that is named `file` for its own parameter."""
    with files.staged(path.parent, path.name) as folder, zipfile.ZipFile(folder / path.name, "w") as archive:
        for name in results[0]:
            array = _stacked(name, [outputs[name] for outputs in results])
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _stacked(name: str, outputs: Sequence[object]) -> Array:
    arrays = [output for output in outputs if isinstance(output, np.ndarray)]
    if len(arrays) < len(outputs):
        raise UnmetError(f"the output '{name}' is not a tensor, so it cannot be saved; use onnxfit.Runner from Python")
    if len({array.shape for array in arrays}) > 1:
        raise UnmetError(f"the output '{name}' has another shape for each sample; run them one file at a time")
    joined = arrays[0] if len(arrays) == 1 else np.stack(arrays)
    return joined.astype(str) if joined.dtype == object else joined
