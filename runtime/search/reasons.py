"""Says why a requirement is neither proved nor refuted."""

import math

from propc.runtime.search.attempts import Setback

REAL_ONLY = "it holds over the reals, but the worst-case rounding of {} could break it"
QUERY_ROUNDS = "the query's assertions round where they bound its inputs, and no proof covers that"
UNCONFIRMED = "the checker did not confirm the proof that the search found"

_TIE = 1e-4  # A margin of this size or less reads as zero.
_NEAR = 8  # Within this many times the rounding error, that error is what stops a proof.


def explained(setback: Setback | None, has_attack: bool) -> str:
    """For a search that has given up."""
    no_witness = "no input of the model's type was found to break it" if has_attack else "the attack is off"
    if setback is None:
        return f"its bounds stay too loose, and {no_witness}"
    margin, error = setback
    if not (math.isfinite(error) and math.isfinite(margin)):
        return f"the bounds cannot rule out an overflow or an undefined value in the model, and {no_witness}"
    if abs(margin) <= _TIE:
        return f"its margin comes within rounding of zero, or below, but {no_witness}"
    if margin < 0:
        return f"its margin is {margin:.3g} at a point in exact arithmetic, but {no_witness}"
    if margin <= _NEAR * error:
        return f"the bound on the rounding error, {error:.3g}, uses up its margin of {margin:.3g}, and {no_witness}"
    return f"its bounds stay too loose on a part of the region that cannot be split further, and {no_witness}"
