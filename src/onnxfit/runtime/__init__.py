"""Running models. This is the only package that imports onnxruntime."""

import os

# Read once, when onnxruntime starts. It would otherwise send telemetry, on Linux too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
