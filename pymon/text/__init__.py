"""Writes figures as people read them, and reads numbers as programs print them."""
