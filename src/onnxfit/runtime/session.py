"""ONNX Runtime sessions, with its many exception types turned into one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

Runnable: TypeAlias = Path | bytes
Feeds: TypeAlias = Mapping[str, NDArray[Any]]


class RunError(Exception):
    """The runtime could not load or run a model."""


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions share no base class
        message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
        raise RunError(re.sub(r"/\S+\.(?:cc|h|cpp):\d+ (?:.*?\)(?: const)? )?", "", message)[:400]) from error


def quiet_options() -> Any:
    import onnxruntime  # takes a tenth of a second, which most unverified runs need not pay

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return options


class Session:
    """Runs the graph as written, or, with `stock`, as a session with default options does."""

    def __init__(self, model: Runnable, *, stock: bool = False, threads: int = 0) -> None:
        import onnxruntime

        options = quiet_options()
        options.intra_op_num_threads = threads
        if not stock:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with translated_errors():
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )

    def run(self, feeds: Feeds) -> dict[str, Any]:
        names = [output.name for output in self._session.get_outputs()]
        with translated_errors():
            return dict(zip(names, self._session.run(None, dict(feeds))))
