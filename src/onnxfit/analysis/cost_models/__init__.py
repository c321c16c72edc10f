"""The cost models that a profile's `cost_model` can name."""

from typing import Protocol

from onnxfit.analysis.cost_model import CostModel
from onnxfit.analysis.cost_models.onnxruntime_cpu import OnnxRuntimeCpu
from onnxfit.analysis.cost_models.openvino_cpu import OpenVinoCpu
from onnxfit.analysis.cost_models.webgpu import WebGpu
from onnxfit.qdq import SelectorManager, selectors

# It forms its own groups, whatever the target is.
STOCK_SESSION = OnnxRuntimeCpu(selectors.tolerant())

BY_NAME: dict[str, type[CostModel]] = {
    "plain": CostModel,
    "openvino-cpu": OpenVinoCpu,
    "onnxruntime-cpu": OnnxRuntimeCpu,
    "webgpu": WebGpu,
}


class Priced(Protocol):
    """A target, as far as its costs go."""

    @property
    def cost_model(self) -> str: ...

    @property
    def loops(self) -> bool: ...

    @property
    def groups(self) -> SelectorManager: ...


def of(target: Priced) -> CostModel:
    """A profile that names none means a stock ONNX Runtime session if it takes Loops, and an accelerator if not."""
    if target.cost_model:
        return BY_NAME[target.cost_model](target.groups)
    return OnnxRuntimeCpu(target.groups) if target.loops else CostModel(target.groups)
