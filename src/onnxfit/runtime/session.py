"""ONNX Runtime in this process. Only the child imports this; other code uses `isolated`."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxfit.runtime import system
from onnxfit.runtime.base import Feeds, KernelEntry, OutOfMemoryError, Outputs, RunError, Runnable

# Read once, when onnxruntime starts. It would otherwise send telemetry, on Linux too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_LONGEST_MESSAGE = 400
_MEASURED_RUNS = 3
_FATAL_ONLY = 4
_RESET_HIGH_WATER_MARK = "5"


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions share no base class
        message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
        if isinstance(error, MemoryError) or re.search("bad_alloc|bad allocation|Failed to allocate", message):
            raise OutOfMemoryError("it needs more memory than it may take") from error
        message = re.sub(r"/\S+\.(?:cc|h|cpp):\d+ (?:.*?\)(?: const)? )?", "", message)
        raise RunError(message[:_LONGEST_MESSAGE]) from error


def quiet_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def stock(model: Runnable) -> Any:
    """An `InferenceSession` with default options, for running a model in this process."""
    with translated_errors():
        return onnxruntime.InferenceSession(model, quiet_options(), providers=["CPUExecutionProvider"])


class Session:
    """Runs the graph as written, or, with `stock`, as a session with default options does."""

    def __init__(self, model: Runnable, *, stock: bool = False, threads: int = 0) -> None:
        options = quiet_options()
        options.intra_op_num_threads = threads
        if not stock:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = False
            options.enable_mem_pattern = False
            options.enable_mem_reuse = False  # it trusts declared shapes, and keeps freed buffers
            options.add_session_config_entry("session.disable_prepacking", "1")
        if not stock or not threads:  # only a timing names its threads, and gains from their spinning
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with translated_errors():
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )

    def run(self, feeds: Feeds) -> Outputs:
        names = [output.name for output in self._session.get_outputs()]
        with translated_errors():
            return dict(zip(names, self._session.run(None, dict(feeds))))


# What the parent calls.

_held: dict[int, Session] = {}


def hold(key: int, model: Runnable, stock: bool) -> None:
    _held[key] = Session(model, stock=stock)


def run_held(key: int, feeds: Feeds) -> Outputs:
    return _held[key].run(feeds)


def release(key: int) -> None:
    del _held[key]
    if not _held and system.STATUS.exists():
        _return_freed_memory()


def run_once(model: Runnable) -> Outputs:
    return Session(model, threads=1).run({})


def write_as_run(model: Runnable, path: Path) -> None:
    """The graph after a stock session's fusions. Its weights go to a file beside it."""
    options = quiet_options()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.disable_prepacking", "1")
    with translated_errors():
        onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def measure(model: Runnable, feeds: Feeds) -> int:
    """With the default number of threads, since each has a stack and scratch memory of its own."""
    session = Session(model, stock=True)
    _return_freed_memory()
    Path("/proc/self/clear_refs").write_text(_RESET_HIGH_WATER_MARK)
    loaded = system.own_bytes("VmRSS")
    for _ in range(_MEASURED_RUNS):
        session.run(feeds)
    return system.own_bytes("VmHWM") - loaded


def _return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc only
        trim(0)


def cpu_kernels() -> list[KernelEntry]:
    entries = []
    for kernel in onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            first, last = kernel.version_range
            entries.append(KernelEntry(kernel.op_name, range(first, last + 1), kernel.type_constraints))
    return entries
