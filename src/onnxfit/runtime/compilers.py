"""Vendors' compilers, which say where each node of a model would run. A profile's `compiler` key names one."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import Protocol, cast

from onnxfit import limits
from onnxfit.errors import UnmetError
from onnxfit.runtime.base import Allowance, Runnable
from onnxfit.runtime.child import Child


@dataclass(frozen=True)
class Assignment:
    """`taken` is by node name. A node that the runtime's own optimizer removed first is not in it."""

    partitions: int
    taken: dict[str, bool]
    ops_on_cpu: list[str]


class Compiler(Protocol):
    def assign(self, model: Runnable) -> Assignment:
        """Raises UnmetError if the compiler is not installed, and RunError if the model does not compile."""


@dataclass(frozen=True)
class Provider:
    """A compiler that is a Python package beside onnxfit. Each model gets a fresh child, where `function` runs."""

    function: str
    package: str
    if_missing: str

    def assign(self, model: Runnable) -> Assignment:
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
}
