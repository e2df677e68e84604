"""Run → Summary: figures, phases and findings. Pure: no I/O, no printing and no clock.

`pymon.analysis.summarize` has the entry points, and `pymon.analysis.model` what they return.
"""
