"""Reports as text. Every cell is plain text, never markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import singledispatch

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxfit import report as facts
from onnxfit.quantities import format_bytes, format_count
from onnxfit.render import text

_ROWS_SHOWN = 12
_LARGEST_SHOWN = 5
_SLOWEST_SHOWN = 8
_WIDTH_IN_A_LOG = 160
_BAR_WIDTH = 30
_STATUS_STYLE = {"verified": "green", "differs": "red"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would end the process with a status of its own."""
        raise BrokenPipeError


class _Screen:
    def __init__(self) -> None:
        self._console = _Console(markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = _WIDTH_IN_A_LOG

    def line(self, content: str = "", style: str = "") -> None:
        self._console.print(Text(self._clean(content), style), soft_wrap=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]], limit: int | None = _ROWS_SHOWN) -> None:
        """A heading that starts with `>` is aligned right."""
        if not (listed := list(rows)):
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in header:
            table.add_column(heading.lstrip(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold")
        for row in listed[:limit]:
            table.add_row(*(Text(self._clean(cell)) for cell in row))
        self._console.print(table)
        if limit is not None and len(listed) > limit:
            self.line(f"... and {len(listed) - limit} more; --json lists them all", "dim")
        self.line()

    def _clean(self, content: object) -> str:
        encoding = self._console.encoding
        return text.printable(content).encode(encoding, "backslashreplace").decode(encoding)

    def findings(self, heading: str, findings: Iterable[facts.Finding]) -> None:
        rows = (
            (group[0].op, len(group), group[0].node, group[0].reason, group[0].fix or "")
            for group in text.by_cause(findings)
        )
        self.table((heading, ">Count", "First", "Why", "Fix"), rows)

    def transposes(self, remaining: Sequence[facts.RemainingTranspose]) -> None:
        rows = (
            (t.node, "~" * (not t.static) + format_bytes(t.bytes), t.pinned_above, t.pinned_below) for t in remaining
        )
        self.table(("Transpose", ">Bytes", "Pinned above by", "Pinned below by"), rows, limit=_LARGEST_SHOWN)

    def profile(self, measured: facts.Profile) -> None:
        def share(seconds: float) -> str:
            return f"{measured.share(seconds):.1%}"

        def bar(seconds: float) -> str:
            return "#" * round(_BAR_WIDTH * measured.share(seconds))

        ops = ((x.op, x.layers, text.duration(x.seconds), share(x.seconds), bar(x.seconds)) for x in measured.ops)
        self.table(("Op, as a stock session runs it", ">Layers", ">Time", ">Share", ""), ops)
        slowest = sorted(measured.layers, key=lambda layer: -layer.seconds)
        layers = ((x.node, x.op, x.shape or "", text.duration(x.seconds), share(x.seconds)) for x in slowest)
        self.table(("Layer", "Op", "Output", ">Time", ">Share"), layers, limit=_SLOWEST_SHOWN)
        outside = sum(entry.seconds for entry in measured.ops if entry.kind != "products")
        self.line(
            f"A run takes {text.duration(measured.latency)}, {measured.share(outside):.0%} of it outside "
            f"{text.KINDS['products']}. {text.conditions(measured.setting)}"
        )
        self.line()


def show(report: facts.Report) -> None:
    _show(report, _Screen())


@singledispatch
def _show(report: facts.Report, screen: _Screen) -> None:
    raise NotImplementedError(type(report))


@_show.register
def _optimized(report: facts.OptimizeReport, screen: _Screen) -> None:
    screen.table(("", ">Before", ">After"), text.before_and_after(report), limit=None)
    if report.latency is not None:
        screen.line(text.how_timed(report), "dim")
    for suggestion in report.next_steps:
        screen.line(f"Next: {suggestion}", "cyan")
    if report.latency is not None or report.next_steps:
        screen.line()
    for change in report.changes:
        screen.line(f"Changed the {change.name}: {change.summary}.")
    if report.quantized is not None:
        _quantized(report.quantized, screen)
    rows = ((p.name, p.applied, len(p.declined) or "", p.exactness) for p in report.passes if p.applied)
    screen.table(("Pass", ">Rewrites", ">Declined", "Class"), rows, limit=None)
    screen.transposes(report.transposes)
    screen.table(
        ("Split from", "To", "Form", ">Parts", ">Extra multiply-adds"),
        ((r.first, r.last, r.form, r.bands, format_count(r.extra_multiply_adds)) for r in report.regions),
    )
    screen.findings("Malformed, left as it is", report.malformed)
    if report.placement is not None:
        _partitioned(report.placement, screen)
    if report.timing is not None:
        screen.profile(report.timing.after)
        trials = ((trial.flags, text.times(trial.ratio), trial.outcome) for trial in report.timing.trials)
        screen.table(("Tried", ">Latency", "Outcome"), trials, limit=None)
    for note in report.notes:
        screen.line(note)
    if not report.after.static:
        advice = "" if report.before.static else "; --input-shape pins them"
        screen.line(f"Figures with ~ use stand-ins for dynamic lengths{advice}.", "dim")
    for entry in report.rolled_back:
        screen.line(f"Left out the pass '{entry.name}': {entry.reason}", "red")
    _verdict(report.verification, screen)


@_show.register
def _built(report: facts.BuildReport, screen: _Screen) -> None:
    def row(model: facts.BuiltModel) -> tuple[str, ...]:
        if (made := model.report) is None:
            return model.output, "failed", "", "", ""
        latency, error = made.latency, made.verification.worst_error
        return (
            model.output,
            {"differs": "lossy", "skipped": "not verified"}.get(made.verification.status, made.verification.status),
            "" if latency is None else f"{text.duration(latency.before)} to {text.duration(latency.after)}",
            f"{format_bytes(made.before.weight_bytes)} to {format_bytes(made.after.weight_bytes)}",
            "" if error is None else f"{error:.1e}",
        )

    for model in report.models:
        if model.report is None:
            screen.line(f"{model.output}: {model.error}", "red")
            continue
        for entry in model.report.rolled_back:
            screen.line(f"{model.output}: left out the pass '{entry.name}': {entry.reason}", "yellow")
        if model.report.verification.status == "unverified":
            screen.line(f"{model.output}: {model.report.verification.message}", "yellow")
        for name in model.unused:
            screen.line(f"{model.output} no longer uses {name}; delete that file unless another model does")
    header = ("Model", "Result", ">Latency on this CPU", ">Size of weights", ">Worst error")
    screen.table(header, map(row, report.models), limit=None)


def _quantized(done: facts.Quantized, screen: _Screen) -> None:
    screen.line(text.quantized_speed(done))
    screen.line()
    alike: dict[tuple[str, str], list[facts.LayerGroup]] = {}
    for group in done.groups:
        alike.setdefault((group.form, group.reason or ""), []).append(group)
    rows = (
        (form, sum(len(g.layers) for g in groups), f"{sum(g.time_share for g in groups):.0%}", groups[0].layers[0], why)
        for (form, why), groups in alike.items()
    )
    screen.table(("Form", ">Layers", ">Float time", "First", "Why float"), rows)


def _verdict(report: facts.Verification, screen: _Screen) -> None:
    prefix = {"verified": "Verified: ", "differs": "Not the same: "}.get(report.status, "")
    screen.line(text.sentence(prefix + report.message), _STATUS_STYLE.get(report.status, "yellow"))


@_show.register
def _verified(report: facts.Verification, screen: _Screen) -> None:
    rows = ((o.name, f"{o.error:.1e}", "agrees" if o.agrees else o.detail) for o in report.outputs)
    screen.table(("Output", ">Error", ""), rows)
    _verdict(report, screen)


@_show.register
def _inspected(report: facts.InspectReport, screen: _Screen) -> None:
    for heading, tensors in (("Input", report.inputs), ("Output", report.outputs)):
        rows = ((t.name, t.type, text.shape(t), t.layout, "; ".join(t.evidence)) for t in tensors)
        screen.table((heading, "Type", "Shape", "Layout", "Evidence"), rows)
    usage = report.memory
    figures = {
        **text.figures(report.summary),
        "Parameters": format_count(report.summary.parameters),
        "Live peak": f"{format_bytes(usage.live_peak)} at {usage.peak_node}",
        "Session memory (estimate)": format_bytes(usage.session_estimate),
    }
    if usage.measured is not None:
        figures["Session memory (measured)"] = format_bytes(usage.measured)
    if (quantized := report.quantization) is not None:
        figures["QDQ groups"] = f"{quantized.groups}, with {quantized.multiply_add_share:.0%} of the multiply-adds"
    screen.table((f"Opset {report.opset}", ""), figures.items(), limit=None)
    screen.line("Ops: " + ", ".join(f"{op} {count}" for op, count in report.ops.items()))
    screen.line()
    screen.table(
        ("Alive at the peak", ">Bytes"), ((t.name, format_bytes(t.bytes)) for t in usage.alive), limit=_LARGEST_SHOWN
    )
    screen.transposes(report.transposes)
    if quantized is not None:
        screen.findings("Not quantized", quantized.ungrouped)
        screen.findings("Malformed", quantized.malformed)
    if report.placement is not None:
        _partitioned(report.placement, screen)
    if report.profile is not None:
        screen.profile(report.profile)
    for warning in report.warnings:
        screen.line(warning, "yellow")


@_show.register
def _partitioned(report: facts.PartitionReport, screen: _Screen) -> None:
    rows = (
        (
            index,
            p.device,
            len(p.nodes),
            format_count(p.multiply_adds),
            format_bytes(p.input_bytes),
            format_bytes(p.output_bytes),
        )
        for index, p in enumerate(report.partitions)
    )
    screen.table(("Partition", "Device", ">Nodes", ">Multiply-adds", ">Bytes in", ">Bytes out"), rows)
    screen.findings("On the CPU", report.refused)
    screen.findings("Warning", report.warnings)
    count = len(report.partitions)
    screen.line(
        f"{report.target}: {count} partition{'s' * (count != 1)}, {report.node_share:.0%} of the nodes, "
        f"{report.multiply_add_share:.0%} of the multiply-adds. Worth using: {report.verdict}"
        + (f"; with shapes pinned: {report.verdict_if_static}" if report.verdict_if_static else "")
    )
    if report.figures:
        screen.line(f"Estimated: {_figures(report.figures)}")
    if (check := report.check) is not None:
        screen.line()
        screen.findings("The compiler differs", check.differences)
        agreed = f"{check.ops_compared - len(check.differences)} of {check.ops_compared} ops placed as predicted"
        if check.partitions is not None:
            agreed = f"the compiler's partitions: {check.partitions}, with {agreed}"
        screen.line(text.sentence(check.error or agreed))
        if check.figures:
            screen.line(f"The compiler counts: {_figures(check.figures)}")
    if report.exported:
        screen.line(f"Wrote {', '.join(report.exported)}")


@_show.register
def _ran(report: facts.RunReport, screen: _Screen) -> None:
    devices: dict[tuple[str, str], list[float]] = {}
    for step in report.steps:
        devices.setdefault((step.device, step.provider), []).append(step.seconds)
    rows = ((*device, len(seconds), text.duration(sum(seconds))) for device, seconds in devices.items())
    screen.table(("Device", "Provider", ">Parts", ">Busy"), rows, limit=None)
    screen.line(
        f"A run takes {text.duration(report.measured)} of wall time. Timed alone, the parts predict "
        f"{text.duration(report.predicted)} side by side, and {text.duration(report.in_sequence)} one after another."
    )
    screen.line(f"Each device had {report.threads} thread{'s' * (report.threads != 1)}.")
    if report.samples > 1:
        screen.line(
            f"Ran {report.samples} samples, and timed the first. Their outputs are stacked on a new first axis."
        )


def _figures(figures: dict[str, int]) -> str:
    return ", ".join(
        f"{format_bytes(number)} of {name.removesuffix('_bytes')}"
        if name.endswith("_bytes")
        else f"{number:,} {name.replace('_', ' ')}"
        for name, number in figures.items()
    )


@_show.register
def _passes(report: facts.PassList, screen: _Screen) -> None:
    rows = (
        (p.name, p.exactness, "always" if p.default else ", ".join(p.targets) or "if enabled", p.description)
        for p in report.passes
    )
    screen.table(("Pass", "Class", "Runs", "What it does"), rows, limit=None)


@_show.register
def _targets(report: facts.TargetList, screen: _Screen) -> None:
    rows = ((t.name, t.description, "yes" if t.checked else "no", t.source) for t in report.targets)
    screen.table(("Target", "For", "Checked on the real thing", "Source"), rows, limit=None)
