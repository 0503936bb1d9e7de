"""Prints formulas as `.prop` text that a person would write."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import compress

import numpy as np

from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT, Affine
from propc.speclang.formula import And, Atom, Bounds, Formula, Not, Or, children, conjuncts, fold
from propc.speclang.numbers import Rationals, format_number
from propc.speclang.spec import Signature, Tensor

_LINE_WIDTH = 100
_MOST_LINES = 64  # A box with more inputs is printed as lists.
_NUMBER = re.compile(r"[-0-9./eE+]+")
_PINNED = re.compile(rf"\(?(?P<subject>(?P<name>[\w.]+)(?:\[\d+:\d+\])?) == (?P<number>{_NUMBER.pattern})\)?")
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}

Side = int | str  # A lone variable, or finished text.


@dataclass(frozen=True, slots=True)
class _Comparison:
    left: Side
    operator: str
    right: Side

    def advanced(self, left: int, right: int) -> _Comparison:
        sides = [side if isinstance(side, str) else side + by for side, by in ((self.left, left), (self.right, right))]
        return _Comparison(sides[0], self.operator, sides[1])

    def mirrored(self) -> _Comparison:
        return _Comparison(self.right, _MIRRORED[self.operator], self.left)


_Part = _Comparison | str


def format_formula(formula: Formula, signature: Signature, limit: int = 400) -> str:
    """One line, cut off after `limit` characters."""
    return Printer(signature, {}, limit).text(formula)


class Printer:
    def __init__(
        self,
        signature: Signature,
        spellings: Mapping[Fraction, str],
        limit: int | None = None,
        data: Tensor | None = None,
    ) -> None:
        self.signature, self.spellings, self.limit, self.data = signature, spellings, limit, data

    def _locate(self, variable: int) -> tuple[Tensor, int]:
        if variable >= FIRST_DATUM and self.data:
            return self.data, variable - FIRST_DATUM
        tensor, index = self.signature.locate(variable)
        return replace(tensor, name=self.signature.qualifier(tensor) + tensor.name), index

    def _name(self, variable: int) -> str:
        tensor, index = self._locate(variable)
        return tensor.element_name(index)

    def statements(self, keyword: str, formula: Formula) -> list[str]:
        lists, terms = self._lists(conjuncts(formula))
        wrapped = [self._wrapped(term) if isinstance(term, Or) else "" for term in terms]
        return [f"    {keyword} {part}" for part in [*lists, *self._parts(And(terms), wrapped)]]

    def _lists(self, terms: tuple[Formula, ...]) -> tuple[list[str], tuple[Formula, ...]]:
        """A large box as a list of lower and a list of upper ends for each tensor, and the other terms."""
        parts = [term for term in terms if isinstance(term, Bounds)]
        size = self.signature.input_size
        if size <= _MOST_LINES or not parts or any(part.strict.any() for part in parts):
            return [], terms
        places = np.concatenate([part.variables + size * part.is_upper for part in parts])
        if not np.array_equal(np.sort(places), np.arange(2 * size)):
            return [], terms
        ends = np.concatenate([part.values.text for part in parts])[np.argsort(places)].reshape(2, size)
        lines, start = [], 0
        for tensor in self.signature.inputs:
            own_ends = ends[:, start : (start := start + tensor.size)].tolist()
            lower, upper = map(_number_list, own_ends)
            name = self.signature.qualifier(tensor) + tensor.name
            name = name if len(tensor.shape) <= 1 or "[" not in lower + upper else f"flatten({name})"
            # `in` refuses two pairs, which could be a range for each element, and ends in the wrong order.
            is_plain = tensor.size != 2 and _are_in_order(*own_ends)
            lines.append(f"{name} in [{lower}, {upper}]" if is_plain else f"{lower} <= {name} <= {upper}")
        return lines, tuple(term for term in terms if not isinstance(term, Bounds))

    def text(self, formula: Formula) -> str:
        if isinstance(formula, Atom | Bounds):
            formula = And((formula,))
        return fold([formula], self._node)[0][0]

    def _wrapped(self, formula: Or) -> str:
        parts = self._parts(formula, [_bracketed(*text) for text in fold(formula.terms, self._node)])
        short = sum(map(len, parts)) + 4 * len(parts) + len("    require") <= _LINE_WIDTH
        return (" or " if short else "\n        or ").join(parts) or "false"

    def _node(self, node: Formula, terms: list[tuple[str, bool]]) -> tuple[str, bool]:
        """The text of a connective, and whether it needs brackets inside another."""
        if isinstance(node, Atom | Bounds):
            return "", False  # The parent prints these, to group them with their siblings.
        if isinstance(node, Not):
            return f"not ({terms[0][0] or self.text(node.operand)})", False
        parts = self._parts(node, [_bracketed(*term) for term in terms])
        text = " and ".join(parts) or "true" if isinstance(node, And) else " or ".join(parts) or "false"
        if self.limit and len(text) > self.limit:
            text = f"{text[: self.limit]} ..."
        return text, len(parts) > 1

    def _parts(self, node: And | Or, texts: Sequence[str]) -> list[str]:
        is_and = isinstance(node, And)
        parts: list[_Part] = []
        for term, text in zip(children(node), texts, strict=True):
            if isinstance(term, Atom):
                parts.append(self._comparison(term))
            elif isinstance(term, Bounds):
                parts += _bound_comparisons(term) if is_and else [f"({self.text(term)})"]
            else:
                parts.append(text)
        parts = self._with_choices(_pivots_on_the_left(parts), is_and)
        printed = list(self._with_slices(self._with_ranges(parts) if is_and else parts, is_and))
        return printed if is_and else list(map(self._as_box, printed))

    def _as_box(self, option: str) -> str:
        """Under `or`, `x == 0` for a tensor could be read element by element, so it is printed as a range."""
        pinned = _PINNED.fullmatch(option)
        tensors = (self.signature.qualifier(t) + t.name for t in self.signature.inputs if t.size > 1)
        if pinned and pinned["name"] in tensors:
            return f"{pinned['subject']} in [{pinned['number']}, {pinned['number']}]"
        return option

    def _number(self, value: Fraction) -> str:
        return self.spellings.get(value) or format_number(value)

    def _comparison(self, atom: Atom) -> _Comparison:
        margin, operator = atom.margin, ">" if atom.strict else ">="
        if all(coefficient < 0 for _, coefficient in margin.terms):
            margin, operator = -margin, _MIRRORED[operator]
        left = Affine(tuple(term for term in margin.terms if term[1] > 0))
        return _Comparison(self._side(left), operator, self._side(left - margin))

    def _side(self, form: Affine) -> Side:
        if not form.terms:
            return self._number(form.constant)
        if form == Affine.variable(form.terms[0][0]):
            return form.terms[0][0]
        text = " + ".join(
            ("" if coefficient == 1 else f"{self._number(coefficient)} * ") + self._name(variable)
            for variable, coefficient in form.terms
        )
        sign = "-" if form.constant < 0 else "+"
        return f"{text} {sign} {self._number(abs(form.constant))}" if form.constant else text

    def _with_choices(self, parts: list[_Part], is_and: bool) -> list[_Part]:
        """Replace comparisons that amount to exactly `argmax(y) == k`, ties included, or its negation."""
        rivals: dict[tuple[int, bool], dict[int, int]] = defaultdict(dict)
        for place, part in enumerate(parts):
            if isinstance(part, _Comparison) and isinstance(part.left, int) and isinstance(part.right, int):
                operator = part.operator if is_and else _NEGATED[part.operator]
                same_tensor = self._locate(part.left)[0].name == self._locate(part.right)[0].name
                if same_tensor and (len(operator) == 1) == (part.right < part.left):
                    rivals[part.left, operator[0] == ">"][part.right] = place
        replaced: dict[int, str] = {}
        for (winner, largest), places in rivals.items():
            tensor, index = self._locate(winner)
            if len(places) == tensor.size - 1 > 1:
                label = tensor.labels[index] if tensor.labels else index
                text = f"arg{'max' if largest else 'min'}({tensor.name}) {'==' if is_and else '!='} {label}"
                replaced |= dict.fromkeys(places.values(), "") | {min(places.values()): text}
        return [kept for place, part in enumerate(parts) if (kept := replaced.get(place, part))]

    def _with_ranges(self, parts: list[_Part]) -> list[_Part]:
        """Join a variable's two closed bounds into one range."""
        result: list[_Part] = []
        unpaired: dict[tuple[int, str], tuple[int, str]] = {}
        for part in parts:
            match part:
                case _Comparison(int(variable), "<=" | ">=" as operator, str(end)) if _NUMBER.fullmatch(end):
                    partner = unpaired.pop((variable, _MIRRORED[operator]), None)
                    if partner:
                        low, high = (end, partner[1]) if operator == ">=" else (partner[1], end)
                        # Text without a limit is read again as a spec, which refuses a reversed range.
                        if self.limit is None and not _are_in_order([low], [high]):
                            result.append(part)
                            continue
                        pinned = low == high and variable < FIRST_OUTPUT
                        words = ("==", low) if pinned else ("in", f"[{low}, {high}]")
                        result[partner[0]] = _Comparison(variable, *words)
                        continue
                    unpaired[variable, operator] = len(result), end
            result.append(part)
        return result

    def _with_slices(self, parts: list[_Part], is_and: bool) -> Iterator[str]:
        """Print comparisons that differ only in stepping through a vector as one, on a slice."""
        start = 0
        while start < len(parts):
            first = parts[start]
            if isinstance(first, str):
                yield first
                start += 1
                continue
            # Under `or`, only one side can step.
            options = [(True, False), (False, True), (is_and, is_and)]
            length, (left, right) = max((self._run(parts, start, steps), steps) for steps in options)
            sides = [self._slice(first.left, length if left else 1), self._slice(first.right, length if right else 1)]
            if not is_and and length > 1:
                largest = (first.operator[0] == ">") == left
                sides[right] = f"{'max' if largest else 'min'}({sides[right]})"
            yield f"{sides[0]} {first.operator} {sides[1]}"
            start += length

    def _run(self, parts: list[_Part], start: int, steps: tuple[bool, bool]) -> int:
        """How many parts from `start` are alike, but for the sides in `steps` stepping through a vector."""
        first, room = parts[start], len(parts) - start if any(steps) else 1
        assert isinstance(first, _Comparison)
        for side in compress((first.left, first.right), steps):
            if isinstance(side, str):
                return 1
            tensor, index = self._locate(side)
            room = min(room, tensor.size - index if len(tensor.shape) == 1 and not tensor.labels else 1)
        return next((n for n in range(1, room) if parts[start + n] != first.advanced(n * steps[0], n * steps[1])), room)

    def _slice(self, side: Side, length: int) -> str:
        if isinstance(side, str):
            return side
        if length == 1:
            return self._name(side)
        tensor, index = self._locate(side)
        return tensor.name if length == tensor.size else f"{tensor.name}[{index}:{index + length}]"


