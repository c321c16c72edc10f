"""Asks a target's own compiler about a model. Where it differs from the profile, it has the last word."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes
from onnxfit.ops import families
from onnxfit.options import Options
from onnxfit.pipeline import placement
from onnxfit.report import CompilerCheck, Finding, PartitionReport
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Assignment, OutOfMemoryError, OutOfTimeError, RunError
from onnxfit.runtime.compilers import COMPILERS, Compiler
from onnxfit.runtime.staging import runnable
from onnxfit.targets.partitioning import Placement
from onnxfit.targets.target import Target

DOES_NOT_COMPILE = "the model does not compile"
_SIMPLEST = '<ir_version: 8, opset_import: ["": 17]> g (float[1,8] x) => (float[1,8] y) { y = Relu(x) }'


def checked(
    model: ir.Model, target: Target, placed: Placement, report: PartitionReport, options: Options
) -> PartitionReport:
    """The report with the compiler's answer, if that was asked for, or if the compiler is installed anyway."""
    is_demanded = options.check or (options.compiler and options.compiler_python is not None)
    if is_demanded and not target.compiler:
        raise UsageError(f"there is no compiler to ask: {target.name} has none that runs without a device")
    if is_demanded and target.compiler not in COMPILERS:
        raise unknown_name("compiler", target.compiler, COMPILERS)
    compiler = COMPILERS.get(target.compiler)
    is_free = compiler is not None and options.compiler and options.verify and compiler.is_at_hand()
    if compiler is None or not (is_demanded or (is_free and placed.partitions)):
        return report
    try:
        assignment, names = _ask(compiler, model, options.compiler_python)
    except RunError as error:
        gave_up = isinstance(error, OutOfTimeError | OutOfMemoryError) or not (is_demanded or _works(compiler))
        if gave_up:
            return replace(report, check=CompilerCheck(None, 0, None, [], f"the compiler gave no answer: {error}"))
        return replace(report, verdict="NO", check=CompilerCheck(None, 0, None, [], f"{DOES_NOT_COMPILE}: {error}"))
    check = _compared(assignment, names, placed)
    count = len(placed.partitions) if check.partitions is None else check.partitions
    if check.differences or count != len(placed.partitions):
        share = sum(assignment.taken.values()) / max(len(assignment.taken), 1)
        report = replace(report, verdict=placement.verdict_for(count, share, target))
    return replace(report, check=check)


def _ask(compiler: Compiler, model: ir.Model, python: Path | None) -> tuple[Assignment, dict[ir.Node, str]]:
    """The answer goes by node names, so nodes without one have these names meanwhile."""
    editor = Editor(model)
    names = {node: node.name or editor.names.fresh(node.op_type) for node in model.graph}
    for node, name in names.items():
        editor.rename(node, name)
    try:
        with runnable(model) as compiled:
            return compiler.assign(compiled, python), names
    finally:
        editor.undo()


def _works(compiler: Compiler) -> bool:
    """A compiler that does not fit the installed runtime fails on every model."""
    try:
        compiler.assign(onnx.parser.parse_model(_SIMPLEST).SerializeToString())
    except RunError:
        return False
    return True


def _compared(assignment: Assignment, names: dict[ir.Node, str], placed: Placement) -> CompilerCheck:
    """Q and DQ nodes are left out, since a compiler copies and merges them freely."""
    differences = []
    compared = 0
    for unit in placed.graph.units:
        node = unit.node
        if nodes.op(node) in families.QDQ or (taken := assignment.taken.get(names[node])) is None:
            continue
        compared += 1
        if taken and unit in placed.refused:
            reason = f"taken, though {placed.refused[unit].reason}"
            differences.append(Finding(nodes.label(node), node.op_type, reason))
        elif not taken and unit not in placed.refused:
            reason = "left on the CPU, though the profile allows it"
            differences.append(Finding(nodes.label(node), node.op_type, reason))
    agreement = 1 - len(differences) / compared if compared else None
    return CompilerCheck(assignment.partitions, compared, agreement, differences, figures=assignment.figures)
