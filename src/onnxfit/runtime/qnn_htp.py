"""Asks Qualcomm's HTP compiler which nodes it takes. It needs no device, and runs in the child."""

from __future__ import annotations

import onnxruntime
import onnxruntime_qnn

from onnxfit.runtime.base import Runnable
from onnxfit.runtime.compilers import Assignment
from onnxfit.runtime.session import quiet_options, translated_errors

# Snapdragon 8 Gen 3 (SM8650). Support varies with the SoC.
_SOC = {"soc_model": "57", "htp_arch": "75"}


def assign(model: Runnable) -> Assignment:
    provider = onnxruntime_qnn.get_ep_name()
    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0", **_SOC}
    with translated_errors():
        onnxruntime.register_execution_provider_library(provider, onnxruntime_qnn.get_library_path())
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
        options = quiet_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(devices[:1], settings)
        session = onnxruntime.InferenceSession(model, options, enable_fallback=0)
        parts = session.get_provider_graph_assignment_info()
    return Assignment(
        partitions=sum(part.ep_name == provider for part in parts),
        taken={
            node.name.partition("_token_")[0]: part.ep_name == provider for part in parts for node in part.get_nodes()
        },
        ops_on_cpu=[node.op_type for part in parts if part.ep_name != provider for node in part.get_nodes()],
    )
