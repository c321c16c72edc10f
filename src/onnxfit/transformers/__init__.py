"""Attention, and the layers around it."""
