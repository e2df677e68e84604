"""Runs inside the job, on the standard library and pynvml alone. See docs/sampler.md."""
