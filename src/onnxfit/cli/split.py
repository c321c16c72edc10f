"""`onnxfit split`"""

from __future__ import annotations

import argparse

from onnxfit.cli import flags, output


def add_to(commands: flags.Commands) -> None:
    parser = flags.command(commands, "split", "Share a model's convolutions between devices by ratio.", _run)
    flags.add_files(parser)
    parser.add_argument("--ratio", required=True, metavar="1:2:1", help="one share for each part")
    parser.add_argument("--axis", default="h", metavar="h|w|n|cin|cout", help="what to cut along (default: h)")
    parser.add_argument("--devices", default="", metavar="cpu,gpu,npu", help="a name to tag each part with")
    flags.add_input_shape(parser)
    flags.add_verification(parser)
    flags.add_report(parser)


def _run(arguments: argparse.Namespace) -> int:
    output.check_destinations(arguments.input, arguments.output, arguments.report, arguments.data)
    with output.progress() as progress:
        from onnxfit import api

        result = api.split(
            arguments.input,
            ratio=arguments.ratio,
            axis=arguments.axis,
            devices=arguments.devices,
            input_shape=flags.by_name(arguments.input_shape, "--input-shape"),
            data=arguments.data,
            verify=not arguments.no_verify,
            progress=progress,
        )
    return output.deliver(arguments, result)
