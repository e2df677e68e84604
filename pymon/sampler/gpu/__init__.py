"""All that touches NVML. It is imported only for a job that may have GPUs."""
