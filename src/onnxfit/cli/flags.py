"""Flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from onnxfit.errors import UsageError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    # Without abbreviations, a new flag can never break a script that works today.
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.set_defaults(run=run)
    return parser


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", type=Path, help="an .onnx or .onnxtxt model")
    parser.add_argument("output", metavar="OUT", type=Path, help="where the result goes; it may be IN")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="generic",
        metavar="NAME|FILE",
        help="a profile from 'onnxfit targets', or your own",
    )


def add_input_shape(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-shape",
        action="append",
        metavar="[NAME=]1,3,224,224",
        help="pin a dynamic input; repeat for others",
    )


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="FILE.npz", help="inputs to run on, in place of drawn ones")


def add_verification(parser: argparse.ArgumentParser) -> None:
    add_data(parser)
    parser.add_argument("--no-verify", action="store_true", help="do not run the result against the original")


def add_tolerances(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rtol", type=float, metavar="X", help="allow X times each element of the original's outputs")
    parser.add_argument("--atol", type=float, metavar="X", help="allow X for each element")


def add_timing(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument("--profile", action="store_true", help="time a stock session, by op and by layer")
    parser.add_argument("--threads", type=int, metavar="N", help="the threads to time with (default: 1)")


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a self-contained page")


def by_name(items: Sequence[str] | None, flag: str) -> dict[str, str]:
    """`NAME=VALUE`, or onnxsim's `NAME:VALUE`. A value alone gets the name ''."""
    result: dict[str, str] = {}
    for item in items or ():
        name, _, value = item.rpartition("=" if "=" in item else ":")
        if result.setdefault(name.strip(), value) != value:
            raise UsageError(f"{flag} is given twice" + (f" for '{name}'" if name else "; write NAME= before each"))
    return result


def joined(items: Sequence[str] | None) -> str:
    return ",".join(items or ())
