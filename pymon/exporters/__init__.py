"""Run → CSV, Parquet and Weights & Biases."""
