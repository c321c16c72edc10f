"""Opens the forms that `--data` may have, without reading the arrays."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from onnxfit.errors import UsageError
from onnxfit.runtime.base import Feeds

_HOW_TO_WRITE = "write it with numpy.savez(path, name=array)"
_PHOTOS = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
# What NumPy and zipfile raise for a damaged file.
_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


class Entry(NamedTuple):
    """One file or dict. `label` names it in an error."""

    label: str
    arrays: Callable[[], Feeds]


class Data:
    """A folder of .npz files or a list of dicts, with a sample in each, or one file or dict that may hold several.

    A folder of photos has no `entries`, since the model decides how they are read.
    """

    def __init__(self, given: object) -> None:
        self.files: list[Path] = []
        self.entries: list[Entry] = []
        if isinstance(given, str | os.PathLike) and Path(given).is_dir():
            self.files = _files_in(Path(given))
            if self.files[0].suffix.lower() in _PHOTOS:
                return
            self.entries = [Entry(str(path), partial(_loaded, path)) for path in self.files]
        elif isinstance(given, str | os.PathLike):
            self.files = [Path(given)]
            self.entries = [Entry(str(given), self._unpacked(Path(given)))]
        elif isinstance(given, Sequence) and given:
            self.entries = [Entry(f"sample {index}", partial(_converted, item)) for index, item in enumerate(given)]
        else:
            self.entries = [Entry("the data", partial(_converted, given))]
        self.entries[0].arrays()

    def _unpacked(self, path: Path) -> Callable[[], Feeds]:
        """The arrays of a zip file cannot be mapped, and a stack of samples may be larger than the memory."""
        folder = tempfile.mkdtemp(prefix="onnxfit-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with _archive(path) as archive:
            unpacked = {name.removesuffix(".npy"): archive.extract(name, folder) for name in archive.namelist()}

        def mapped(owner: Data) -> Feeds:
            with _explained(path):
                return {name: np.lib.format.open_memmap(file, "r") for name, file in unpacked.items()}

        return partial(mapped, self)  # which keeps the folder for as long as a sample may be read


def _files_in(folder: Path) -> list[Path]:
    """Hidden files are left out, since macOS puts one beside each file on a foreign disk."""
    shown = sorted(path for path in folder.iterdir() if path.name[0] != ".")
    for suffixes in ((".npz",), _PHOTOS):
        if found := [path for path in shown if path.suffix.lower() in suffixes]:
            return found
    raise UsageError(f"{folder} holds no .npz file and no photo; for each sample, {_HOW_TO_WRITE}")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise UsageError(f"cannot read {path}: {error}; {_HOW_TO_WRITE}") from error


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with _explained(path), open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise UsageError(f"{path} is not an .npz file, or is cut off; {_HOW_TO_WRITE}")
        with zipfile.ZipFile(file) as archive:
            if not all(name.endswith(".npy") for name in archive.namelist()):
                raise UsageError(f"{path} holds files that are not arrays; {_HOW_TO_WRITE}")
            yield archive


def _loaded(path: Path) -> Feeds:
    with _archive(path) as archive:
        return {name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name)) for name in archive.namelist()}


def _converted(arrays: Any) -> Feeds:
    forms = "an .npz file, a folder of them, a dict of arrays by name, or a list of such dicts"
    if not isinstance(arrays, Mapping):
        raise UsageError(f"the data has to be {forms}")
    try:
        return {name: np.asarray(array) for name, array in arrays.items()}
    except ValueError as error:
        raise UsageError(f"the data has to be {forms}") from error
