"""The VNN-LIB back end: a query that is `sat` where a requirement fails."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from itertools import product

import numpy as np

from propc.compiler.boxes import Box
from propc.compiler.compiled import Case, CompiledProperty
from propc.compiler.passes import Simplifier
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError
from propc.speclang.formula import And, Atom, Formula, Or, complement, conjuncts, fold
from propc.speclang.limits import MAX_NESTING, MAX_QUERY_TERMS
from propc.speclang.numbers import format_number
from propc.speclang.spec import Arithmetic, Signature
from propc.speclang.vnnlib_declarations import element_names

_MOST_DISJUNCTS = 1024  # Past this, a formula is written nested, not multiplied out.
_DIGITS = 20
_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+")


def format_query(properties: Sequence[CompiledProperty], version: int | None, arithmetic: Arithmetic | None) -> str:
    """One query for plain `properties`. It is 1.0 unless `version` or the spec calls for 2.0."""
    signature = properties[0].signature
    if any(prop.signature != signature for prop in properties):
        raise PropcError("properties with different runs cannot share a query", hint="choose one with `--property`")
    needs_2 = len(signature.runs) > 1 or any(tensor.hidden for tensor in signature.outputs)
    if version == 1 and needs_2:
        raise PropcError("VNN-LIB 1.0 has no several networks or hidden tensors", hint="write version 2.0")
    sort = arithmetic or "real"
    writer = _Writer(signature, version or (2 if needs_2 or sort != "real" else 1))
    assertions = writer.assertions([prop.cases[0] for prop in properties])
    if sort != "real" and not _is_exact_in(assertions, sort):
        message = f"a {sort} query would round this spec's numbers or sums, and so mean something else"
        raise PropcError(message, hint="`--arithmetic real` writes a query over the reals")
    lines = [f"; Written by propc. sat means that a requirement of {_comment(properties)} fails."]
    if writer.rounded:
        lines.append(f"; Numbers without an exact decimal are rounded to {_DIGITS} digits, towards sat.")
    lines += ["", *writer.declarations(sort), "", *(f"(assert {assertion})" for assertion in assertions)]
    return "\n".join(lines) + "\n"


def _is_exact_in(assertions: list[str], sort: str) -> bool:
    text, dtype = " ".join(assertions), np.dtype(sort).type
    with np.errstate(over="ignore"):
        numbers = set(re.findall(r"(?<= )-?[0-9]+\.[0-9]+", text))
        return not re.search(r"\([+*] ", text) and all(Fraction(n) == float(dtype(float(n))) for n in numbers)


def _comment(properties: Sequence[CompiledProperty]) -> str:
    names = ", ".join(prop.name for prop in properties[:3]) + (" or another" if properties[3:] else "")
    return re.sub(r"[^\w ,.\[\]-]", "?", names, flags=re.ASCII)


def _all(parts: Iterable[str]) -> str:
    return f"(and {' '.join(parts)})"


def _any(disjuncts: Sequence[Sequence[str]], always_or: bool = False) -> list[str]:
    """A disjunction of conjunctions, as assertions."""
    if len(disjuncts) == 1 and not always_or:
        return list(disjuncts[0])
    return ["(or\n" + "".join(f"    {_all(parts)}\n" for parts in disjuncts) + ")"]


class _Writer:
    def __init__(self, signature: Signature, version: int) -> None:
        self._signature, self._version, self.rounded = signature, version, False
        self._terms = 0
        self._identifiers: set[str] = set()
        sides = (signature.inputs, "X"), (signature.outputs, "Y")
        self._tensors = [[self._identifier(tensor.name, tensor.run) for tensor in side] for side, _ in sides]
        self._names: list[list[str]] = []
        for (side, letter), names in zip(sides, self._tensors, strict=True):
            if version == 1:
                self._names.append([f"{letter}_{index}" for index in range(sum(tensor.size for tensor in side))])
            else:
                self._names.append([e for n, t in zip(names, side, strict=True) for e in element_names(n, t.shape)])

    def _identifier(self, name: str, run: int | None = None) -> str:
        if run is not None and len(self._signature.runs) > 1:
            name = f"{name}_{self._signature.runs[run].name}"
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name.upper() if name in ("x", "y") else name if name[0].isalpha() else f"v{name}"
        while name in self._identifiers or name in ("and", "assert", "exit", "initialized", "or", "real"):
            name += "_"
        self._identifiers.add(name)
        return name

    def declarations(self, sort: str) -> list[str]:
        if self._version == 1:
            return [f"(declare-const {name} Real)" for names in self._names for name in names]
        lines = ["(vnnlib-version <2.0>)"]
        first_of: dict[str | None, str] = {}
        for number, run in enumerate(self._signature.runs):
            # A network is named for its model, which is how `--network` is matched.
            name = self._identifier(run.name if run.model in first_of else run.model or run.name or "network")
            lines.append(f"(declare-network {name}")
            if run.model in first_of:
                lines.append(f"    (equal-to {first_of[run.model]})")
            elif run.isomorphic_to in first_of:
                lines.append(f"    (isomorphic-to {first_of[run.isomorphic_to]})")
            first_of.setdefault(run.model, name)
            kinds: dict[str, list[str]] = {"input": [], "hidden": [], "output": []}
            for side, names in zip((self._signature.inputs, self._signature.outputs), self._tensors, strict=True):
                for tensor, own in ((t, n) for t, n in zip(side, names, strict=True) if t.run == number):
                    if tensor.hidden and not re.fullmatch(r'[^"\n\r]+', tensor.hidden):
                        raise PropcError(f"VNN-LIB cannot quote the tensor name {tensor.hidden!r}")
                    kind = "input" if side is self._signature.inputs else "hidden" if tensor.hidden else "output"
                    inner = f' "{tensor.hidden}"' if tensor.hidden else ""
                    kinds[kind].append(f"    (declare-{kind} {own} {sort} [{','.join(map(str, tensor.shape))}]{inner})")
            lines += [*kinds["input"], *kinds["hidden"], *kinds["output"], ")"]
        return lines

    def assertions(self, cases: Sequence[Case]) -> list[str]:
        parts = [self._case(case) for case in cases if case.region.boxes]
        parts = [(boxes, unsafe) for boxes, unsafe in parts if unsafe]
        if not parts:
            first = self._names[0][0]
            return [f"(>= {first} 1.0)", f"(<= {first} 0.0)"]
        if all(boxes == parts[0][0] for boxes, _ in parts):
            unsafe = [terms for _, disjuncts in parts for terms in disjuncts]
            region = parts[0][0] if all(parts[0][0]) else [[]]
            # After an `or` of boxes, some readers look for the outputs in a second `or` alone.
            return _any(region) + (_any(unsafe, always_or=len(region) > 1) if all(unsafe) else [])
        self._count(sum(len(box) * len(unsafe) for boxes, unsafe in parts for box in boxes))
        disjuncts = [box + terms for boxes, unsafe in parts for box in boxes for terms in unsafe]
        return _any(disjuncts if all(disjuncts) else [[]])

    def _count(self, terms: int) -> None:
        self._terms += terms
        if self._terms > MAX_QUERY_TERMS:
            raise PropcError(f"the query would have more than the limit of {MAX_QUERY_TERMS:,} comparisons")

    def _case(self, case: Case) -> tuple[list[list[str]], list[list[str]]]:
        """The region and the unsafe set, each as a disjunction of conjunctions."""
        region, simplify = case.region, Simplifier()
        common = [self._nested(term) for term in conjuncts(region.condition)]
        for duplicate, source in enumerate([] if region.shared is None else region.shared.tolist()):
            pair = f"{self._names[0][duplicate]} {self._names[0][source]}"
            if duplicate != source:
                common += [f"(== {pair})"] if self._version == 2 else [f"(>= {pair})", f"(<= {pair})"]
        unsafe = simplify(complement(And(tuple(requirement.formula for requirement in case.requirements))))
        disjuncts = fold([unsafe], self._disjuncts)[0]
        if disjuncts is None:
            options = unsafe.terms if isinstance(unsafe, Or) else (unsafe,)
            disjuncts = [[self._nested(term) for term in conjuncts(option)] for option in options]
        return [self._box(box.for_model(self._signature)) + common for box in region.boxes], disjuncts

    def _disjuncts(self, node: Formula, terms: list[list[list[str]] | None]) -> list[list[str]] | None:
        if isinstance(node, Atom):
            return [[self._atom(node)]]
        parts = [term for term in terms if term is not None]
        count = sum(map(len, parts)) if isinstance(node, Or) else math.prod(map(len, parts))
        length = sum(max(map(len, part)) for part in parts)
        if len(parts) < len(terms) or count > max(_MOST_DISJUNCTS, len(terms), *map(len, parts)):
            return None
        if isinstance(node, Or):
            return [conjunction for part in parts for conjunction in part]
        if count * length > MAX_QUERY_TERMS // 16:
            return None
        return [list(dict.fromkeys(atom for picked in choice for atom in picked)) for choice in product(*parts)]

    def _nested(self, formula: Formula) -> str:
        size, depth = fold(
            [formula], lambda _, terms: (1 + sum(t[0] for t in terms), 1 + max((t[1] for t in terms), default=0))
        )[0]
        self._count(size)
        if depth > MAX_NESTING - 8:
            raise PropcError(f"the query would nest deeper than the limit of {MAX_NESTING}")

        def text(node: Formula, terms: list[str]) -> str:
            if isinstance(node, Atom):
                return self._atom(node)
            return _all(terms) if isinstance(node, And) else f"(or {' '.join(terms)})"

        return fold([formula], text)[0]

    def _box(self, box: Box) -> list[str]:
        self._count(2 * len(box.lower))
        sides = []
        for end, is_open, sign in ((box.lower, box.lower_open, ">"), (box.upper, box.upper_open, "<")):
            texts = end.text.tolist()
            numbers = {
                text: text if _DECIMAL.fullmatch(text) else self._number(Fraction(text), up=sign == "<")
                for text in set(texts) - {"inf", "-inf"}
            }
            rows = zip(self._names[0], texts, np.where(is_open, sign, f"{sign}=").tolist(), strict=True)
            sides.append(
                [f"({operator} {name} {numbers[text]})" if text in numbers else "" for name, text, operator in rows]
            )
        return [bound for pair in zip(*sides, strict=True) for bound in pair if bound]

    def _number(self, value: Fraction, up: bool = False) -> str:
        text = format_number(value)
        if "/" in text:
            self.rounded = True
            context = Context(_DIGITS, ROUND_CEILING if up else ROUND_FLOOR)
            text = format(context.divide(Decimal(value.numerator), Decimal(value.denominator)), "f")
        return text if "." in text else f"{text}.0"

    def _atom(self, atom: Atom) -> str:
        form = self._signature.for_model(atom.margin)
        if len({abs(coefficient) for _, coefficient in form.terms}) == 1:
            form = form.scaled(1 / abs(form.terms[0][1]))
        if any("/" in format_number(coefficient) for _, coefficient in form.terms):
            form = form.scaled(Fraction(math.lcm(*(coefficient.denominator for _, coefficient in form.terms))))
        is_upper = all(coefficient < 0 for _, coefficient in form.terms)
        form = -form if is_upper else form
        left = Affine(tuple(term for term in form.terms if term[1] > 0))
        operator = ("<" if is_upper else ">") + ("" if atom.strict else "=")
        return f"({operator} {self._sum(left, False)} {self._sum(left - form, is_upper)})"

    def _sum(self, form: Affine, up: bool) -> str:
        names = (self._names[variable // FIRST_OUTPUT][variable % FIRST_OUTPUT] for variable, _ in form.terms)
        parts = [
            name if coefficient == 1 else f"(* {self._number(coefficient)} {name})"
            for name, (_, coefficient) in zip(names, form.terms, strict=True)
        ]
        if form.constant or not parts:
            parts.append(self._number(form.constant, up))
        return parts[0] if len(parts) == 1 else f"(+ {' '.join(parts)})"
