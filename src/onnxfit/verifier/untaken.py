"""Checks the branches that no input took: by how they are written, or by forcing both models into them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.graph import nodes, values
from onnxfit.runtime.base import OutOfTimeError, RunError
from onnxfit.verifier import coverage
from onnxfit.verifier.baseline import Baseline, Trial, Verdict, session_for
from onnxfit.verifier.coverage import Branch
from onnxfit.verifier.pairing import Pairing
from onnxfit.verifier.surgery import Copy

_FORCED_RUNS = 3


@dataclass
class BranchResults:
    """`wrong` and `unchecked` give the reason, by the branch's label.

    The other branches are right if the candidate's values in `rests_on` are.
    """

    wrong: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    rests_on: list[ir.Value] = field(default_factory=list)


def check(pairing: Pairing, untaken: Sequence[Branch], trials: Sequence[Trial], folded: set[ir.Node]) -> BranchResults:
    """`untaken` are the original's. The candidate may lack the nodes in `folded`, whose condition never changes."""
    results = BranchResults()
    counterpart = _counterparts(pairing)
    settled: set[Branch] = set()
    forced = 0
    for old in untaken:
        new = counterpart.get(old)
        if old.outer in settled or (new is None and old.node in folded):
            settled.add(old)
            continue
        if new is None or not _same_condition(pairing, old, new):
            results.unchecked[old.label] = "no input ran it, and the two models do not choose it alike"
        if new is None:
            settled.add(old)
        elif pairing.old_prints.of_body(old.body) == pairing.new_prints.of_body(new.body):
            results.rests_on += nodes.reads(new.node)
            settled.add(old)
        elif nodes.op(old.node) != "If" or forced == limits.MAX_FORCED_BRANCHES:
            results.unchecked[old.label] = "no input ran it"
        else:
            forced += 1
            results.rests_on.append(nodes.required(new.node))
            if not _force(pairing, old, counterpart, trials, results):
                settled.add(old)
    added = set(coverage.branches(pairing.candidate.graph)) - set(counterpart.values())
    if any(nodes.op(branch.node) == "If" for branch in added):
        for branch in coverage.never_run(pairing.candidate, [(t.draw.feeds, t.allowance) for t in trials]):
            if branch in added and nodes.op(branch.node) == "If":
                results.unchecked.setdefault(branch.label, "no input ran it, and the original does not have it")
    return results


def _counterparts(pairing: Pairing) -> dict[Branch, Branch]:
    """By the name of the node, or of what it writes."""

    def keys(branch: Branch) -> list[tuple[str, str]]:
        written = [f"value {value.name}" for value in nodes.results(branch.node)]
        return [(name, branch.attribute) for name in [*written, branch.node.name] if name]

    by_key = {key: branch for branch in coverage.branches(pairing.candidate.graph) for key in keys(branch)}
    return {
        old: found[0]
        for old in coverage.branches(pairing.original.graph)
        if (found := [by_key[key] for key in keys(old) if key in by_key])
    }


def _same_condition(pairing: Pairing, old: Branch, new: Branch) -> bool:
    before = map(pairing.old_prints.as_read, coverage.conditions(old.node))
    after = map(pairing.new_prints.as_read, coverage.conditions(new.node))
    return list(before) == list(after)


def _force(
    pairing: Pairing, old: Branch, counterpart: dict[Branch, Branch], trials: Sequence[Trial], results: BranchResults
) -> bool:
    """Returns whether the branch was seen to be right."""
    reason = "no input ran it, and it does not run on those that take the other branch"
    with ExitStack() as stack:
        baseline = Baseline(_forced(pairing.original, old), stack, pairing.relation, pairing.candidate)
        candidate = session_for(_forced(pairing.candidate, counterpart[old]), stack)
        agreeing: list[Trial] = []
        for whole in trials:
            try:
                trial = baseline.run(whole.draw)
            except OutOfTimeError:
                break
            except RunError:
                continue
            try:
                got = candidate.run(trial.draw.feeds, trial.allowance)
            except RunError as error:
                results.wrong[old.label] = f"ONNX Runtime cannot run it: {error}"
                return False
            judged = baseline.judge(trial, got)
            for name, judgement in judged.items():
                if judgement.verdict is Verdict.DIFFERS:
                    results.wrong[old.label] = f"output '{name}': {judgement.difference.detail}"
                    return False
            reason = "no input ran it, and the outputs show nothing when it is forced"
            if all(judgement.verdict is Verdict.AGREES for judgement in judged.values()):
                agreeing.append(trial)
            if len(agreeing) == _FORCED_RUNS:
                break
        if not agreeing or any(baseline.silence(name, agreeing) for name in agreeing[0].expected):
            results.unchecked[old.label] = reason
            return False
    return True


def _forced(model: ir.Model, branch: Branch) -> ir.Model:
    copy = Copy(model)
    for step in branch.path:
        node = copy.named[values.name(nodes.results(step.node)[0])].producer()
        assert node is not None
        assert node.graph is not None
        if nodes.op(node) == "If":
            node.replace_input_with(0, copy.constant(step.attribute == "then_branch", np.bool_))
            copy.place(node.graph, before=node)
    return copy.model
