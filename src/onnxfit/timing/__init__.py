"""Measures the time that models take on a stock session of ONNX Runtime, on this machine."""
