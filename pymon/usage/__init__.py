"""Many jobs at once. `folders` finds them, `workers` analyses those that `cache` lacks, and
`totals` adds them up.
"""
