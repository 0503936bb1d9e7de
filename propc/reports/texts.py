"""The text of a requirement for each member of a family, without compiling the member.

The members of a variant differ only in the constants of their comparisons. How a formula is printed depends on the
signs of these constants and on which of them are equal, and on nothing else about them. So the formula is printed
once for each such pattern, with blanks for the numbers.
"""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from weakref import WeakKeyDictionary

from propc.compiler.compiled import Case, CompiledProperty
from propc.compiler.passes import Simplifier
from propc.speclang.formula import Atom, Bounds, Formula, map_leaves, nodes
from propc.speclang.numbers import format_number
from propc.speclang.printer import Printer

_LONGEST_TEXT = 400
_BLANK = re.compile(r"\+\+(\d+)\+\+")  # The printer takes this for a number, and so still joins ranges.
_LONGEST_BLANK = 12

_variants: WeakKeyDictionary[Case, _VariantTexts] = WeakKeyDictionary()


def requirement_texts(prop: CompiledProperty, member: int) -> list[str]:
    """One text for each requirement of that member."""
    case = prop.case_of(member)
    if (variant := _variants.get(case)) is None:
        variant = _variants[case] = _VariantTexts(prop, member)
    return variant.of(member)


class _VariantTexts:
    """For the members of `prop` that have the same variant as `member`."""

    def __init__(self, prop: CompiledProperty, member: int) -> None:
        self._signature = prop.signature
        self._table = prop.family.table if prop.family else None
        self._formulas = [requirement.formula for requirement in prop.case_of(member).requirements]
        self._templates: dict[Hashable, list[str]] = {}
        self._last: tuple[int, list[str]] = member, []
        atoms = [node for node in nodes(self._formulas) if isinstance(node, Atom)]
        # The parts of the margins that read data. `y <= limit` and `y >= -limit` have the same one.
        self._data_terms = list(dict.fromkeys(atom.margin.split_data()[1] for atom in atoms if atom.margin.reads_data))
        fixed = [atom.margin.constant for atom in atoms if not atom.margin.reads_data]
        fixed += [coefficient for atom in atoms for _, coefficient in atom.margin.terms]
        self._fixed_sizes = {format_number(abs(number)) for number in fixed} if self._data_terms else set()

    def of(self, member: int) -> list[str]:
        # A member's requirements ask one after another, so the last answer is kept.
        last_member, texts = self._last
        if not texts or (self._data_terms and member != last_member):
            texts = self._filled_in(member) if self._data_terms else list(map(_shortened, self._printed(member, {})))
            self._last = member, texts
        return texts

    def _filled_in(self, member: int) -> list[str]:
        assert self._table
        constants = [self._table.fill(term, member).constant for term in self._data_terms]
        numbers = list(map(format_number, constants))
        sizes = [number.removeprefix("-") for number in numbers]
        pattern = self._pattern(numbers, sizes)
        if pattern not in self._templates:
            self._templates[pattern] = self._templates_for(member, constants)
        return [_shortened(template.format(*sizes)) for template in self._templates[pattern]]

    def _pattern(self, numbers: Sequence[str], sizes: Sequence[str]) -> Hashable:
        """For each number, whether it is negative, and which fixed or earlier number has its size."""
        first_places: dict[str, int] = {}
        pattern: list[tuple[bool, str | int]] = []
        for place, size in enumerate(sizes):
            is_fixed = size == "0" or size in self._fixed_sizes
            twin = size if is_fixed else first_places.setdefault(size, place)
            pattern.append((numbers[place] != size, twin))
        return tuple(pattern)

    def _templates_for(self, member: int, constants: Sequence[Fraction]) -> list[str]:
        """For `str.format`, which gets the sizes of the constants."""
        blanks = {}
        for place, constant in enumerate(constants):
            if constant:
                blanks[abs(constant)] = f"++{place}++"
                blanks[-abs(constant)] = f"-++{place}++"
        escaped = (text.replace("{", "{{").replace("}", "}}") for text in self._printed(member, blanks))
        return [_BLANK.sub(r"{\1}", text) for text in escaped]

    def _printed(self, member: int, spellings: dict[Fraction, str]) -> list[str]:
        def filled(leaf: Atom | Bounds) -> Formula:
            if self._table and isinstance(leaf, Atom):
                return replace(leaf, margin=self._table.fill(leaf.margin, member))
            return leaf

        formulas = self._formulas
        if self._data_terms:
            formulas = list(map(Simplifier(), map_leaves(formulas, filled)))
        printer = Printer(self._signature, spellings, _LONGEST_TEXT * _LONGEST_BLANK)
        return list(map(printer.text, formulas))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} ..."
