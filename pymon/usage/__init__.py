"""Adds up many jobs for `pymon usage`.

`workers` analyses the recordings that are not among the cached `records`, and `totals` drives
both and sums the results. `verdicts` and `large_arrays` do the like for `list` and `summary`.
"""
