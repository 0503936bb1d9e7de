"""Compares the import with the original inside a region, and looks for a point at which the model itself fails."""

from collections.abc import Iterator

import numpy as np

from propc.runtime.checker.claims import Claim
from propc.runtime.checker.network import Linear, Network, times
from propc.runtime.checker.subject import Subject
from propc.speclang.numbers import Floats, Ints

_FEWEST_RANDOM_POINTS = 8  # In one call. Every root gets at least one.
_CHUNK_VALUES = 1 << 21


def goal_margins(claim: Claim, network: Network, inputs: Floats, outputs: Floats, roots: Ints) -> Floats:
    """Goals by points, for a point in each column and in one of the claim's `roots`. `network` ends in its rows."""
    last = network.steps[-2]
    assert isinstance(last, Linear)
    rows = times(last.matrices[0], inputs) + times(last.matrices[1], outputs) + claim.offsets[:, roots]
    by_clause = [rows[clause].max(axis=0, initial=-np.inf) for clause in claim.logic.clauses]
    return claim.logic.floors(np.reshape(by_clause, (-1, len(roots))))


def suspects(subject: Subject, roots: Ints) -> Iterator[tuple[int, Floats]]:
    """Runs the models at each root's centre, two corners and a random point. Raises if the import differs there.

    Yields the members and points at which a goal's margin is not positive, or an output is not finite.
    """
    claim, system = subject.claim, subject.system
    network = subject.network.with_rows([margin for margin, _ in claim.logic.rows])
    random_count = -(-_FEWEST_RANDOM_POINTS // len(roots))
    step = max(1, _CHUNK_VALUES // ((3 + random_count) * sum(node.size for node in system.nodes)))
    random = np.random.default_rng(0)
    for start in range(0, len(roots), step):
        own = roots[start : start + step]
        lower, upper = claim.root_ends[own].swapaxes(0, 1)  # Each is roots by inputs.
        shares = [0.5, 0.0, 1.0, *random.random((random_count, *lower.shape))]
        points = np.concatenate([(1 - share) * lower + share * upper for share in shares])
        owners = np.tile(own, len(shares))
        outputs = system.check_import(points)
        margins = goal_margins(claim, network, points.T, outputs.T, owners)
        for place in np.flatnonzero(~((margins > 0).all(axis=0) & np.isfinite(outputs).all(axis=1))).tolist():
            yield int(claim.root_members[owners[place]]), points[place]
