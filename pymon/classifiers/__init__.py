"""Holds the rules that the sampler, the guard, `top` and the analysis must agree on.

`waiting` classifies a GPU's rows, and `frames` a Python stack. Both keep to the standard library.
"""
