"""`pymon run`: the process that stands between the shell and the command, and keeps the sampler.

What stays resident is `supervisor` and its imports, in an interpreter of their own. So they import
little, not even `typing`, and leave the rest to short-lived children (`errand`).
"""
