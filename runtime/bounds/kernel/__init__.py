"""CROWN with optimised slopes for one box at a time: the search's inner loop, in numba.

On a box, every value is an affine *form* over *generators*: the constant 1, each input scaled to
[-1, 1], and for each unstable ReLU its *gap* `(relu(z) - chord * z) / height`, which lies in [0, 1].
Stable neurons vanish into the forms, so back-substitution runs over the unstable ones alone.
Each form carries a bound on its float64 rounding error, and every bound gives that much away.
`docs/architecture.md` has the argument.
"""
