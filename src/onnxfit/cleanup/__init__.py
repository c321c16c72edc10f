"""Exact simplifications that any target gains from."""
