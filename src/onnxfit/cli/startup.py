"""Settings that only a process of onnxfit's own may make. The library makes none."""

from __future__ import annotations

import gc
import logging
import os
import signal

# A graph is a great many long-lived objects, which the collector would scan again and again.
_COLLECTOR_THRESHOLDS = (200_000, 50, 100)


def tune_process() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written files are removed
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    # Starting BLAS threads costs more CPU time than the little linear algebra done here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # What onnx-ir logs about a faulty model, the loader then reports as one error.
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)
