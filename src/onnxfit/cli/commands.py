"""The commands. Each calls one verb of the Python API with the flags as its keywords, and prints the report.

The API is imported only once a command runs, so that `--help` is instant.
"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import onnxfit
from onnxfit.cli import flags, output


def add_to(commands: flags.Commands) -> None:
    optimize = flags.command(commands, "optimize", "Fit a model to a target, and verify the result.", _write)
    inspect = flags.command(commands, "inspect", "Show a model's inputs, ops, work, memory and quantization.", _inspect)
    verify = flags.command(commands, "verify", "Check that two models give the same outputs.", _verify)
    split = flags.command(commands, "split", "Share a model's layers between devices by ratio.", _write)
    partition = flags.command(
        commands, "partition", "Show what an accelerator takes, and why not the rest.", _partition
    )
    run = flags.command(commands, "run", "Run exported partitions, with the devices side by side.", _run)
    run.add_argument("folder", metavar="FOLDER", type=Path, help="what 'onnxfit partition --export' wrote")
    build = flags.command(commands, "build", "Make every model of a recipe.", _build)
    flags.command(commands, "passes", "List the passes.", _list)
    flags.command(commands, "targets", "List the built-in targets.", _list)
    for parser in (optimize, split):
        parser.add_argument("input", metavar="IN", type=Path, help="an .onnx or .onnxtxt model")
        parser.add_argument("output", metavar="OUT", type=Path, help="where the result goes; it may be IN")
    for parser in (inspect, partition):
        parser.add_argument("model", metavar="MODEL", type=Path)
    for parser in (optimize, split, inspect):
        parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a self-contained page")
    build.add_argument(
        "recipe", metavar="RECIPE", type=Path, nargs="?", default=Path("onnxfit.toml"), help="(default: onnxfit.toml)"
    )
    verify.add_argument("a", metavar="A", type=Path, help="the original")
    verify.add_argument("b", metavar="B", type=Path)


def _write(arguments: Namespace) -> int:
    output.check_destinations(arguments.input, arguments.output, arguments.report, arguments.data)
    with output.progress() as progress:
        verb = onnxfit.optimize if arguments.command == "optimize" else onnxfit.split
        result = verb(arguments.input, progress=progress, **flags.keywords(arguments))
    return output.deliver(arguments, result)


def _inspect(arguments: Namespace) -> int:
    output.check_destinations(arguments.model, None, arguments.report, arguments.data)
    with output.progress() as progress:
        progress("inspecting")
        outcome = onnxfit.inspect(arguments.model, **flags.keywords(arguments))
    if arguments.report is not None:
        outcome.save_page(arguments.report, arguments.model.name)
    output.show(arguments, outcome.report)
    return output.DONE


def _verify(arguments: Namespace) -> int:
    with output.progress() as progress:
        progress("verifying")
        report = onnxfit.verify(arguments.a, arguments.b, **flags.keywords(arguments)).report
    output.show(arguments, report)
    return output.DONE if report else output.UNMET


def _partition(arguments: Namespace) -> int:
    with output.progress() as progress:
        progress("partitioning")
        report = onnxfit.partition(arguments.model, **flags.keywords(arguments)).report
    output.show(arguments, report)
    is_demanded = arguments.check or arguments.compiler_python
    return output.UNMET if is_demanded and report.check is not None and report.check.error else output.DONE


def _run(arguments: Namespace) -> int:
    with output.progress() as progress:
        progress("running")
        report = onnxfit.run(arguments.folder, **flags.keywords(arguments)).report
    output.show(arguments, report)
    return output.DONE


def _build(arguments: Namespace) -> int:
    with output.progress() as progress:
        report = onnxfit.build(arguments.recipe, progress=progress, **flags.keywords(arguments)).report
    output.show(arguments, report)
    return output.DONE if report else output.UNMET


def _list(arguments: Namespace) -> int:
    from onnxfit.pipeline import catalogue

    output.show(arguments, catalogue.passes() if arguments.command == "passes" else catalogue.targets())
    return output.DONE
