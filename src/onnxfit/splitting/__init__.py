"""Cuts convolution regions into parts: to fit a memory budget, or to share work by ratio."""
