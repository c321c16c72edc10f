"""Cuts regions of a model into parts: to fit a memory budget, or to share work by ratio."""
