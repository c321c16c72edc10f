"""What the user might try next, from what the report shows."""

from __future__ import annotations

from onnxfit.options import Options
from onnxfit.pipeline import measuring
from onnxfit.quantities import format_bytes
from onnxfit.report import OptimizeReport

# Below these, a model is quick or small enough that more effort would not be noticed.
_WORK_WORTH_QUANTIZING = 10**8
_MEMORY_WORTH_SPLITTING = 256 << 20
_LEAST_BYTES_OF_A_FLOAT = 2


def after(report: OptimizeReport, asked: Options) -> list[str]:
    if asked.ratio:
        return []
    has_integer_weights = report.after.weight_bytes < _LEAST_BYTES_OF_A_FLOAT * report.after.parameters
    is_for_a_cpu = report.target in ("generic", "cpu")
    needed = report.memory_after.session_estimate
    worthwhile = {
        "Pass real inputs with --data, so that more of the result can be verified.": (
            report.verification.status == "unverified" and report.verification.runs > 0 and asked.data is None
        ),
        "The model is too large to be timed unasked; --profile times it.": (
            report.latency is None and asked.latency and asked.verify and not measuring.is_quick_to_time(report)
        ),
        "If the model will run on ONNX Runtime's CPU provider, --target cpu adds the rewrites that pay there.": (
            report.target == "generic"
        ),
        "If its inputs always have one size, --input-shape lets more be computed beforehand.": (
            not report.after.static and asked.memory_budget is None and not asked.input_shape
        ),
        "If a small error will do, --precision int8 --data FOLDER may make it faster and smaller.": (
            is_for_a_cpu
            and asked.precision is None
            and not has_integer_weights
            and report.after.multiply_adds > _WORK_WORTH_QUANTIZING
        ),
        f"A run holds about {format_bytes(needed)}; --memory-budget splits layers to lower that.": (
            needed > _MEMORY_WORTH_SPLITTING and asked.memory_budget is None
        ),
    }
    return [suggestion for suggestion, applies in worthwhile.items() if applies]
