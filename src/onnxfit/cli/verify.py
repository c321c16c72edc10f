"""`onnxfit verify`"""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxfit.cli import flags, output


def add_to(commands: flags.Commands) -> None:
    parser = flags.command(commands, "verify", "Check that two models give the same outputs.", _run)
    parser.add_argument("a", metavar="A", type=Path, help="the original")
    parser.add_argument("b", metavar="B", type=Path)
    flags.add_data(parser)
    flags.add_input_shape(parser)
    flags.add_tolerances(parser)


def _run(arguments: argparse.Namespace) -> int:
    with output.progress() as progress:
        from onnxfit import api

        progress("verifying")
        shapes = flags.by_name(arguments.input_shape, "--input-shape")
        report = api.verify(
            arguments.a,
            arguments.b,
            data=arguments.data,
            input_shape=shapes,
            rtol=arguments.rtol,
            atol=arguments.atol,
        ).report
    output.show(arguments, report)
    return output.DONE if report.status == "verified" else output.UNMET
