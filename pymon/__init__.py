"""Where a Slurm job's GPU-hours went, and what to change."""

__version__ = "0.1.0"
