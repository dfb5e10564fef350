"""Numba kernels, run by a small team of threads.

`backend` records a step as a `program`, `team` runs it, and `library` supplies the code compiled from `native`.
"""
