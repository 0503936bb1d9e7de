"""Conditions with two readings, of which one claims less. They are refused only where propc would take that one.

`y not in [-1, 1]` on a tensor may be about some element or about each. propc reads "some", which makes a
requirement weaker but a region larger. So it is an error in `require`, and harmless in `assume`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from propc.speclang.ambiguity import two_readings
from propc.speclang.ambiguity.loops import Loops, never_has_items
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import Formula, Not, children, reads_outputs
from propc.speclang.parsing import Node, is_bare, outer_extent
from propc.speclang.spec import Variant
from propc.speclang.tensors import Quantity

Objection = Callable[[], PropcError | None]  # Most are never needed, so the error is made late.


@dataclass(frozen=True, slots=True)
class _TensorTest:
    """A comparison, or an `in`, whose sides are single numbers and tensors of one shape."""

    span: Span
    shape: tuple[int, ...]
    tensors: tuple[Span, ...]

    def loop(self, index: str) -> str:
        return f"{index} in range({math.prod(self.shape)})"

    def at(self, index: str) -> str:
        """Its text, for one element."""
        text, pieces, start = self.span.source.text, [], self.span.start
        for side in self.tensors:
            is_vector = len(self.shape) == 1 and side.text.isidentifier()
            pieces += [text[start : side.start], side.text if is_vector else f"flatten({side.text})", f"[{index}]"]
            start = side.end
        return " ".join("".join([*pieces, text[start : self.span.end]]).split())


class Conditions:
    def __init__(self, source: Source, loops: Loops) -> None:
        self._source, self._loops = source, loops
        self._tests: dict[Formula, _TensorTest] = {}
        # By a formula, and whether it is true more often than its other reading.
        self._objections: dict[tuple[Formula, bool], Objection] = {}

    def note_test(self, formula: Formula, sides: Sequence[tuple[Node, Quantity]], span: Span) -> None:
        tensors = [(node, side.shape) for node, side in sides if side.array.size > 1]
        if len({shape for _, shape in tensors}) == 1:
            spans = tuple(Span(self._source, *outer_extent(node)) for node, _ in tensors)
            self._tests[formula] = _TensorTest(span, tensors[0][1], spans)

    def note_negated_test(self, formula: Formula, names: Container[str]) -> None:
        """`x != 0` or `y not in [-1, 1]`. Against another tensor, both are plainly about the point as a whole."""
        test = self._tests.get(formula)
        if test is None or len(test.tensors) > 1:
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
        if formula.operand in self._tests and is_bare(operand, "comparison", "membership"):
            self._tests[formula] = replace(self._tests[formula.operand], span=span)
            self.note_negated_test(formula, names)

    def note_disjunction(self, formula: Formula, parts: Sequence[Node], names: Container[str], span: Span) -> None:
        """`x == 0 or x == 1` is two points, though it looks like a binary vector.

        Without an `==`, the options are plainly boxes, and the `or` is their union.
        """
        tests = [test for test in self._direct_tests(parts, children(formula)) if len(test.tensors) == 1]
        for subject in dict.fromkeys(test.tensors[0].text for test in tests if "==" in test.span.text):
            alike = [test for test in tests if test.tensors[0].text == subject]
            if len(alike) > 1:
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
        pairs = zip(parts, terms, strict=True)
        return [self._tests[term] for part, term in pairs if part.data == "comparison" and term in self._tests]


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
