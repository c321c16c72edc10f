import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="every ONNX operator case, and many more random graphs")
