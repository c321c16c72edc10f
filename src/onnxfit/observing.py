"""Runs a model on samples to see its tensors, and measures how far two results lie apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.graph import load, nodes, save, values
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Allowance, Feeds, Outputs
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.runtime.staging import runnable
from onnxfit.shapes import infer


def copy_of(model: ir.Model) -> Editor:
    """An editor of a private copy, which shares the weights."""
    copy = load.load(model)
    infer.infer_model(copy)
    return Editor(copy)


def outputs(
    model: ir.Model, samples: Iterable[Feeds], *, stock: bool = False, variants: save.Variants | None = None
) -> Iterator[Outputs]:
    """One result for each sample, of the graph as written or of a `stock` session. Raises RunError.

    `variants` spares a caller that runs many edits of one model the copying of its weights.
    """
    staging = runnable(model) if variants is None else nullcontext(variants.write(model))
    with staging as staged, IsolatedSession(staged, stock=stock) as session:
        for feeds in samples:
            yield session.run(feeds, Allowance(limits.GIVEN_DATA_SECONDS))


def tensors(
    model: ir.Model,
    names: Sequence[str],
    samples: Iterable[Feeds],
    summary: Callable[[Editor, ir.Value], ir.Value] = lambda editor, value: editor.op("Identity", value),
    **running: Any,
) -> Iterator[Outputs]:
    """These tensors of the main graph, for each sample. Only the nodes that lead to them run.

    `summary` writes the nodes that reduce a tensor to what is wanted of it, such as its shape or its largest element.
    `running` are the keywords of `outputs`.
    """
    editor = copy_of(model)
    graph = editor.model.graph
    named = {value.name: value for value in (*graph.inputs, *(v for node in graph for v in nodes.results(node)))}
    probes = {name: summary(editor.after(named[name], graph), named[name]) for name in names}
    editor.set_outputs(graph, list(probes.values()))
    editor.finish()
    for result in outputs(editor.model, samples, **running):
        yield {name: result[values.name(probe)] for name, probe in probes.items()}


@dataclass(frozen=True)
class Deviation:
    """The sums of squares of a difference and of the original. Deviations on several samples add up."""

    gap: float = 0.0
    size: float = 0.0
    counts_labels: bool = False

    def __add__(self, other: Deviation) -> Deviation:
        return Deviation(self.gap + other.gap, self.size + other.size, self.counts_labels or other.counts_labels)

    @property
    def error(self) -> float:
        """The root mean square of the difference, over that of the original. For labels, the share that changed."""
        if self.gap == 0:
            return 0.0
        if not self.size or not math.isfinite(self.gap):
            return math.inf
        return self.gap / self.size if self.counts_labels else math.sqrt(self.gap / self.size)


def deviation(want: Any, got: Any) -> Deviation:
    """Of one output, which may be a sequence or a map. Elements at which the original is not finite are left out."""
    if isinstance(want, dict):
        return deviation(np.array(list(want.values())), np.array(list(got.values())))
    if isinstance(want, list):
        return sum(map(deviation, want, got), Deviation()) if len(want) == len(got) else Deviation(math.inf)
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        return Deviation() if want is got else Deviation(math.inf)
    if want.shape != got.shape:
        return Deviation(math.inf)
    if want.dtype.kind != "f" and want.dtype != np.uint8:
        return Deviation(float(np.sum(want != got)), want.size, counts_labels=True)
    if not (finite := np.isfinite(want)).all():
        want, got = want[finite], got[finite]
    wanted = want.astype(np.float64).ravel()
    gap = got.ravel() - wanted
    return Deviation(float(np.einsum("i,i", gap, gap)), float(np.einsum("i,i", wanted, wanted)))
