"""Loops that numba compiles once, and that then load as machine code without it.

Importing numba and reading its own cache takes longer than most proofs do.
"""

WIDTH = 8  # The float64 values in one of `lanes`.
