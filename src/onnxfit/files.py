"""Writing files whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxfit.errors import UsageError


def check_writable(path: Path) -> None:
    """Fails before long work is done for a file that could never be written."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")


def is_same(first: Path, second: Path) -> bool:
    """Whether writing one would change the other. Neither has to exist."""
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


@contextmanager
def staged(folder: Path, last: str) -> Iterator[Path]:
    """Yields an empty folder whose files move into `folder` together once the block succeeds.

    `last` names the file that refers to the others, so it appears only when they are in place.
    """
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".onnxfit-") as scratch:
            new = Path(scratch, "new")
            old = Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new
            _commit(sorted(os.listdir(new), key=lambda name: name == last), new, old, folder)
    except OSError as error:
        raise UsageError(f"cannot write {folder / last}: {error.strerror or error}") from error


def _commit(names: list[str], new: Path, old: Path, folder: Path) -> None:
    for name in names:
        check_writable(folder / name)
        with open(new / name, "r+b") as file:
            os.fsync(file.fileno())
        if (folder / name).exists():
            shutil.copymode(folder / name, new / name)
    *companions, last = names
    try:
        for name in companions:
            if (folder / name).exists():
                os.replace(folder / name, old / name)
            os.replace(new / name, folder / name)
        os.replace(new / last, folder / last)
    finally:
        if (new / last).exists():
            for name in companions:
                if (old / name).exists():
                    os.replace(old / name, folder / name)
                elif not (new / name).exists():
                    (folder / name).unlink()


def write_text(path: Path, text: str) -> None:
    with staged(path.parent, path.name) as folder:
        (folder / path.name).write_text(text, encoding="utf-8")
