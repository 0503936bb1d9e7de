"""The one way to a verdict of "certified", for `certify`, `check`, workers and trained modules alike.

A requirement is certified once all of these hold, whatever the search believes:

1. the models have the types that the spec names, and the region is bounded and not empty;
2. the checker's ledger has every goal of the requirement proved, on every root of the member;
3. the import agrees with the user's own models at points of each root, and the models meet the requirement there.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from propc.compiler.compiled import CompiledSpec
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.net import NoRule
from propc.compiler.system import Models
from propc.runtime.checker.claims import Claim
from propc.runtime.checker.ledger import Ledger
from propc.runtime.checker.subject import Result, Subject
from propc.runtime.replay.problem import Problem
from propc.runtime.replay.samples import suspects
from propc.runtime.replay.witness import Witnesses
from propc.runtime.verdicts.outcomes import Key, Progress, Verdict
from propc.runtime.verdicts.requirements import Requirements
from propc.speclang.formula import TRUE
from propc.speclang.frozen import Sealed, frozen
from propc.speclang.numbers import Bools, Floats, Ints, are_free

NOT_FINITE = "it holds over the reals, but the model overflows on this region"


class Judge(Sealed):
    """A query's empty region is proved, and any other is an error."""

    def __init__(self, spec: CompiledSpec, models: Models, is_query: bool = False) -> None:
        self.models, self.is_query = models, is_query
        self._spec = spec
        self._statements = frozen(tuple(prop.statement for prop in spec.properties))
        self._ledgers: dict[Key, Ledger] = {}
        self._requirements: dict[Key, Requirements] = {}
        self._replayed: dict[Progress, Witnesses | None] = {}  # None where no point was suspect.
        self._has_points: dict[Progress, bool] = {}
        models.require_types(spec)
        groups = [
            [Progress(prop, place, member, self._ledgers) for member in range(prop.member_count)]
            for place, prop in enumerate(spec.properties)
        ]
        self._entries = [entry for group in groups for entry in group]
        for group in groups:
            self.has_points(group[0])
            self._name_missing_rule(group)

    @property
    def spec(self) -> CompiledSpec:
        return self._spec

    @property
    def entries(self) -> tuple[Progress, ...]:
        """One for each property and member."""
        return tuple(self._entries)

    def _name_missing_rule(self, entries: Sequence[Progress]) -> None:
        """At once, since no time would bring a proof. The attack may still find a counterexample."""
        prop = entries[0].property
        try:
            _ = self.models.system(prop.signature, prop.case_of(0).region.shared).net
        except NoRule as refusal:
            for entry in entries:
                entry.missing_rule = refusal.reason
                entry.give_up(entry.open, refusal.reason)

    def part(self, key: Key, members: Iterable[int]) -> Judge:
        """A new judge for some members of one claim, which shares this one's work on the claim but no result."""
        judge, prop = copy.copy(self), self.spec.properties[key.property]
        judge._ledgers, judge._replayed, judge._has_points = {key: Ledger(self.subject(key))}, {}, {}
        judge._entries = [Progress(prop, key.property, member, judge._ledgers) for member in members]
        return judge

    def ledger(self, key: Key) -> Ledger:
        if key not in self._ledgers:
            claim = Claim(self._statements[key.property], key.variant)
            self._ledgers[key] = Ledger(Subject(claim, self.models, self.spec.arithmetic))
        return self._ledgers[key]

    def subject(self, key: Key) -> Subject:
        return self.ledger(key).subject

    def requirements(self, key: Key) -> Requirements:
        if key not in self._requirements:
            case = self.spec.properties[key.property].cases[key.variant]
            self._requirements[key] = Requirements(self.subject(key).claim, case)
        return self._requirements[key]

    def has_points(self, entry: Progress) -> bool:
        """Whether its region has any, as far as can be told. Raises for a region that would falsify a verdict."""
        if entry not in self._has_points:
            prop = entry.property.member(entry.member)
            empty = emptiness(prop, exactly=self.is_query)
            if empty and not self.is_query:
                raise empty
            if not empty and (unbounded := unboundedness(prop)):
                raise unbounded
            self._has_points[entry] = not empty
            entry.is_empty = bool(empty)
        return self._has_points[entry]

    def are_plain(self, entries: Sequence[Progress]) -> Bools:
        """For entries of one key, at a glance: whether the region is bounded, and not empty where that is an error."""
        key = entries[0].key
        claim, members = self.subject(key).claim, [entry.member for entry in entries]
        roots = _roots(claim, entries)
        lower, upper = claim.root_ends[roots].swapaxes(0, 1)
        is_sure = np.isfinite(upper - lower).all(axis=1)
        if not self.is_query:
            region = entries[0].property.cases[key.variant].region
            is_box = bool(region.boxes) and region.condition is TRUE and not claim.conditions
            is_sure &= are_free(lower, upper).all(axis=1) & is_box
        return np.isin(members, claim.root_members[roots]) & ~np.isin(members, claim.root_members[roots[~is_sure]])

    def admit(self, entries: Sequence[Progress]) -> None:
        """Raises as `has_points` does, for entries of one key."""
        for entry, is_plain in zip(entries, self.are_plain(entries).tolist(), strict=True):
            if not is_plain:
                self.has_points(entry)

    def accept(self, entries: Sequence[Progress], results: Iterable[Result]) -> None:
        """Enter `results` in the ledger of `entries`, which have one key, and settle what is then proved of them."""
        ledger, requirements = self.ledger(entries[0].key), self.requirements(entries[0].key)
        if any(entry.key != entries[0].key for entry in entries):
            raise ValueError("the entries are not of one claim")
        for result in results:
            ledger.enter(result)
        margins = requirements.lowest(np.array([ledger.margins(entry.member) for entry in entries]))
        proved = [(entry, own) for entry, own in zip(entries, margins.tolist(), strict=True) if max(own) >= 0]
        self.replay([entry for entry, _ in proved if entry not in self._replayed])
        for entry, own in proved:
            for place, margin in enumerate(own):
                if margin >= 0:
                    self._settle(entry, place, _certified(ledger.subject, entry.member, margin))

    def _settle(self, entry: Progress, place: int, proved: Verdict) -> None:
        """A counterexample outranks a proof: float32 can fail where the reals hold."""
        replayed = self._replayed[entry]
        if replayed and (witness := replayed.found.get(place)):
            entry.settle(place, Verdict("violated", seen_margin=witness.margin, witness=witness))
        elif replayed and replayed.saw_non_finite:
            entry.settle(place, Verdict("unknown", reason=NOT_FINITE))
        else:
            entry._certify(place, proved)

    def objection(self, entry: Progress) -> str:
        """What its replay has found against a proof, if anything."""
        replayed = self._replayed.get(entry)
        if replayed and replayed.found:
            return f"the model itself breaks `{entry.property.member_name(entry.member)}` at a point of its region"
        return NOT_FINITE if replayed and replayed.saw_non_finite else ""

    def replay(self, entries: Sequence[Progress]) -> None:
        """Run the models in the regions of `entries`, which have one key."""
        if not entries:
            return
        self.admit(entries)
        subject = self.subject(entries[0].key)
        roots = _roots(subject.claim, [entry for entry in entries if self._has_points.get(entry, True)])
        points = defaultdict[int, list[Floats]](list)
        with np.errstate(all="ignore"):
            for member, point in suspects(subject, roots) if len(roots) else ():
                points[member].append(point)
            for entry in entries:
                is_suspect = entry.member in points and self.has_points(entry)
                self._replayed[entry] = self._examine(entry, np.array(points[entry.member])) if is_suspect else None

    def _examine(self, entry: Progress, points: Floats) -> Witnesses:
        """Replay `points` in exact arithmetic."""
        problem = Problem(self.spec, entry.property.member(entry.member), self.models)
        witnesses = Witnesses(problem)
        for point in points:
            witnesses.replay(point, int(problem.nearest_boxes(point[None])[0]))
        return witnesses


def _roots(claim: Claim, entries: Sequence[Progress]) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *(claim.roots_of(entry.member) for entry in entries)])


def _certified(subject: Subject, member: int, margin: float) -> Verdict:
    if margin == np.inf and not len(subject.claim.roots_of(member)):  # An empty region needs no model.
        return Verdict("certified")
    return Verdict("certified", margin, arithmetic=subject.arithmetic, allowances=subject.allowances)
