"""A report as one self-contained page: no script, no network, and every name from the model escaped."""

from __future__ import annotations

import jinja2

from onnxfit.quantities import format_bytes, format_count
from onnxfit.render import charts, text
from onnxfit.report import InspectReport, OptimizeReport
from onnxfit.version import VERSION


def page(report: OptimizeReport | InspectReport, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxfit.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda item: text.printable(item) if type(item) is str else item,
    )
    environment.filters.update(bytes=format_bytes, amount=format_count, by_cause=text.by_cause, shape=text.shape)
    environment.filters.update(sentence=text.sentence, duration=text.duration, times=text.times)
    environment.filters.update(conditions=text.conditions, how_timed=text.how_timed)
    environment.filters.update(layers=text.layers, speed=text.quantized_speed)
    environment.globals.update(kinds=text.KINDS)
    shared = {
        "report": report,
        "title": title,
        "version": VERSION,
        "timeline": _timeline(report),
        "graph": None if report.placement is None else charts.partition_map(report.placement.units),
    }
    if isinstance(report, InspectReport):
        chart = charts.memory_chart({"model": report.memory}, None, [])
        return environment.get_template("inspect.html").render(
            shared, chart=chart, figures=text.figures(report.summary)
        )
    curves = {"before": report.memory_before, "after": report.memory_after}
    chart = charts.memory_chart(curves, report.memory_budget, report.regions)
    errors = None if report.quantized is None else charts.error_chart(report.quantized.groups)
    rows = text.before_and_after(report)
    return environment.get_template("optimize.html").render(shared, chart=chart, errors=errors, rows=rows)


def _timeline(report: OptimizeReport | InspectReport) -> charts.TimeChart | None:
    if isinstance(report, InspectReport):
        return None if report.profile is None else charts.time_chart({"model": report.profile})
    timing = report.timing
    return None if timing is None else charts.time_chart({"before": timing.before, "after": timing.after})
