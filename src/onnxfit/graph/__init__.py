"""Loading, saving and reading models. The traps of onnx-ir are handled here."""
