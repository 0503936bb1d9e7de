"""Conditions with two readings, of which one claims less. They are refused only where propc would take that one.

`y not in [-1, 1]` on a tensor may be about some element or about each. propc reads "some", which makes a
requirement weaker but a region larger. So it is an error in `require`, and harmless in `assume`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from propc.speclang.ambiguity import two_readings
from propc.speclang.ambiguity.loops import Loops, never_has_items
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import Formula, Not, children, reads_outputs
from propc.speclang.parsing import Node, is_bare, outer_extent, text_of
from propc.speclang.spec import Variant
from propc.speclang.tensors import Quantity

_TESTS = ("comparison", "membership")

Objection = Callable[[], PropcError | None]  # Most are never needed, so the error is made late.


class Side(NamedTuple):
    """A side of a comparison or an `in`. It has one value, or the two ends of a range that has a name."""

    node: Node
    values: tuple[Quantity, ...]


@dataclass(frozen=True, slots=True)
class _TensorTest:
    """A comparison, or an `in`, with a tensor on some side."""

    span: Span
    tensors: tuple[Side, ...]
    is_equality: bool  # `==`, `!=` or `in {...}`

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(value.shape for side in self.tensors for value in side.values))

    @property
    def is_about_points(self) -> bool:
        """An equation of two tensors is plainly about the point as a whole."""
        return self.is_equality and len(self.tensors) > 1

    @property
    def subject(self) -> Hashable:
        """The elements of its first tensor that is no constant, however they are spelt."""
        values = [side.values[0] for side in self.tensors]
        return tuple(next((value for value in values if value.reads_model), values[0]).flat)

    def loop(self, index: str) -> str:
        return f"{index} in range({math.prod(self.shape)})"

    def at(self, index: str) -> str:
        """Its text, for one element."""
        text, pieces, start = self.span.source.text, [], self.span.start
        for side in self.tensors:
            elements = [f"{self._flat(written, value)}[{index}]" for written, value in self._written(side)]
            side_start, side_end = outer_extent(side.node)
            pieces += [text[start:side_start], elements[0] if len(elements) == 1 else f"[{', '.join(elements)}]"]
            start = side_end
        return " ".join("".join([*pieces, text[start : self.span.end]]).split())

    def _written(self, side: Side) -> list[tuple[str, Quantity]]:
        text = text_of(self.span.source, side.node)
        if len(side.values) == 1:
            return [(text, side.values[0])]
        whole = text if text.isidentifier() else f"({text})"
        return [(f"{whole}[{row}]", value) for row, value in enumerate(side.values)]

    def _flat(self, text: str, value: Quantity) -> str:
        """The text of a vector with an element of `value` for each of the test's."""
        if value.shape == self.shape:
            return text if len(self.shape) == 1 and text.isidentifier() else f"flatten({text})"
        others = [
            written for side in self.tensors for written, other in self._written(side) if other.shape != value.shape
        ]
        return f"flatten({text}{''.join(f' + 0 * ({other})' for other in others)})"


