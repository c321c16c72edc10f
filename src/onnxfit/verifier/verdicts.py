"""Puts what was found into words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxfit.quantities import some
from onnxfit.report import OutputCheck, Verification
from onnxfit.verifier.baseline import Judgement, Verdict

VERIFIED = "verified"
DIFFERS = "differs"
UNVERIFIED = "unverified"
SKIPPED = "skipped"

HOW = "Pass real inputs with --data."


def output_check(name: str, judgements: Sequence[Judgement]) -> OutputCheck:
    """The worst over all inputs. A mismatch that noise may explain is still told."""
    by_verdict = defaultdict(list)
    for judgement in judgements:
        by_verdict[judgement.verdict].append(judgement.difference)
    worst = {verdict: max(found, key=lambda each: each.error) for verdict, found in by_verdict.items()}
    if (wrong := worst.get(Verdict.DIFFERS)) is not None:
        return OutputCheck(name, wrong.error, False, wrong.detail)
    agreed = worst.get(Verdict.AGREES)
    if (drowned := worst.get(Verdict.DROWNED)) is None:
        assert agreed is not None
        return OutputCheck(name, agreed.error, True, agreed.detail)
    where = f"on {len(by_verdict[Verdict.DROWNED])} of {counted(len(judgements), 'input')}"
    detail = f"{drowned.detail}; {where}, rounding or chance alone changes it"
    return OutputCheck(name, drowned.error, agreed is not None, detail)


def verification(
    status: str, message: str, runs: int, checks: list[OutputCheck], unchecked: Sequence[str] = ()
) -> Verification:
    worst = max((check.error for check in checks), default=None)
    return Verification(status, message, runs, worst, checks, list(unchecked))


def unverifiable(reason: object) -> Verification:
    return Verification(UNVERIFIED, str(reason), unchecked=["the whole model"])


def with_gaps(found: Verification, gaps: Sequence[str]) -> Verification:
    """The verdict, given that nothing showed these."""
    gaps = [gap for gap in gaps if gap not in found.unchecked]
    if not gaps or found.status in (SKIPPED, DIFFERS):
        return found
    message = f"{found.message.rstrip('.')}. Not checked: {some(gaps)}"
    return replace(found, status=UNVERIFIED, message=message, unchecked=[*gaps, *found.unchecked])


def merged(stages: Sequence[Verification]) -> Verification:
    """The verdict on a chain of changes, from those on its links. It speaks of the outputs as the worst link does."""
    if len(stages) == 1 or stages[0].status == SKIPPED:
        return stages[0]
    statuses = [stage.status for stage in stages]
    worst = max(reversed(stages), key=lambda stage: stage.worst_error or 0)
    messages = {stage.message.rstrip("."): None for stage in stages if stage.status != VERIFIED or stage is worst}
    return replace(
        worst,
        status=next(status for status in (DIFFERS, UNVERIFIED, VERIFIED) if status in statuses),
        message="; ".join(messages),
        runs=max(stage.runs for stage in stages),
        unchecked=list(dict.fromkeys(gap for stage in stages for gap in stage.unchecked)),
    )


def about(subject: str, found: Verification) -> Verification:
    """Opens the message of an unverified verdict with a subject, such as 'the result is'."""
    if found.status != UNVERIFIED:
        return found
    return replace(found, message=f"{subject} unverified{' in part' * bool(found.runs)}: {found.message}")


def with_reasons(kind: str, reasons: Mapping[str, str]) -> list[str]:
    return [f"{kind} '{name}' ({reason})" if kind else f"{name} ({reason})" for name, reason in reasons.items()]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
