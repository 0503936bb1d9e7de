"""Evaluates `.prop` expressions to tensors and formulas."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from lark import Token

from propc.speclang import piecewise
from propc.speclang.affine import Affine
from propc.speclang.ambiguity.conditions import Conditions, Side
from propc.speclang.ambiguity.labels import check_choices, check_label, check_winner
from propc.speclang.ambiguity.loops import Loops, as_range, is_table_of_records, reads_like_a_range
from propc.speclang.errors import PropcError, Source, Span, did_you_mean
from propc.speclang.evaluation import holds
from propc.speclang.formula import FALSE, TRUE, And, Atom, Bounds, Formula, Not, Or, nodes, reads_outputs
from propc.speclang.functions import ARGUMENT_COUNTS, builtin
from propc.speclang.limits import MAX_NESTING, MAX_TENSOR_SIZE
from propc.speclang.members import Members
from propc.speclang.membership import membership
from propc.speclang.numbers import parse_number
from propc.speclang.parsing import Node, span_of
from propc.speclang.scopes import (
    AlreadyReported,
    Choice,
    Function,
    RunNames,
    Scope,
    Unqualified,
    Unusable,
    Value,
    kind_of,
)
from propc.speclang.tensors import Notation, Quantity, TensorAlgebra, tensor

_NODE_COST = 4  # In terms, for the limit on unrolling.
_WORTH_FORESEEING = 100_000


class Evaluator:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.algebra = TensorAlgebra(allowance=4 * len(source.text))
        self.members: Members | None = None  # While a family is being read.
        self.used: set[str] = set()
        self.loops = Loops(source)
        self.conditions = Conditions(source, self.loops)
        self._literals: dict[str, Quantity] = {}
        self._depth = 0
        self._turns = 1  # Of the enclosing quantifiers together.
        self._rules: dict[str, Callable[[list[Any], Scope, Span], Value]] = {
            "number": self._number,
            "truth": lambda parts, _, span: TRUE if parts[0] == "true" else FALSE,
            "not": self._negation,
            "conjunction": lambda parts, scope, span: And(self._formulas(parts, scope), span),
            "disjunction": self._disjunction,
            "list": self._list,
            "set": lambda parts, scope, span: replace(self._list(parts, scope, span), notation=Notation.POINTS),
            "numbers": self._numbers,
            "name": self._name,
            "qualified": self._qualified,
            "implication": self._implication,
            "quantifier": self._quantifier,
            "comparison": self._comparison,
            "membership": partial(membership, self),
            "sum": self._sum,
            "product": self._product,
            "sign": self._sign,
            "index": self._index,
            "call": self._call,
            "generator": self._generator,
        }

    def span(self, node: Node | Token) -> Span:
        return span_of(self.source, node)

    def value(self, node: Node, scope: Scope) -> Value:
        span = self.span(node)
        self.algebra.charge(_NODE_COST, span)
        if self._depth >= MAX_NESTING:
            raise PropcError(f"expressions and calls nest deeper than the limit of {MAX_NESTING}", span)
        self._depth += 1
        try:
            return self._rules[node.data](node.children, scope, span)
        finally:
            self._depth -= 1

    def quantity(self, node: Node, scope: Scope) -> Quantity:
        value = self.value(node, scope)
        if not isinstance(value, Quantity):
            raise PropcError(f"expected a number, and this is {kind_of(value)}", self.span(node))
        return value

    def formula(self, node: Node, scope: Scope) -> Formula:
        value = self.value(node, scope)
        if isinstance(value, Quantity | Choice | Function | RunNames):
            hint = "compare it with something"
            raise PropcError(f"expected a condition, and this is {kind_of(value)}", self.span(node), hint)
        return value

    def integer(self, node: Node, scope: Scope) -> int:
        quantity = self.quantity(node, scope)
        self.loops.note_index(quantity)
        return quantity.integer(self.span(node))

    def _quantities(self, parts: Sequence[Node], scope: Scope) -> list[Quantity]:
        return [self.quantity(part, scope) for part in parts]

    def _formulas(self, parts: Sequence[Node], scope: Scope) -> tuple[Formula, ...]:
        return tuple(self.formula(part, scope) for part in parts)

    def _name(self, parts: list[Any], scope: Scope, span: Span) -> Value:
        name = str(parts[0])
        if name not in scope:
            hint = did_you_mean(name, [*scope, *ARGUMENT_COUNTS])
            raise PropcError(f"`{name}` is not defined", span, hint)
        self.used.add(name)
        value = scope[name]
        if not isinstance(value, Unusable):
            return value
        if value.is_per_run:
            hint = f"say which, as in `a.{name}`"
            raise Unqualified(f"`{name}` belongs to a run, and this property names its runs", span, hint)
        raise AlreadyReported

    def _qualified(self, parts: list[Any], scope: Scope, span: Span) -> Value:
        run = self._name(parts, scope, self.span(parts[0]))
        if not isinstance(run, RunNames):
            raise PropcError(f"`{parts[0]}` is {kind_of(run)}, not a run", span, "`runs a, b` names runs")
        if len(parts) > 2:
            return self._call(parts[1:], scope, span, run.scope)
        return self._name(parts[1:], run.scope, span)

    def _number(self, parts: list[Any], scope: Scope, span: Span) -> Quantity:
        if (text := str(parts[0])) not in self._literals:
            self._literals[text] = Quantity.number(parse_number(text, span))
        return self._literals[text]

    def _numbers(self, parts: list[Any], scope: Scope, span: Span) -> Quantity:
        texts = parts[0][1:-1].replace(",", " ").split()
        return Quantity(tensor(texts, (len(texts),)), holds="numbers")

    def _list(self, parts: list[Any], scope: Scope, span: Span) -> Quantity:
        items = self._quantities(parts, scope)
        if all(item.is_label for item in items):
            notation = Notation.POINTS
        elif all(part.data in ("list", "numbers") for part in parts):
            notation = Notation.TABLE
        else:
            notation = Notation.BRACKETS
        return replace(self.algebra.stack(items, span), notation=notation)

    def _negation(self, parts: list[Any], scope: Scope, span: Span) -> Formula:
        formula = Not(self.formula(parts[0], scope), span)
        self.conditions.note_negation(formula, parts[0], scope, span)
        return formula

    def _disjunction(self, parts: list[Any], scope: Scope, span: Span) -> Formula:
        formula = Or(self._formulas(parts, scope), span)
        self.conditions.note_disjunction(formula, parts, scope, span)
        return formula

    def _implication(self, parts: list[Any], scope: Scope, span: Span) -> Formula:
        premise, conclusion = terms = self._formulas(parts, scope)
        formula = Or((Not(premise, span), conclusion), span)
        self.conditions.note_implication(formula, parts, terms, scope, span)
        return formula

    def _bindings(self, binder: Node, items: Quantity, scope: Scope) -> Iterator[Scope]:
        name, domain, condition = binder.children
        turns, outer_turns, before = items.length(self.span(domain)), self._turns, self.algebra.work
        for done, item in enumerate(items.rows(self.span(domain)), 1):
            inner = scope.new_child({str(name): item})
            if condition is None or self.decide(condition, inner):
                self._turns = outer_turns * (turns if condition is None else 1)
                try:
                    yield inner
                finally:
                    self._turns = outer_turns
            # Refuse early what would take long to reach the limit. Later turns may well be cheaper.
            if (spent := self.algebra.work - before) > _WORTH_FORESEEING:
                self.algebra.charge(0, self.span(binder), foreseen=spent * (outer_turns * turns - done) // (4 * done))

    def domain(self, binder: Node, scope: Scope) -> Quantity:
        """What a `for` or a quantifier runs over. Whole numbers written in a list are indices."""
        node = binder.children[1]
        items = self.quantity(node, scope)
        if node.data in ("list", "set", "numbers") and items.is_whole:
            items = replace(items, is_index=True)
        if reads_like_a_range(items, self.span(node)):
            items = replace(items, pair_loops=items.pair_loops | {self.span(binder)})
        return items

    def decide(self, condition: Node, scope: Scope) -> bool:
        formula = self.formula(condition, scope)
        if any(isinstance(node, Bounds) or (isinstance(node, Atom) and node.margin.terms) for node in nodes([formula])):
            hint = "use `implies` for a condition on inputs or outputs"
            raise PropcError("a filter may read only indices and constants", self.span(condition), hint)
        return holds(formula, [], [])

    def _quantifier(self, parts: list[Any], scope: Scope, span: Span) -> Formula:
        keyword, binder, body = parts
        items = self.domain(binder, scope)
        terms = [self.formula(body, inner) for inner in self._bindings(binder, items, scope)]
        formula = (And if keyword == "forall" else Or)(tuple(terms), span)
        self.loops.note_count(self.span(binder), len(terms))
        if not terms:
            self.conditions.note_empty_quantifier(formula, keyword == "forall", self.span(binder))
        elif self.span(binder) in items.pair_loops and not is_table_of_records(items, binder, [body]):
            is_solvable = keyword == "exists" and items.shape == (2,)
            self.loops.note_pair(binder, as_range(self.source, binder, body, terms[0]) if is_solvable else None)
        return formula

    def _generator(self, parts: list[Any], scope: Scope, span: Span, *, is_summed: bool = False) -> Quantity:
        body, *binders = parts
        scopes = [scope]
        for binder in binders:
            outer_scopes, scopes = scopes, []
            for outer in outer_scopes:
                domain = self.domain(binder, outer)
                is_pair = self.span(binder) in domain.pair_loops and not is_table_of_records(domain, binder, [body])
                if is_pair and not is_summed:  # A range has a minimum, but no sum.
                    self.loops.note_pair(binder)
                scopes += self._bindings(binder, domain, outer)
        items = [self.quantity(body, inner) for inner in scopes]
        self.loops.note_terms(span, len(items))
        return self.algebra.stack(items, span) if items else Quantity(tensor([], (0,)))

    def _comparison(self, parts: list[Any], scope: Scope, span: Span) -> Formula:
        values = [self.value(part, scope) for part in parts[::2]]
        links = zip(parts[1::2], pairwise(values), strict=True)
        formula = And(tuple(self.compare(a, str(operator), b, span) for operator, (a, b) in links), span)
        if any(isinstance(value, Quantity) and value.shape for value in values):
            sides = [Side(part, (v,)) for part, v in zip(parts[::2], values, strict=True) if isinstance(v, Quantity)]
            self.conditions.note_test(formula, sides, span, is_equality={"==", "!="}.issuperset(parts[1::2]))
            if "!=" in parts[1::2]:
                self.conditions.note_negated_test(formula, scope)
        return formula

    def compare(self, left: Value, operator: str, right: Value, span: Span) -> Formula:
        is_equality = operator in ("==", "!=")
        if isinstance(left, Quantity) and isinstance(right, Quantity):
            formula = self.algebra.compare(left, operator, right, span)
            if is_equality and reads_outputs(formula):
                hint = "write `abs(a - b) <= tolerance`"
                raise PropcError(f"`{operator}` on outputs would hinge on rounding", span, hint)
            if left.shape != right.shape:
                self.conditions.note_comparison(
                    formula.operand if isinstance(formula, Not) else formula, left, right, span
                )
            return formula
        choice, index = (left, right) if isinstance(left, Choice) else (right, left)
        if is_equality and isinstance(choice, Choice) and isinstance(index, Quantity | Choice):
            if isinstance(index, Quantity):
                check_winner(index, choice.scores, span)
                self.loops.note_index(index)
                formula = self._wins(choice, index.integer(span), span)
            else:
                check_choices(choice.scores, index.scores, span)
                shared = range(min(choice.scores.array.size, index.scores.array.size))
                formula = Or(tuple(And((self._wins(choice, k, span), self._wins(index, k, span))) for k in shared))
            return formula if operator == "==" else Not(formula, span)
        raise PropcError(f"`{operator}` cannot compare {kind_of(left)} with {kind_of(right)}", span)

    def _wins(self, choice: Choice, winner: int, span: Span) -> Formula:
        self.algebra.charge(choice.scores.array.size, span)
        scores = choice.scores.flat
        if not 0 <= winner < len(scores):
            raise PropcError(f"{winner} is not an index of these {len(scores)} scores", span)
        beats = ">" if choice.largest else "<"
        # The first index wins a tie.
        terms = (
            piecewise.compare(scores[winner], beats if rival < winner else f"{beats}=", score, span)
            for rival, score in enumerate(scores)
            if rival != winner
        )
        return And(tuple(terms), span)

    def _sum(self, parts: list[Any], scope: Scope, span: Span) -> Quantity:
        signed = zip(["+", *parts[1::2]], parts[::2], strict=True)
        return self.algebra.add([self._sign(list(term), scope, span) for term in signed], span)

    def _sign(self, parts: list[Any], scope: Scope, span: Span) -> Quantity:
        operand = self.quantity(parts[1], scope)
        return self.algebra.negate(operand, span) if parts[0] == "-" else operand

    def _product(self, parts: list[Any], scope: Scope, span: Span) -> Quantity:
        operations = {"*": self.algebra.multiply, "/": self.algebra.divide, "@": self.algebra.matmul}
        result, *factors = self._quantities(parts[::2], scope)
        for operator, factor in zip(parts[1::2], factors, strict=True):
            result = operations[str(operator)](result, factor, span)
        return result

    def _index(self, parts: list[Any], scope: Scope, span: Span) -> Quantity:
        operand = self.quantity(parts[0], scope)
        if len(parts) - 1 > len(operand.shape):
            raise PropcError(f"too many indices for the shape {list(operand.shape)}", span)
        subscripts = parts[1:]
        if self.members and operand.holds == "numbers" and subscripts[0].data != "slice":
            index = self.quantity(subscripts[0], scope)
            self.loops.note_index(index)
            form = None if index.shape else index.flat[0]
            if isinstance(form, Affine) and form.reads_data and not form.split_data()[0].terms:
                operand = self.members.look_up(operand, form, self.span(subscripts[0]))
                subscripts = subscripts[1:]
        key = [
            self._subscript(part, operand, size, scope) for part, size in zip(subscripts, operand.shape, strict=False)
        ]
        if sum(isinstance(part, list) for part in key) > 1:
            raise PropcError("only one axis at a time can take a list of indices", span)
        return operand.select(key)

    def _subscript(self, node: Node, operand: Quantity, size: int, scope: Scope) -> Any:
        span = self.span(node)
        if node.data == "slice":
            ends = [
                None if part is None else self._place(part, operand, scope).integer(self.span(part))
                for part in node.children
            ]
            if ends[2:] == [0]:
                raise PropcError("the step of a slice cannot be zero", span)
            if any(end is not None and abs(end) > size for end in ends[:2]):
                raise PropcError(f"this slice runs past an axis of size {size}", span)
            self.loops.note_terms(span, len(range(size)[slice(*ends)]))
            return slice(*ends)
        if (index := self._plain_index(node, scope)) is not None and -size <= index < size:
            self.algebra.charge(_NODE_COST * len(node.children), span)
            return index
        value = self._place(node, operand, scope)
        indices = [item.integer(span) for item in (value.rows(span) if value.shape else [value])]
        for index in indices:
            if not -size <= index < size:
                raise PropcError(f"index {index} is outside an axis of size {size}", span)
        return indices if value.shape else indices[0]

    def _place(self, node: Node, operand: Quantity, scope: Scope) -> Quantity:
        """An index into `operand`, a list of them, or an end of a slice."""
        place = self.quantity(node, scope)
        self.loops.note_index(place)
        check_label(place, operand, self.span(node))
        return place

    def _plain_index(self, node: Node, scope: Scope) -> int | None:
        """The value of a subscript like `2 * i + 1`, in plain integers. None if it needs the general rules."""
        terms, total = node.children if node.data == "sum" else [node], 0
        for sign, term in zip(["+", *terms[1::2]], terms[::2], strict=True):
            factors, product = term.children if term.data == "product" else [term], -1 if sign == "-" else 1
            for operator, factor in zip(["*", *factors[1::2]], factors[::2], strict=True):
                value = self._plain_integer(factor, scope) if operator == "*" else None
                if value is None or abs(product := product * value) > MAX_TENSOR_SIZE:
                    return None
            total += product
        return total

    def _plain_integer(self, node: Node, scope: Scope) -> int | None:
        if node.data not in ("number", "name"):
            return None
        text = str(node.children[0])
        if node.data == "number":
            return int(text) if text.isdigit() and len(text) < 10 else None
        value = scope.get(text)
        if not isinstance(value, Quantity) or value.holds != "numbers" or value.shape or value.array.dtype.kind != "i":
            return None
        self.used.add(text)
        self.loops.note_index(value)
        return int(value.array)

    def _call(self, parts: list[Any], scope: Scope, span: Span, home: Scope | None = None) -> Value:
        name, arguments = str(parts[0]), parts[1:]
        home = scope if home is None else home
        is_builtin = name in ARGUMENT_COUNTS and not isinstance(home.get(name), Function)
        function = None if is_builtin else self._name(parts, home, span)
        if isinstance(function, Function):
            fewest = len(function.parameters)
            most: float = fewest
        elif function is None:
            fewest, most = ARGUMENT_COUNTS[name]
        else:
            raise PropcError(f"`{name}` is {kind_of(function)}, not a function", span)
        if not fewest <= len(arguments) <= most:
            wanted = str(fewest) if fewest == most else f"{fewest} to {most}"
            raise PropcError(f"`{name}` takes {wanted} argument(s), not {len(arguments)}", span)
        if isinstance(function, Function):
            values = [self.value(argument, scope) for argument in arguments]
            bound: dict[str, Value | Unusable] = dict(zip(function.parameters, values, strict=True))
            return self.value(function.body, function.scope.new_child(bound))
        return self._builtin(name, arguments, scope, span)

    def _builtin(self, name: str, arguments: list[Node], scope: Scope, span: Span) -> Value:
        first = arguments[0]
        is_generator = first.data == "generator"
        if is_generator and name == "sum":
            operands = [self._generator(first.children, scope, self.span(first), is_summed=True)]
        else:
            operands = self._quantities(arguments, scope)
        if name == "range":
            for operand in operands:
                self.loops.note_index(operand)
        return builtin(self.algebra, name, operands, is_generator, span)
