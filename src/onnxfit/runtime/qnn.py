"""A short spelling of Qualcomm's compiler."""

from onnxfit.runtime.compilers import COMPILERS

assign = COMPILERS["qnn-htp"].assign
