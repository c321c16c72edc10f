"""Asks Rockchip's compiler where each layer runs and what it costs, by reading the table that it prints.

The toolkit is proprietary and pins old packages, so it lives in a Python that the user names.
"""

from __future__ import annotations

import itertools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxfit import limits
from onnxfit.errors import UnmetError, UsageError
from onnxfit.runtime import rknn_script
from onnxfit.runtime.base import Assignment, OutOfTimeError, RunError, Runnable
from onnxfit.runtime.child import without_folders

PLATFORM = "rk3588"

_ROW = re.compile(
    r"\] \d+ +(?P<op>\S+) +\S+ +(?P<device>NPU|CPU|GPU) .*? \d+/\d+/(?P<cycles>\d+) +(?:\S+ +)*?(?P<kilobytes>\d+) +"
    r"[^\s:]+:(?P<name>\S*)"
)
_COMPLAINT = re.compile(r"^(?:E |\w*Error: )(?:RKNN: \[.*?\] )?(.+)$", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ENDS = ("InputOperator", "OutputOperator")


@dataclass(frozen=True)
class _Layer:
    op: str
    name: str
    on_npu: bool
    cycles: int
    kilobytes: int


class Toolkit:
    def is_at_hand(self) -> bool:
        return False

    def assign(self, model: Runnable, python: Path | None = None) -> Assignment:
        (answer,) = self.assign_each([model], python)
        if isinstance(answer, RunError):
            raise answer
        return answer

    def assign_each(self, models: Sequence[Runnable], python: Path | None) -> list[Assignment | RunError]:
        if python is None:
            raise UsageError("name the Python that has Rockchip's rknn-toolkit2, with --compiler-python")
        if (program := shutil.which(python.expanduser())) is None:
            raise UsageError(f"--compiler-python: {python} is not a program; give a path such as rknn-env/bin/python")
        with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
            paths = [_on_disk(model, Path(folder, f"model{index}.onnx")) for index, model in enumerate(models)]
            log = without_folders(_run(Path(program).absolute(), paths, folder), paths)
        pieces = re.split(rf"{rknn_script.END_OF_MODEL} (\d+)", log)
        if len(pieces) != 2 * len(models) + 1:
            raise UnmetError(f"{python} did not run Rockchip's compiler: {_complaint(log)}")
        return [_read(text, int(status)) for text, status in zip(pieces[::2], pieces[1::2])]


def _on_disk(model: Runnable, path: Path) -> Path:
    if isinstance(model, Path):
        return model.absolute()
    path.write_bytes(model)
    return path


def _run(python: Path, paths: Sequence[Path], folder: str) -> str:
    """The toolkit writes into the current folder. -I keeps our own packages out of its Python."""
    command: list[str | Path] = [python, "-I", rknn_script.__file__, PLATFORM, *paths]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=limits.COMPILE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise OutOfTimeError(f"it did not finish within {limits.COMPILE_SECONDS} s") from error
    except OSError as error:
        raise UsageError(f"--compiler-python: {python} does not start: {error.strerror}") from error
    log = _COLOUR.sub("", done.stdout.decode(errors="replace"))
    if done.returncode == rknn_script.NOT_INSTALLED:
        raise UnmetError(f"{python} cannot import Rockchip's rknn-toolkit2: {_complaint(log)}")
    return log


def _complaint(log: str) -> str:
    complaints: list[str] = _COMPLAINT.findall(log)
    return complaints[-1].strip() if complaints else "it gave no reason"


def _read(log: str, status: int) -> Assignment | RunError:
    rows = [
        _Layer(row["op"], row["name"], row["device"] == "NPU", int(row["cycles"]), int(row["kilobytes"]))
        for row in _ROW.finditer(log)
    ]
    if status or not rows:
        return RunError(_complaint(log))
    layers = _without_ends(rows)
    runs = [on_npu for on_npu, _ in itertools.groupby(layer.on_npu for layer in layers)]
    # The compiler makes several layers of some nodes, and numbers them. The node is taken only if all are.
    named = sorted(layers, key=lambda layer: not layer.on_npu)
    return Assignment(
        partitions=sum(runs),
        taken={layer.name.partition("#")[0]: layer.on_npu for layer in named},
        ops_on_cpu=[layer.op for layer in layers if not layer.on_npu],
        figures={
            "cycles": sum(layer.cycles for layer in rows),
            "traffic_bytes": 1024 * sum(layer.kilobytes for layer in rows),
        },
    )


def _without_ends(rows: list[_Layer]) -> list[_Layer]:
    """The CPU hands over the inputs and outputs, and reshapes those that are not images as it does so."""
    return [
        row
        for before, row, after in zip([None, *rows], rows, [*rows[1:], None])
        if row.op not in _ENDS
        and (row.on_npu or row.op != "Reshape" or not any(other and other.op in _ENDS for other in (before, after)))
    ]