class Conditions:
    def __init__(self, source: Source, loops: Loops) -> None:
        self._source, self._loops = source, loops
        self._tests: dict[Formula, _TensorTest] = {}
        # By a formula, and whether it is true more often than its other reading.
        self._objections: dict[tuple[Formula, bool], Objection] = {}

    def note_test(self, formula: Formula, sides: Sequence[Side], span: Span, *, is_equality: bool) -> None:
        tensors = tuple(side for side in sides if side.values[0].array.size > 1)
        shapes = {side.values[0].shape for side in tensors}
        if len(shapes) == 1 or (shapes and _broadcast(shapes)):
            self._tests[formula] = _TensorTest(span, tensors, is_equality)

    def note_negated_test(self, formula: Formula, names: Container[str]) -> None:
        """`x != 0` or `y not in [low, high]`."""
        test = self._tests.get(formula)
        if test is None or test.is_about_points:
            return
        index = _unused_name(names)
        self._objections[formula, True] = lambda: two_readings(
            "this may be about some element of the tensor, or about every element",
            test.span,
            f"for some, write `exists {test.loop(index)}: {test.at(index)}`",
            f"for every one, write `forall {test.loop(index)}: {test.at(index)}`",
        )

    def note_negation(self, formula: Not, operand: Node, names: Container[str], span: Span) -> None:
        """`not y > 0` may be read as "none is". With parentheses, it plainly denies the whole comparison."""
        if formula.operand in self._tests and is_bare(operand, *_TESTS):
            self._tests[formula] = replace(self._tests[formula.operand], span=span)
            self.note_negated_test(formula, names)

    def note_disjunction(self, formula: Formula, parts: Sequence[Node], names: Container[str], span: Span) -> None:
        """`x == 0 or x == 1` is two points, though it looks like a binary vector.

        Without an equation, the options are plainly boxes, and the `or` is their union.
        """
        tests = [test for test in self._direct_tests(parts, children(formula)) if not test.is_about_points]
        if not any(test.is_equality for test in tests):
            return
        by_subject = defaultdict(list)
        for test in tests:
            by_subject[test.subject].append(test)
        for alike in by_subject.values():
            if len(alike) > 1 and any(test.is_equality for test in alike):
                self._objections[formula, False] = partial(_whole_or_each, "or", alike, _unused_name(names), span)
                return

    def note_implication(
        self, formula: Formula, parts: Sequence[Node], terms: Sequence[Formula], names: Container[str], span: Span
    ) -> None:
        """`a.y > 0 implies b.y > 0` holds as soon as one element of `a.y` is negative."""
        tests = self._direct_tests(parts, terms)
        if len(tests) == 2 and tests[0].shape == tests[1].shape and reads_outputs(terms[0]):
            index = _unused_name(names)
            self._objections[formula, True] = lambda: _whole_or_each("implies", tests, index, span)

    def note_comparison(self, formula: Formula, left: Quantity, right: Quantity, span: Span) -> None:
        """`abs(x) <= limits` with more limits than values keeps only the tightest."""
        smaller, larger = sorted((left, right), key=lambda side: side.array.size)
        if smaller.array.size < larger.array.size and smaller.reads_model and not larger.reads_model:
            self._objections[formula, False] = lambda: two_readings(
                f"this compares {smaller.array.size} value(s) with {larger.array.size} constants at once",
                span,
                "for all of the constants `c`, write `forall k in range(len(c)): ... c[k]`",
                "for any one of them, write `exists k in range(len(c)): ... c[k]`",
            )

    def note_empty_quantifier(self, formula: Formula, is_forall: bool, binder: Span) -> None:
        """One that is empty only at times, as `range(i)` is for the first `i`, is surely meant."""
        loops = self._loops
        self._objections[formula, is_forall] = lambda: (
            never_has_items(binder) if loops.is_always_empty(binder) else None
        )

    def errors(self, variants: Iterable[Variant]) -> Iterator[PropcError]:
        if not self._objections:
            return
        # A formula, and whether the property claims less the more often it is true.
        pending = [root for v in variants for root in ((v.requirement, True), (v.assumption, False))]
        seen = set(pending)
        while pending:
            formula, is_required = place = pending.pop()
            if place in self._objections and (error := self._objections[place]()):
                yield error
            below = {(child, is_required != isinstance(formula, Not)) for child in children(formula)} - seen
            seen |= below
            pending += below

    def _direct_tests(self, parts: Sequence[Node], terms: Sequence[Formula]) -> list[_TensorTest]:
        """A condition that has a name is plainly one whole, so only those written in place count."""
        direct = [term for part, term in zip(parts, terms, strict=True) if part.data in _TESTS]
        return [self._tests[term] for term in direct if term in self._tests]


def _broadcast(shapes: Iterable[tuple[int, ...]]) -> bool:
    """The outer sides of a chain, and the ends of a range, need not."""
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        return False
    return True


def _unused_name(names: Container[str]) -> str:
    return next(name for name in (f"k{number or ''}" for number in count()) if name not in names)


def _whole_or_each(connective: str, tests: Sequence[_TensorTest], index: str, span: Span) -> PropcError:
    loop, texts = tests[0].loop(index), [test.at(index) for test in tests]
    wholes = [f"(forall {loop}: {text})" for text in texts]
    return two_readings(
        f"this `{connective}` may join conditions on whole tensors, or apply element by element",
        span,
        f"for whole tensors, write `{f' {connective} '.join(wholes)}`",
        f"for each element, write `forall {loop}: {f' {connective} '.join(texts)}`",
    )
