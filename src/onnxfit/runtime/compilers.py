"""Vendors' compilers, which say where each node of a model would run. A profile's `compiler` key names one."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast

from onnxfit import limits
from onnxfit.errors import UnmetError, UsageError
from onnxfit.runtime import rknn
from onnxfit.runtime.base import Allowance, Assignment, Runnable
from onnxfit.runtime.child import Child


class Compiler(Protocol):
    def is_at_hand(self) -> bool:
        """Whether it can be asked with nothing more from the user."""

    def assign(self, model: Runnable, python: Path | None = None) -> Assignment:
        """`python` is the user's, for a compiler that cannot be installed beside onnxfit.

        Raises UnmetError if the compiler is not installed, and RunError if the model does not compile.
        """


@dataclass(frozen=True)
class Provider:
    """A compiler that is a Python package beside onnxfit. Each model gets a fresh child, where `function` runs."""

    function: str
    package: str
    if_missing: str
    needs_driver: bool = False

    def is_at_hand(self) -> bool:
        return not self.needs_driver and importlib.util.find_spec(self.package) is not None

    def assign(self, model: Runnable, python: Path | None = None) -> Assignment:
        if python is not None:
            raise UsageError(f"{self.package} runs in onnxfit's own Python; leave out --compiler-python")
        if importlib.util.find_spec(self.package) is None:
            raise UnmetError(self.if_missing)
        with Child() as fresh:
            return cast("Assignment", fresh.call(self.function, model, allowance=Allowance(limits.COMPILE_SECONDS)))


COMPILERS: dict[str, Compiler] = {
    "qnn-htp": Provider(
        "onnxfit.runtime.qnn_htp:assign",
        package="onnxruntime_qnn",
        if_missing="Qualcomm's compiler is not installed; install onnxfit with its qnn extra",
    ),
    "webgpu": Provider(
        "onnxfit.runtime.webgpu:assign",
        package="onnxruntime_ep_webgpu",
        if_missing="the WebGPU provider is not installed; install onnxfit with its webgpu extra",
        needs_driver=True,
    ),
    "rknn": rknn.Toolkit(),
}
