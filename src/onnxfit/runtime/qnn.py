"""Asks Qualcomm's HTP compiler which nodes it takes. It needs no device."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from onnxfit.errors import UnmetError
from onnxfit.runtime.session import Runnable, quiet_options, translated_errors

COMPILER = "qnn-htp"

# Snapdragon 8 Gen 3 (SM8650). Support varies with the SoC.
_SOC = {"soc_model": "57", "htp_arch": "75"}


@dataclass(frozen=True)
class Assignment:
    """`taken` is by node name. A node that the runtime's own optimizer removed first is not in it."""

    partitions: int
    taken: dict[str, bool]
    ops_on_cpu: list[str]


def assign(model: Runnable) -> Assignment:
    import onnxruntime

    try:
        import onnxruntime_qnn
    except ImportError as error:
        raise UnmetError("Qualcomm's compiler is not installed; install onnxfit with its qnn extra") from error
    name = onnxruntime_qnn.get_ep_name()
    with translated_errors(), _silenced():
        if all(device.ep_name != name for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
        options = quiet_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings = {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "offload_graph_io_quantization": "0",
            **_SOC,
        }
        options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_name == name][:1], settings)
        session = onnxruntime.InferenceSession(model, options, enable_fallback=0)
        parts = [
            (part.ep_name == name, [(node.name, node.op_type) for node in part.get_nodes()])
            for part in session.get_provider_graph_assignment_info()
        ]
        del session
    return Assignment(
        sum(taken for taken, _ in parts),
        {node.partition("_token_")[0]: taken for taken, members in parts for node, _ in members},
        [op for taken, members in parts if not taken for _, op in members],
    )


@contextmanager
def _silenced() -> Iterator[None]:
    """The compiler prints its progress straight to the process's output, where JSON may be going."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with tempfile.TemporaryFile() as sink:
            for stream in saved:
                os.dup2(sink.fileno(), stream)
            yield
    finally:
        for stream, original in saved.items():
            os.dup2(original, stream)
            os.close(original)
