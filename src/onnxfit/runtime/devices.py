"""Sessions on any of ONNX Runtime's providers, in the caller's own process, for running exported partitions."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxfit.errors import UnmetError, unknown_name
from onnxfit.runtime.base import Feeds, RunError
from onnxfit.runtime.session import quiet_options, translated_errors  # first, since it turns telemetry off

# isort: split
import onnxruntime

from onnxfit.runtime import providers

CPU = "CPUExecutionProvider"
_SUFFIX = "executionprovider"
# The providers that come in a package of their own.
_PLUGINS = {"QNNExecutionProvider": "onnxruntime_qnn", "WebGpuExecutionProvider": "onnxruntime_ep_webgpu"}


def _by_short_name() -> dict[str, str]:
    return {name.lower().removesuffix(_SUFFIX): name for name in onnxruntime.get_all_providers()}


def provider_for(device: str, asked: str | None) -> str:
    """The full name. Unless one is asked for, a device that is named after a provider gets it, and others the CPU."""
    known = _by_short_name()
    if asked is None:
        provider = known.get(device.lower(), CPU)
    elif (provider := known.get(asked.strip().lower().removesuffix(_SUFFIX), "")) == "":
        raise unknown_name("provider", asked, known)
    available = onnxruntime.get_available_providers()
    if provider not in available and _plugin(provider) is None:
        raise UnmetError(
            f"the device '{device}' needs {provider}, and this ONNX Runtime has only {', '.join(available)}; "
            f"install a build that has it, or run that device's parts on the CPU with --provider {device}=cpu"
        )
    return provider


def _plugin(provider: str) -> Any:
    name = _PLUGINS.get(provider)
    return importlib.import_module(name) if name and importlib.util.find_spec(name) else None


class DeviceSession:
    """A stock session. What its provider does not take runs on the CPU, as is usual."""

    def __init__(self, path: Path, provider: str, settings: Mapping[str, str], threads: int) -> None:
        options = quiet_options()
        options.intra_op_num_threads = threads
        # Otherwise the threads of a session that has ended take cores from the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        listed = None
        with translated_errors():
            if (package := _plugin(provider)) is None:
                listed = [(provider, dict(settings))]
            else:
                backend = {"backend_path": package.get_qnn_htp_path()} if provider.startswith("QNN") else {}
                providers.add(options, package, {**backend, **settings})
            self._session = onnxruntime.InferenceSession(path, options, providers=listed, enable_fallback=0)
        if provider not in self._session.get_providers():
            raise RunError(f"{provider} did not start; check that its libraries and its driver are installed")

    @property
    def inputs(self) -> list[Any]:
        """Each has a name, a type such as "tensor(float)", and a shape."""
        return list(self._session.get_inputs())

    def run(self, outputs: list[str], feeds: Feeds) -> dict[str, Any]:
        with translated_errors():
            return dict(zip(outputs, self._session.run(outputs, dict(feeds))))
