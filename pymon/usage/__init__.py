"""Adds up many jobs for `pymon usage`: `records` reduces each job, and `totals` sums them."""
