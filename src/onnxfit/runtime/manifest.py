"""The file that says how exported partitions connect. docs/formats.md describes it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onnxfit.errors import UsageError

NAME = "manifest.json"
FORMAT_VERSION = 1
# The CPU that takes whatever no other device does.
HOST = "host"

_AGAIN = "export the model again with `onnxfit partition MODEL --export FOLDER`"


@dataclass(frozen=True)
class ManifestStep:
    file: str
    device: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Manifest:
    """The steps can run in their order."""

    inputs: list[str]
    outputs: list[str]
    steps: list[ManifestStep]

    def text(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"

    def longest_way(self, seconds: Sequence[float]) -> float:
        """When the last step ends, if they take these times and each device runs one at a time."""
        free: dict[str, float] = {}
        ready: dict[str, float] = {}
        for step, duration in zip(self.steps, seconds, strict=True):
            start = max([free.get(step.device, 0.0), *(ready.get(name, 0.0) for name in step.inputs)])
            free[step.device] = start + duration
            ready.update(dict.fromkeys(step.outputs, start + duration))
        return max(free.values(), default=0.0)


def read(folder: Path) -> Manifest:
    """Raises UsageError unless every step has its file, and every tensor a writer."""
    path = folder / NAME
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; give the one that `onnxfit partition MODEL --export FOLDER` wrote")
    if not path.is_file():
        raise UsageError(f"{folder} has no {NAME}; `onnxfit partition MODEL --export FOLDER` writes one")
    try:
        manifest = _parsed(json.loads(path.read_bytes()), path)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged, or another tool wrote it; {_AGAIN}") from None
    written = set(manifest.inputs)
    for step in manifest.steps:
        if Path(step.file).name != step.file or not (folder / step.file).is_file():
            raise UsageError(f"the part {step.file} is missing from {folder}; {_AGAIN}")
        _check_written(step.inputs, written, path)
        written.update(step.outputs)
    _check_written(manifest.outputs, written, path)
    return manifest


def _parsed(held: Any, path: Path) -> Manifest:
    if held["format_version"] != FORMAT_VERSION:
        raise UsageError(f"{path} has format version {held['format_version']}, and this onnxfit reads {FORMAT_VERSION}")
    steps = [
        ManifestStep(str(step["file"]), str(step["device"]), _names(step["inputs"]), _names(step["outputs"]))
        for step in held["steps"]
    ]
    return Manifest(_names(held["inputs"]), _names(held["outputs"]), steps)


def _names(held: Any) -> list[str]:
    return [str.__str__(name) for name in held]


def _check_written(names: Sequence[str], written: set[str], path: Path) -> None:
    for name in names:
        if name not in written:
            raise UsageError(f"{path} has no step that writes '{name}' before it is needed; {_AGAIN}")
