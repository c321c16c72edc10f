"""The `onnxfit` command. It parses the flags, runs a command, and turns an error into a message and a status."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from onnxfit.cli import commands, output, peers, startup
from onnxfit.errors import OnnxfitError, UnmetError
from onnxfit.version import VERSION


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxfit",
        description="Fits an ONNX model to the device it will run on, with the same results.",
        epilog="Exit status: 0 done, 1 the request cannot be met, 2 bad usage or an unusable file.",
    )
    parser.add_argument("--version", action="version", version=f"onnxfit {VERSION}")
    commands.add_to(parser.add_subparsers(metavar="COMMAND", required=True))
    return parser


def _with_signs_attached(argv: Sequence[str]) -> list[str]:
    """argparse would take the value in `--output-range -1,1` for a flag."""
    words: list[str] = []
    for word in argv:
        if re.match(r"-[\d.]+[,x]", word) and words and re.fullmatch(r"--[\w-]+", words[-1]):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def run(argv: Sequence[str] | None = None) -> int:
    """Runs one command in this process and returns its exit status."""
    words = _with_signs_attached(sys.argv[1:] if argv is None else argv)
    if (advice := peers.advice(words)) is not None:
        return output.fail(argparse.Namespace(json="--json" in words), advice, output.UNUSABLE)
    arguments = build_parser().parse_args(words)
    try:
        return int(arguments.handler(arguments))
    except OnnxfitError as error:
        return output.fail(arguments, str(error), output.UNMET if isinstance(error, UnmetError) else output.UNUSABLE)
    except MemoryError:
        return output.fail(arguments, "out of memory; nothing was written", output.UNMET)
    except KeyboardInterrupt:
        return output.fail(arguments, "interrupted", output.INTERRUPTED)
    except OSError as error:
        return output.fail(arguments, f"{error.filename or 'a file'}: {error.strerror or error}", output.UNUSABLE)


def main() -> int:
    """The entry point, which owns the process."""
    startup.tune_process()
    return run()
