"""Puts what was found into words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnxfit.report import OutputCheck, Verification
from onnxfit.verifier.baseline import Judgement, Verdict

VERIFIED = "verified"
DIFFERS = "differs"
UNVERIFIED = "unverified"
SKIPPED = "skipped"

HOW = "Pass real inputs with --data FILE.npz."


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


def with_reasons(kind: str, reasons: Mapping[str, str]) -> list[str]:
    return [f"{kind} '{name}' ({reason})" if kind else f"{name} ({reason})" for name, reason in reasons.items()]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
