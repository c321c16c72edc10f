"""`onnxfit inspect`"""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxfit.cli import flags, output


def add_to(commands: flags.Commands) -> None:
    parser = flags.command(commands, "inspect", "Show a model's inputs, ops, work, memory and quantization.", _run)
    parser.add_argument("model", metavar="MODEL", type=Path)
    flags.add_target(parser)
    flags.add_input_shape(parser)
    flags.add_data(parser)
    parser.add_argument("--measure-memory", action="store_true", help="measure a stock session in a fresh process")
    parser.add_argument("--no-run", action="store_true", help="do not run a quantized model on a stock session")
    flags.add_timing(parser)
    flags.add_report(parser)


def _run(arguments: argparse.Namespace) -> int:
    output.check_destinations(arguments.model, None, arguments.report, arguments.data)
    with output.progress() as progress:
        from onnxfit import api

        progress("inspecting")
        outcome = api.inspect(
            arguments.model,
            target=arguments.target,
            input_shape=flags.by_name(arguments.input_shape, "--input-shape"),
            data=arguments.data,
            run=not arguments.no_run,
            measure_memory=arguments.measure_memory,
            profile=arguments.profile,
            threads=arguments.threads,
        )
    output.write_page(arguments.report, outcome, arguments.model.name)
    output.show(arguments, outcome.report)
    return output.DONE
