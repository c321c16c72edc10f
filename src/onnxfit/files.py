"""Writing files whole or not at all, and never over a file that was read."""

from __future__ import annotations

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from onnxfit.errors import UsageError

DATA_SUFFIX = ".data"

# The files that a command read, each with what it is, such as "the target's profile".
InputFiles: TypeAlias = Mapping[Path, str]


def check_writable(path: Path, inputs: InputFiles | None = None) -> None:
    """Fails before long work is done for a file that could never, or must never, be written."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    check_is_no_input(path, inputs or {})


def check_is_page(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the report is a web page, so it needs a file of its own that ends in .html, not {path}")


def check_is_no_input(path: Path, inputs: InputFiles) -> None:
    for read, role in inputs.items():
        if is_same(path, read):
            raise UsageError(f"cannot write {path}: it is {role}; choose another name")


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
            names = [name for name in os.listdir(new) if name == last or not _is_kept(new / name, folder / name)]
            _commit(sorted(names, key=lambda name: name == last), new, old, folder)
    except OSError as error:
        raise UsageError(f"cannot write {folder / last}: {error.strerror or error}") from error


def _is_kept(new: Path, present: Path) -> bool:
    """Any model may refer to a data file, so one that exists is never replaced."""
    if new.suffix != DATA_SUFFIX or not present.is_file():
        return False
    if not filecmp.cmp(new, present, shallow=False):
        raise UsageError(f"{present} was changed or damaged since it was written; move it away, and try again")
    return True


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
