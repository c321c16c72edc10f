"""Makes every model of a recipe."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxfit.api import verbs
from onnxfit.api.results import Outcome
from onnxfit.api.sources import Sources
from onnxfit.errors import OnnxfitError
from onnxfit.options import Options, recipes
from onnxfit.options.recipes import Entry
from onnxfit.pipeline.request import Request
from onnxfit.report import BuildReport, BuiltModel


def build(
    recipe: str | os.PathLike[str] = "onnxfit.toml",
    *,
    strict: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Outcome[BuildReport]:
    """Writes each model that can be made, and goes on after one that cannot. The outcome is true if none failed.

    With `strict`, a model that could not be verified fails too.
    """
    entries = recipes.read(Path(recipe), _look_up_names)
    built: list[BuiltModel] = []
    for entry in entries:
        failed = [earlier for earlier, done in zip(entries, built) if done.error is not None]
        if (missing := next((e for e in failed if e.output.resolve() == entry.input.resolve()), None)) is not None:
            built.append(BuiltModel(entry.name, f"its input, {missing.name}, was not made"))
        else:
            built.append(_made(entry, strict, progress or (lambda _: None)))
    return Outcome(BuildReport(built), Sources({Path(recipe).resolve(): "the recipe"}))


def _look_up_names(asked: Options) -> object:
    """Raises UsageError for a target or a pass that does not exist. The data is read only when its turn comes."""
    return Request.of(replace(asked, data=None)).optimizers


def _made(entry: Entry, strict: bool, progress: Callable[[str], None]) -> BuiltModel:
    keywords = {**entry.keywords, **({"strict": True} if strict else {})}
    try:
        result = verbs.optimize(entry.input, progress=lambda step: progress(f"{entry.name}: {step}"), **keywords)
        for path in filter(None, (entry.output, entry.report)):
            path.parent.mkdir(parents=True, exist_ok=True)
        result.check_destination(entry.output)
        if entry.report is not None:
            result.save_page(entry.report, entry.input.name)
        unused = result.save(entry.output)
    except (OnnxfitError, OSError, MemoryError) as error:
        return BuiltModel(entry.name, str(error) or "out of memory")
    return BuiltModel(entry.name, None, result.report, [path.name for path in unused])
