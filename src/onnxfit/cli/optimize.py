"""`onnxfit optimize`"""

from __future__ import annotations

import argparse

from onnxfit.cli import flags, output
from onnxfit.errors import UsageError


def add_to(commands: flags.Commands) -> None:
    parser = flags.command(commands, "optimize", "Fit a model to a target, and verify the result.", _run)
    flags.add_files(parser)
    flags.add_target(parser)
    flags.add_input_shape(parser)
    parser.add_argument("--outputs", action="append", metavar="NAME,...", help="keep only these tensors as outputs")
    parser.add_argument("--keep-initializer-inputs", action="store_true", help="leave listed weights overridable")
    flags.add_verification(parser)
    flags.add_tolerances(parser)
    flags.add_report(parser)

    change = parser.add_argument_group("changes")
    change.add_argument("--batch", metavar="8|NAME", help="another batch size, or a name for any size")
    change.add_argument("--resize-input", action="append", metavar="[NAME=]1,3,320,320", help="change a fixed size")
    change.add_argument("--dim", action="append", metavar="NAME=128", help="pin a named length in every input")
    change.add_argument("--inputs", action="append", metavar="NAME,...", help="start at these inner tensors")
    change.add_argument("--opset", metavar="N", help="convert to this opset, from 11 on")
    change.add_argument("--precision", metavar="float16|float32", help="compute in this type; float16 is lossy")
    change.add_argument("--max-error", metavar="PERCENT", help="the most that float16 may lose (default: 5%%)")

    camera = parser.add_argument_group("inputs and outputs")
    for flag, summary in (
        ("--input-layout", "the layout that image inputs should have"),
        ("--output-layout", "the layout that image outputs should have"),
        ("--current-layout", "the layout that a tensor has now, where it cannot be detected"),
    ):
        camera.add_argument(flag, action="append", metavar="[NAME=]nchw|nhwc", help=summary)
    camera.add_argument("--input-type", metavar="TYPE", help="uint8 for raw bytes, or float16, float32 or int32")
    camera.add_argument("--input-format", metavar="rgba|nv12|nv21", help="the format that frames arrive in")
    camera.add_argument("--mean", metavar="R,G,B", help="subtract this from each pixel")
    camera.add_argument("--std", metavar="R,G,B", help="then divide by this; 255 scales bytes to 0..1")
    camera.add_argument("--bgr", action="store_true", help="frames arrive with the channels in reverse order")
    camera.add_argument("--output-type", metavar="TYPE", help="uint8 for images and labels, or as --input-type")
    camera.add_argument("--output-range", metavar="0,1", help="the floats that become 0 and 255")
    camera.add_argument("--output-format", metavar="rgba", help="give uint8 images an opaque alpha channel")

    memory = parser.add_argument_group("memory")
    memory.add_argument("--memory-budget", metavar="64MiB|BYTES|min", help="split layers until the run fits")
    memory.add_argument(
        "--max-shape",
        action="append",
        metavar="[NAME=]1,3,2160,3840",
        help="the largest size of a dynamic input that the budget has to hold for",
    )
    memory.add_argument("--no-loops", action="store_true", help="unroll the bands, for a runtime that takes no Loop")
    memory.add_argument("--max-extra-work", metavar="PERCENT", help="the most that splitting may add (min: 25%%)")

    speed = parser.add_argument_group("speed on this machine")
    speed.add_argument("--tune", action="store_true", help="time the passes' alternatives, and keep the fastest")
    speed.add_argument("--tune-seconds", type=float, metavar="S", help="the time for that (default: 60)")
    flags.add_timing(speed)

    passes = parser.add_argument_group("passes (see 'onnxfit passes')")
    passes.add_argument("--only", action="append", metavar="P,...", help="run only these")
    passes.add_argument("--skip", action="append", metavar="P,...", help="leave these out")
    passes.add_argument("--enable", action="append", metavar="P,...", help="run these as well")
    passes.add_argument("--option", action="append", metavar="P.KEY=VALUE", help="set an option of a pass")


def _run(arguments: argparse.Namespace) -> int:
    output.check_destinations(arguments.input, arguments.output, arguments.report, arguments.data)
    with output.progress() as progress:
        from onnxfit import api

        result = api.optimize(
            arguments.input,
            target=arguments.target,
            input_shape=flags.by_name(arguments.input_shape, "--input-shape"),
            outputs=flags.joined(arguments.outputs),
            keep_initializer_inputs=arguments.keep_initializer_inputs,
            input_layout=flags.by_name(arguments.input_layout, "--input-layout"),
            output_layout=flags.by_name(arguments.output_layout, "--output-layout"),
            current_layout=flags.by_name(arguments.current_layout, "--current-layout"),
            input_type=arguments.input_type,
            mean=arguments.mean,
            std=arguments.std,
            bgr=arguments.bgr,
            memory_budget=arguments.memory_budget,
            max_extra_work=arguments.max_extra_work,
            max_shape=flags.by_name(arguments.max_shape, "--max-shape"),
            no_loops=arguments.no_loops,
            only=None if arguments.only is None else flags.joined(arguments.only),
            skip=flags.joined(arguments.skip),
            enable=flags.joined(arguments.enable),
            options=_pass_options(arguments.option or []),
            data=arguments.data,
            verify=not arguments.no_verify,
            rtol=arguments.rtol,
            atol=arguments.atol,
            tune=arguments.tune,
            tune_seconds=arguments.tune_seconds,
            profile=arguments.profile,
            threads=arguments.threads,
            batch=arguments.batch,
            resize_input=flags.by_name(arguments.resize_input, "--resize-input"),
            dim=flags.by_name([part for item in arguments.dim or () for part in item.split(",")], "--dim"),
            inputs=flags.joined(arguments.inputs),
            opset=arguments.opset,
            precision=arguments.precision,
            max_error=arguments.max_error,
            input_format=arguments.input_format,
            output_type=arguments.output_type,
            output_range=arguments.output_range,
            output_format=arguments.output_format,
            progress=progress,
        )
    return output.deliver(arguments, result)


def _pass_options(items: list[str]) -> dict[str, dict[str, str]]:
    options: dict[str, dict[str, str]] = {}
    for item in items:
        key, equals, value = item.partition("=")
        name, dot, field = key.partition(".")
        if not equals or not dot:
            raise UsageError(f"'{item}' is not an option; write it like fold-dq.types=int32")
        options.setdefault(name, {})[field] = value
    return options
