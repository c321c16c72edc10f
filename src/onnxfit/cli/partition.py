"""`onnxfit partition`"""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxfit.cli import flags, output


def add_to(commands: flags.Commands) -> None:
    parser = flags.command(commands, "partition", "Show what an accelerator takes, and why not the rest.", _run)
    parser.add_argument("model", metavar="MODEL", type=Path)
    flags.add_target(parser)
    flags.add_input_shape(parser)
    parser.add_argument("--export", type=Path, metavar="DIR", help="write each partition as a model, with a manifest")
    parser.add_argument("--check", action="store_true", help="compare with the real compiler (qnn, rknn, webgpu)")
    parser.add_argument("--compiler-python", metavar="PYTHON", help="for rknn: the Python that has rknn-toolkit2")


def _run(arguments: argparse.Namespace) -> int:
    with output.progress() as progress:
        from onnxfit import api

        progress("partitioning")
        report = api.partition(
            arguments.model,
            target=arguments.target,
            input_shape=flags.by_name(arguments.input_shape, "--input-shape"),
            export=arguments.export,
            check=arguments.check,
            compiler_python=arguments.compiler_python,
        ).report
    output.show(arguments, report)
    return output.UNMET if report.check is not None and report.check.error else output.DONE
