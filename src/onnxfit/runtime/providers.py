"""Starts ONNX Runtime's plug-in providers, and asks them, in the child, which nodes they take."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import onnxruntime

from onnxfit.runtime.base import Assignment, Runnable
from onnxfit.runtime.session import quiet_options, translated_errors


def add(options: Any, package: ModuleType, settings: Mapping[str, str]) -> None:
    """Gives a session's options the package's provider, on the first device that it has."""
    provider = package.get_ep_name()
    if all(device.ep_name != provider for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(provider, package.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
    options.add_provider_for_devices(devices[:1], settings)


def assign(model: Runnable, package: ModuleType, settings: Mapping[str, str], as_run: Path | None = None) -> Assignment:
    """`as_run` gets the graph that the session would run, with its own fusions and copies."""
    provider = package.get_ep_name()
    with translated_errors():
        options = quiet_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        add(options, package, settings)
        if as_run is not None:
            options.optimized_model_filepath = str(as_run)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        session = onnxruntime.InferenceSession(model, options, enable_fallback=0)
        parts = session.get_provider_graph_assignment_info()
    return Assignment(
        partitions=sum(part.ep_name == provider for part in parts),
        taken={
            node.name.partition("_token_")[0]: part.ep_name == provider for part in parts for node in part.get_nodes()
        },
        ops_on_cpu=[node.op_type for part in parts if part.ep_name != provider for node in part.get_nodes()],
    )
