"""Where results, progress and errors go."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from onnxfit import files
from onnxfit.errors import UsageError
from onnxfit.render.text import printable

if TYPE_CHECKING:
    from onnxfit.api import Result
    from onnxfit.report import Report

# Exit statuses
DONE = 0
UNMET = 1
UNUSABLE = 2
INTERRUPTED = 130

_QUIET_SECONDS = 3


@contextmanager
def _reader_may_leave(stream: TextIO) -> Iterator[None]:
    """A reader such as `head` may close the pipe. The exit status still has to tell the result."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python's last flush would fail again


def tell(message: str) -> None:
    with _reader_may_leave(sys.stderr):
        print(f"onnxfit: {printable(message)}", file=sys.stderr)


def print_json(facts: dict[str, Any]) -> None:
    with _reader_may_leave(sys.stdout):
        print(json.dumps(facts, indent=2, allow_nan=False))


def show(arguments: argparse.Namespace, report: Report) -> None:
    if arguments.json:
        print_json(report.to_dict())
    else:
        from onnxfit.render import terminal

        with _reader_may_leave(sys.stdout):
            terminal.show(report)


def fail(arguments: argparse.Namespace, message: str, status: int) -> int:
    tell(f"error: {message}")
    if arguments.json:
        from onnxfit.report import FORMAT_VERSION

        print_json({"format_version": FORMAT_VERSION, "error": message})
    return status


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. In a log, a line now and then, once the work has turned out to be long."""
    if sys.stderr.isatty():
        from rich.console import Console

        with Console(stderr=True, markup=False).status("starting") as status:
            yield status.update
        return
    due = time.monotonic() + _QUIET_SECONDS

    def log(step: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            tell(step)
            due = time.monotonic() + _QUIET_SECONDS

    yield log


def check_destinations(model: Path, output: Path | None, page: Path | None, data: str | None) -> None:
    for path in filter(None, (output, page)):
        files.check_writable(path)
        if data is not None and files.is_same(path, Path(data)):
            raise UsageError(f"cannot write {path}: it is the --data file")
    if page is not None:
        files.check_is_page(page)
        files.check_is_no_input(page, dict.fromkeys(filter(None, (model, output)), "a model of this command"))


def deliver(arguments: argparse.Namespace, result: Result) -> int:
    """The model goes last, so that no failure leaves it changed."""
    result.check_destination(arguments.output)
    if arguments.report is not None:
        result.save_page(arguments.report, arguments.input.name)
    unused = result.save(arguments.output)
    show(arguments, result.report)
    for path in unused:
        tell(f"{arguments.output.name} no longer uses {path.name}; delete that file unless another model does")
    if arguments.json:  # the table is not there to say so
        warnings = [f"left out '{entry.name}': {entry.reason}" for entry in result.report.rolled_back]
        warnings += [result.report.verification.message] if result.report.verification.status == "unverified" else []
        for warning in warnings:
            tell(f"warning: {warning}")
    return DONE
