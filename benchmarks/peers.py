"""Runs one optimizer on one model, as its users would: python benchmarks/peers.py TOOL IN OUT"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def onnxsim(source: str, result: str) -> None:
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], result)


def onnxslim(source: str, result: str) -> None:
    import onnxslim

    onnxslim.slim(source, result)


def onnxscript(source: str, result: str) -> None:
    import onnx_ir
    import onnxscript.optimizer

    onnx_ir.save(onnxscript.optimizer.optimize(onnx_ir.load(source)), result)


def onnxruntime(source: str, result: str) -> None:
    """At the basic level, the highest whose result is plain ONNX."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = result
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


PEERS = {peer.__name__: peer for peer in (onnxsim, onnxslim, onnxscript, onnxruntime)}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*sys.argv[2:])
