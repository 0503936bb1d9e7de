"""The steps of a proof. Each works on some open domains, which are numbered in the order in which they arise."""

from typing import NamedTuple

from propc.speclang.numbers import Array, Floats, Ints

SLOPE_SCALE = 255


class Tighten(NamedTuple):
    """Compute bounds on every variable afresh."""

    domains: Ints
    effort: Ints  # The fields of an `Effort`.


class Split(NamedTuple):
    """Replace each domain by two: where its variable is at most the cut, and where it is at least the cut."""

    domains: Ints
    variables: Ints
    cuts: Floats


class Delegate(NamedTuple):
    """Hand some goals of each domain to a new copy of it, which has no others."""

    domains: Ints
    goals: Array  # Domains by goals: nonzero for those.


class Prove(NamedTuple):
    """Show one clause on each domain. The hints have a column for each, and none can make a false clause pass."""

    domains: Ints
    clauses: Ints
    mixes: Array  # Weights on the clause's rows.
    sloped: Ints
    slopes: Array  # For the `sloped` variables, as bytes up to SLOPE_SCALE.
    multiplied: Ints
    multipliers: Array


class ProveExactly(Prove):
    """The same in fractions, where a bound of zero can count."""


class Close(NamedTuple):
    """Work no more on the domains. A goal that is not shown on one is then lost for its root."""

    domains: Ints


Step = Tighten | Split | Delegate | Prove | Close