def _are_in_order(lower: list[str], upper: list[str]) -> bool:
    return bool((Rationals.from_text(lower).nearest <= Rationals.from_text(upper).nearest).all())


def _number_list(texts: list[str]) -> str:
    if len(set(texts)) == 1:
        return texts[0]
    step = max(1, (_LINE_WIDTH - 8) // (max(map(len, texts)) + 2))
    rows = "".join(f"\n        {', '.join(texts[start : start + step])}," for start in range(0, len(texts), step))
    return f"[{rows}\n    ]"


def _bracketed(text: str, needs_brackets: bool) -> str:
    return f"({text})" if needs_brackets else text


def _bound_comparisons(bounds: Bounds) -> list[_Comparison]:
    columns = bounds.variables, bounds.is_upper, bounds.strict, bounds.values.text
    return [
        _Comparison(variable, ("<" if is_upper else ">") + ("" if strict else "="), text)
        for variable, is_upper, strict, text in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _pivots_on_the_left(parts: list[_Part]) -> list[_Part]:
    """Turn each comparison of two variables so that the one compared more often comes first."""
    pairs = {
        part
        for part in parts
        if isinstance(part, _Comparison) and isinstance(part.left, int) and isinstance(part.right, int)
    }
    uses = Counter(side for pair in pairs for side in (pair.left, pair.right))
    mirrored: dict[_Part, _Part] = {
        pair: pair.mirrored() for pair in pairs if _precedence(pair.right, uses) > _precedence(pair.left, uses)
    }
    return [mirrored.get(part, part) for part in parts]


def _precedence(side: Side, uses: Counter[Side]) -> int:
    return -1 if isinstance(side, int) and side >= FIRST_DATUM else uses[side]
