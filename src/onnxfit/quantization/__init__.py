"""Quantizes a float model to an error budget. `quantizer` has the order of the work."""
