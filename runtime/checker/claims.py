"""What must be shown of a property: on each root box, each goal."""

import hashlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from propc.runtime.checker.logic import Logic, both_ways, conjunction_terms
from propc.runtime.checker.regions import Box, Regions, equal_inputs
from propc.speclang.collector import collector_paused
from propc.speclang.formula import And, Bounds, Formula, Or
from propc.speclang.frozen import Sealed
from propc.speclang.numbers import Floats, Ints
from propc.speclang.spec import Property


class Claim(Sealed):
    """One variant of a property, with every member that has it. A root is one box of one member.

    Goal k says that `statements[k]` holds, or that the point breaks a part of the assumption that no box expresses.
    """

    @collector_paused()
    def __init__(self, prop: Property, variant: int) -> None:
        self.property, self.variant, self.signature = prop, variant, prop.signature
        self.members = np.flatnonzero(prop.family.variant_of == variant) if prop.family else np.zeros(1, np.int64)
        assumed = conjunction_terms(And((prop.ranges, prop.variants[variant].assumption)))
        if np.inf in prop.rounding_error:  # Not even the region is known then.
            assumed = ()
        self.shared = equal_inputs(assumed, prop.signature)
        self.regions = Regions(prop.signature, self.shared, prop.family.table if prop.family else None, self.members)
        boxes, conditions = self.regions.around(assumed)
        self.boxes, self.conditions = tuple(boxes), tuple(conditions)

        required = conjunction_terms(prop.variants[variant].requirement)
        statements = [part for term in required for part in (term.atoms() if isinstance(term, Bounds) else [term])]
        self.statements: tuple[Formula, ...] = tuple(statements) or (And(()),)
        outside = both_ways(And(self.conditions))[1]
        goals = [Or((outside, statement)) for statement in self.statements]
        self.logic = Logic(goals, self.regions.rewritten, any(prop.rounding_error))

        ends = np.array([box.ends for box in self.boxes]).reshape(-1, 2, len(self.shared), len(self.members))
        ends[:, :, self.shared != np.arange(len(self.shared))] = 0  # Nothing reads these.
        places, self.root_boxes = np.nonzero(~(ends[:, 0] > ends[:, 1]).any(axis=1).T)
        self.root_members, self.root_ends = self.members[places], ends[self.root_boxes, :, :, places]
        estimates = [self.regions.estimate(margin.split_data()[1]) for margin, _ in self.logic.rows]
        # Rows by roots: each row's constant, rounded down.
        self.offsets = np.array([value - error for value, error in estimates]).reshape(-1, len(self.members))[:, places]

    def roots_of(self, member: int) -> Ints:
        return np.arange(self.root_members.searchsorted(member), self.root_members.searchsorted(member, "right"))

    def on_boxes(self, ends: Floats, roots: Ints, offsets: Floats | None = None) -> Claim:
        """Another claim: the goals of `roots` on other boxes, which are closed and exact as they stand."""
        changes = {
            "boxes": (Box(np.zeros(0), ()),),
            "root_boxes": np.zeros_like(roots),
            "root_members": self.root_members[roots],
            "root_ends": ends.copy(),
            "offsets": self.offsets[:, roots] if offsets is None else offsets.copy(),
        }
        claim = object.__new__(Claim)
        for name, value in (vars(self) | changes).items():
            if name != "digest":
                setattr(claim, name, value)
        return claim

    @cached_property
    def digest(self) -> str:
        """A hash of what is claimed, which the spec's layout, comments and names do not change."""
        logic = self.logic
        rows = [
            ([(variable, str(weight)) for variable, weight in margin.terms], str(margin.constant), strict)
            for margin, strict in logic.rows
        ]
        groups = logic.clauses, *logic.choices, sorted(logic.goals, key=list)
        digest = hashlib.sha256(repr((rows, [[items.tolist() for items in group] for group in groups])).encode())
        for array in (self.shared, self.root_members, self.root_ends, self.offsets):
            digest.update(np.asarray(array + 0.0, "<f8").tobytes())
        return digest.hexdigest()


def claims_of(prop: Property) -> Iterator[Claim]:
    """Together they say all that `prop` does."""
    return (Claim(prop, variant) for variant in (np.unique(prop.family.variant_of).tolist() if prop.family else [0]))
