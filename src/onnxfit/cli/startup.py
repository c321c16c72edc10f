"""Settings that only a process of onnxfit's own may make."""

from __future__ import annotations

import gc
import logging
import os


def tune_process() -> None:
    # A graph is a great many long-lived objects, which the collector would scan again and again.
    gc.set_threshold(200_000, 50, 100)
    # Starting BLAS threads costs more CPU time than the little linear algebra done here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # What onnx-ir logs about a faulty model, the loader then reports as one error.
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)
