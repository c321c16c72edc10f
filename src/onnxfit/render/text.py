"""Wording that the terminal and the page share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from onnxfit.quantities import format_bytes, format_count

if TYPE_CHECKING:
    from onnxfit.report import Finding, OptimizeReport, Summary, Tensor


def printable(text: object) -> str:
    """Names come from the model, so control characters in them are spelled out and never obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def shape(tensor: Tensor) -> str:
    return "any" if tensor.shape is None else f"[{', '.join('?' if d is None else str(d) for d in tensor.shape)}]"


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those with one op, reason and fix together, the largest group first."""
    groups = defaultdict(list)
    for finding in findings:
        unnamed = "".join(finding.reason.split("'")[::2])
        groups[finding.op, unnamed, finding.fix].append(finding)
    return sorted(groups.values(), key=len, reverse=True)


def figures(summary: Summary) -> dict[str, str]:
    about = "" if summary.static else "~"
    return {
        "Nodes": str(summary.nodes),
        "Transposes": str(summary.transposes),
        "Transposed bytes": about * bool(summary.transposed_bytes) + format_bytes(summary.transposed_bytes),
        "Size of weights": format_bytes(summary.weight_bytes),
        "Multiply-adds": about + format_count(summary.multiply_adds),
    }


def before_and_after(report: OptimizeReport) -> list[tuple[str, str, str]]:
    before, after = figures(report.before), figures(report.after)
    rows = [(name, before[name], after[name]) for name in before]
    if report.regions or report.memory_budget is not None:
        old, new = report.memory_before, report.memory_after
        rows.append(("Live peak", format_bytes(old.live_peak), format_bytes(new.live_peak)))
        rows.append(
            (
                "Session memory (estimate)",
                format_bytes(old.session_estimate),
                format_bytes(new.session_estimate),
            )
        )
        if new.measured is not None:
            rows.append(("Session memory (measured)", "", format_bytes(new.measured)))
    if report.verification.worst_error is not None:
        rows.append(("Worst error", "", f"{report.verification.worst_error:.1e}"))
    return rows


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (not text.endswith("."))
