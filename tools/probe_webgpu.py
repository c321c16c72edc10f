"""Holds the webgpu profile against ONNX Runtime's WebGPU provider. Needs the webgpu extra and a Vulkan driver.

python tools/probe_webgpu.py [OP ...]
"""

import sys

import probing

if __name__ == "__main__":
    probing.probe("webgpu", probing.in_one_child("webgpu"), sys.argv[1:], probing.PLAIN_TYPES)
