"""The costs of OpenVINO's CPU plugin."""

from onnxfit.analysis.cost_model import CostModel


class OpenVinoCpu(CostModel):
    """It plans its own buffers, so a budget is about the live peak. A Loop's copies are paid in full."""

    split_overhead = 1.0
