"""Compiles models with Rockchip's toolkit, which prints a table of layers for each.

    python rknn_script.py PLATFORM MODEL...

It runs in the user's own Python, the one that has the toolkit, so it imports nothing of onnxfit.
"""

import os
import sys
import traceback

NOT_INSTALLED = 3
END_OF_MODEL = "onnxfit: end of model, status"


def main(platform: str, *paths: str) -> int:
    try:
        from rknn.api import RKNN
    except ImportError:
        traceback.print_exc()
        return NOT_INSTALLED
    for path in paths:
        if os.fork() == 0:  # the toolkit takes seconds to import, and may crash on a model
            compiler = RKNN(verbose=True)
            compiler.config(target_platform=platform)
            return int(bool(compiler.load_onnx(path) or compiler.build(do_quantization=False)))
        _, status = os.wait()
        print(f"\n{END_OF_MODEL} {status}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
