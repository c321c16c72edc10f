"""Asks Qualcomm's HTP compiler which nodes it takes. It needs no device, and runs in the child."""

from __future__ import annotations

import onnxruntime_qnn

from onnxfit.runtime import providers
from onnxfit.runtime.base import Assignment, Runnable

# Snapdragon 8 Gen 3 (SM8650). Support varies with the SoC.
_SOC = {"soc_model": "57", "htp_arch": "75"}


def assign(model: Runnable) -> Assignment:
    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0", **_SOC}
    return providers.assign(model, onnxruntime_qnn, settings)
