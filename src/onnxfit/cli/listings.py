"""`onnxfit passes` and `onnxfit targets`"""

from __future__ import annotations

import argparse

from onnxfit.cli import flags, output


def add_to(commands: flags.Commands) -> None:
    flags.command(commands, "passes", "List the passes.", _passes)
    flags.command(commands, "targets", "List the built-in targets.", _targets)


def _passes(arguments: argparse.Namespace) -> int:
    from onnxfit.pipeline import catalogue

    output.show(arguments, catalogue.passes())
    return output.DONE


def _targets(arguments: argparse.Namespace) -> int:
    from onnxfit.pipeline import catalogue

    output.show(arguments, catalogue.targets())
    return output.DONE
