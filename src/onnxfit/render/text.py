"""Wording that the terminal and the page share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from onnxfit.quantities import format_bytes, format_count

if TYPE_CHECKING:
    from onnxfit.report import Finding, LayerGroup, OptimizeReport, Quantized, Summary, Tensor, TimingSetting

_SHAPES_LISTED = 3
KINDS = {
    "products": "convolutions and matrix products",
    "normalization": "normalizations and reductions",
    "movement": "moving data",
    "other": "elementwise and other",
}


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
        "Size of weights": format_bytes(summary.weight_bytes),
        "Nodes": str(summary.nodes),
        "Transposes": str(summary.transposes),
        "Transposed bytes": about * bool(summary.transposed_bytes) + format_bytes(summary.transposed_bytes),
        "Multiply-adds": about + format_count(summary.multiply_adds),
    }


class Comparison(NamedTuple):
    figure: str
    before: str
    after: str


def before_and_after(report: OptimizeReport) -> list[Comparison]:
    """What users come for is first: latency, memory, size and error."""
    old, new = report.memory_before, report.memory_after
    about = "" if report.after.static else "~"
    rows = []
    if (latency := report.latency) is not None:
        rows.append(Comparison("Latency (measured)", duration(latency.before), duration(latency.after)))
    if (timing := report.timing) is not None:
        low, high = timing.ratio_interval
        rows.append(Comparison("Latency ratio", "", f"{times(timing.ratio)} ({low:.2f} to {high:.2f})"))
    if new.measured is not None:
        rows.append(Comparison("Session memory (measured)", "", format_bytes(new.measured)))
    estimates = (about + format_bytes(usage.session_estimate) for usage in (old, new))
    rows.append(Comparison("Session memory (estimate)", *estimates))
    if report.regions or report.memory_budget is not None:
        rows.append(Comparison("Live peak (estimate)", format_bytes(old.live_peak), format_bytes(new.live_peak)))
    before, after = figures(report.before), figures(report.after)
    counted = [Comparison(name, before[name], after[name]) for name in before]
    if report.verification.worst_error is not None:
        counted.insert(1, Comparison("Worst error", "", f"{report.verification.worst_error:.1e}"))
    return rows + counted


def how_timed(report: OptimizeReport) -> str:
    if (latency := report.latency) is None:
        return ""
    elsewhere = f" That is this machine's CPU, and not {report.target}." if report.placement is not None else ""
    return f"The latency is the median of {latency.runs} runs on ONNX Runtime. {conditions(latency.setting)}{elsewhere}"


def duration(seconds: float) -> str:
    milliseconds = round(seconds * 1000, 3)
    return f"{milliseconds:.3g} ms" if round(milliseconds) < 1000 else f"{seconds:.2f} s"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"x{ratio:.2f}"


def layers(group: LayerGroup) -> str:
    return group.layers[0] + (f" and {len(group.layers) - 1} more" if len(group.layers) > 1 else "")


def quantized_speed(done: Quantized) -> str:
    listed = ", ".join(f"{times(share)} on {machine}" for machine, share in done.estimated_times.items())
    return f"Against the float result, the estimated latency is {listed}."


def conditions(setting: TimingSetting) -> str:
    shapes = [f"{name} {lengths}" for name, lengths in setting.shapes.items()]
    listed = ", ".join(shapes[:_SHAPES_LISTED]) + " and others" * (len(shapes) > _SHAPES_LISTED)
    threads = f"{setting.threads} thread{'s' * (setting.threads != 1)}"
    stated = f"Timed on {threads} of {setting.machine}{', with ' * bool(shapes)}{listed}."
    return stated + " Those sizes are a guess; give yours with --data or --input-shape." * setting.guessed_shapes


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (not text.endswith("."))
