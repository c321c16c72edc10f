"""Decides whether two models give the same outputs, and names what it could not check. See docs/verification.md.

`reference` is the entry point. `draws` makes inputs for other uses too.
"""
