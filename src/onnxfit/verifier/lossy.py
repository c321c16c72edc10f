"""Checks a lossy change: its error over all ordinary inputs together has to stay within its budget."""

from __future__ import annotations

from collections import defaultdict

from onnxfit import observing
from onnxfit.observing import Deviation
from onnxfit.relations import ErrorBudget
from onnxfit.report import OutputCheck, Verification
from onnxfit.runtime.base import RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.verifier import verdicts
from onnxfit.verifier.reference import Reference
from onnxfit.verifier.verdicts import DIFFERS, HOW, UNVERIFIED, VERIFIED


def check(reference: Reference, session: IsolatedSession, budget: ErrorBudget) -> Verification:
    if budget.needs_data and reference.samples is None:
        reason = f"the error of a quantized model means something only on real inputs. {HOW}"
        return Verification(UNVERIFIED, reason, unchecked=["the whole model"])
    deviations: defaultdict[str, Deviation] = defaultdict(Deviation)
    runs = 0
    for trial in reference.every_trial():
        if trial.draw.magnitude != 1:
            continue
        try:
            results = reference.observed(session, trial)
        except RunError as error:
            return Verification(DIFFERS, f"ONNX Runtime cannot run it on {trial.described}: {error}")
        if results.keys() != trial.outputs.keys():
            return Verification(DIFFERS, f"the outputs are {list(results)}, not {list(trial.outputs)}")
        runs += 1
        for name, want in trial.outputs.items():
            deviations[name] += observing.deviation(want, results[name])
    checks = [
        OutputCheck(name, found.error, found.error <= budget.max_error, f"it differs by {found.error:.2%}")
        for name, found in deviations.items()
    ]
    if not checks:
        return Verification(UNVERIFIED, f"no ordinary input ran. {HOW}", unchecked=["the whole model"])
    worst = max(checks, key=lambda check: check.error)
    origin = verdicts.counted(runs, "drawn input") if reference.samples is None else reference.origin
    message = f"output '{worst.name}' differs by {worst.error:.2%} on {origin}"
    allowed = f"the {100 * budget.max_error:g}% that is allowed"
    if not worst.agrees:
        return verdicts.verification(DIFFERS, f"{message}, which is past {allowed}", runs, checks)
    found = verdicts.verification(VERIFIED, f"{message}, within {allowed}", runs, checks)
    silent = [f"the error of output '{name}' (it held nothing)" for name, each in deviations.items() if not each.size]
    return verdicts.with_gaps(found, [*reference.missed, *silent])
