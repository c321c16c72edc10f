"""Turns a model for whole signals into one that takes them chunk by chunk, and gives the same frames.

`planning` gives each tensor a delay by the `rules`. `writing` then keeps, as state, the frames that are read again.
"""
