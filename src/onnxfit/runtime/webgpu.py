"""Asks the WebGPU provider which nodes it takes and how many kernels it starts. It runs in the child."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnxruntime_ep_webgpu

from onnxfit.ops import families
from onnxfit.runtime import providers
from onnxfit.runtime.base import Assignment, Runnable

_TO_HOST = "MemcpyToHost"
_FROM_HOST = "MemcpyFromHost"


def assign(model: Runnable) -> Assignment:
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"  # nothing is timed, so any adapter will do
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
        as_run = Path(folder, "as_run.onnx")
        assignment = providers.assign(model, onnxruntime_ep_webgpu, {}, as_run)
        ops = [node.op_type for node in onnx.load(as_run, load_external_data=False).graph.node]
    copies = ops.count(_TO_HOST) + ops.count(_FROM_HOST)
    kernels = _working(ops) - _working(assignment.ops_on_cpu) - copies
    # The provider takes nodes one by one and makes no partitions. Its copies say the same more exactly.
    return replace(assignment, partitions=None, figures={"kernels": kernels, "host_copies": copies})


def _working(ops: Sequence[str]) -> int:
    return sum(op not in families.RESHAPING for op in ops)
