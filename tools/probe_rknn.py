"""Holds the rknn profile against Rockchip's compiler. PYTHON is the one that has rknn-toolkit2.

python tools/probe_rknn.py PYTHON [OP ...]
"""

import sys
from functools import partial
from pathlib import Path

import probing

from onnxfit.runtime.rknn import Toolkit

if __name__ == "__main__":
    ask = partial(Toolkit().assign_each, python=Path(sys.argv[1]))
    probing.probe("rknn", ask, sys.argv[2:], types=("float32",), opset=19)
