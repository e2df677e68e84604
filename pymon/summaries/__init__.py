"""Summarises many recordings, each only once: on several cores at first, and then from a cache.

`own` reads the recordings that the user has named, and `untrusted` whatever `pymon usage` finds.
Both share the `cache` and the `workers`.
"""
