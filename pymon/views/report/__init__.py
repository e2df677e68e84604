"""Plots. `panels` describes them once; `html` and `image` draw that description."""
