"""Settings that only a process of onnxfit's own may make. The library makes none."""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys

# A graph is a great many long-lived objects, which the collector would scan again and again.
_COLLECTOR_THRESHOLDS = (200_000, 50, 100)


def tune_process() -> None:
    _open_closed_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written files are removed
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    # Starting BLAS threads costs more CPU time than the little linear algebra done here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # What onnx-ir logs about a faulty model, the loader then reports as one error.
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)


def _open_closed_streams() -> None:
    """A service may start us with a stream closed. The next file to be opened would then take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
