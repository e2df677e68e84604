"""Reads the machine that pymon runs on: /proc, cgroups, limits, py-spy and dcgm-exporter."""
