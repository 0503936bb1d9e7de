"""The `.prop` front end: statements, models and properties."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from lark import Token

from propc.speclang.affine import FIRST_OUTPUT
from propc.speclang.ambiguity.loops import as_range, count_uses, is_table_of_records, only_moves_limits
from propc.speclang.datasets import check_lengths, load_data
from propc.speclang.declarations import Declaration, read_declaration, unquote
from propc.speclang.errors import Errors, PropcError, Source, Span, did_you_mean
from propc.speclang.expressions import Evaluator
from propc.speclang.family import Family
from propc.speclang.formula import And, Formula, conjuncts, reads_outputs
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.members import Members
from propc.speclang.numbers import Array
from propc.speclang.parsing import Node
from propc.speclang.prop_syntax import parse_tree
from propc.speclang.scopes import CONSTANTS, AlreadyReported, Function, RunNames, Scope, Unqualified, Unusable, Value
from propc.speclang.spec import ARITHMETICS, Arithmetic, Property, Run, Signature, Spec, Tensor, Variant
from propc.speclang.tensors import Notation, Origin, Quantity, bounds


def parse_prop(
    source: Source,
    defines: Mapping[str, str] | None = None,
    data: Mapping[str, Any] | None = None,
    *,
    needs_property: bool = True,
) -> Spec:
    """Read a spec. `defines` gives expressions for its `param`s, and `data` files or arrays for its `data`.

    Without `needs_property`, a spec that has none gets one that requires nothing on the declared input range.
    """
    return _Reader(source, defines or {}, data or {}).read(parse_tree(source), needs_property)


@dataclass(slots=True)
class _Model:
    declarations: list[Declaration] = field(default_factory=list)
    isomorphic_to: str | None = None
    is_broken: bool = False


@dataclass(frozen=True, slots=True)
class _Layout:
    """The variables of a property's runs."""

    signature: Signature
    ranges: Formula
    scope: Scope


class _Reader:
    def __init__(self, source: Source, defines: Mapping[str, str], data: Mapping[str, Any]) -> None:
        self.evaluator, self.errors = Evaluator(source), Errors()
        self.span = self.evaluator.span
        self.defines, self.data = defines, data
        self.arrays: dict[str, Array] = {}  # The data that has been loaded.
        self.scope: Scope = ChainMap({}, CONSTANTS)  # That of a property without `runs`.
        self.models = {"": _Model()}  # The declarations outside any `model` serve every other name.
        self.lets: list[Node] = []
        self.labels: set[tuple[str, ...]] = set()
        self.defined: dict[str, Span] = {}  # Names that ought to be used.
        self.settable: dict[str, list[str]] = {"param": [], "data": []}
        self.properties: dict[str, Property | None] = {}
        self.arithmetic: Arithmetic | None = None
        self._layouts: dict[tuple[Run, ...], _Layout] = {}

    def read(self, tree: Node, needs_property: bool) -> Spec:
        readers: dict[str, Callable[[Node], None]] = {
            "declaration": self._declaration,
            "model": self._model,
            "param": self._parameter,
            "data": self._data,
            "arithmetic": self._arithmetic,
            "property": self._property,
            "let": self._shared_let,
            "function": self._shared_let,
        }
        for statement in tree.children:
            self._attempt(partial(readers[statement.data], statement))
        self._attempt(partial(check_lengths, self.data, self.arrays))
        for keyword, given in (("param", self.defines), ("data", self.data)):
            for name in given.keys() - self.settable[keyword]:
                hint = did_you_mean(name, self.settable[keyword])
                self.errors.add(PropcError(f"the spec has no `{keyword} {name}`", hint=hint))
        if not (self.properties or needs_property):
            self._attempt(self._declared_range)
        elif not self.properties:
            self.errors.add(PropcError(f"{self.evaluator.source.name} has no `property`"))
        self.errors.raise_any()
        # These depend on every use of a loop or a condition, so they wait until all statements are read.
        variants = [variant for prop in self.properties.values() if prop for variant in prop.variants]
        for error in (*self.evaluator.loops.errors(), *self.evaluator.conditions.errors(variants)):
            self.errors.add(error)
        self.errors.raise_any()
        unused = {name: span for name, span in self.defined.items() if name not in self.evaluator.used}
        return Spec(tuple(filter(None, self.properties.values())), self.arithmetic, unused=unused)

    def _declared_range(self) -> None:
        layout = self._layout(self._runs(None), Span(self.evaluator.source, 0, 0), needs_output=False)
        self.properties["range"] = Property("range", layout.signature, (Variant(And(()), And(())),), layout.ranges)

    def _attempt(self, read: Callable[[], object]) -> bool:
        try:
            read()
        except AlreadyReported:
            return False
        except PropcError as error:
            self.errors.add(error)
            return False
        return True

    def _define(self, name: Token, scope: Scope, make: Callable[[], Value], *, must_use: bool = True) -> bool:
        if name in scope:
            self.errors.add(PropcError(f"`{name}` is already defined", self.span(name)))
            return False
        if must_use:
            self.defined.setdefault(str(name), self.span(name))
        if not (succeeded := self._attempt(lambda: scope.update({str(name): make()}))):
            scope[str(name)] = Unusable(is_per_run=False)
        return succeeded

    def _let_value(self, statement: Node, scope: Scope) -> Value:
        name, *parameters, body = statement.children
        if statement.data == "let":
            return self.evaluator.value(body, scope)
        if len(set(parameters)) < len(parameters):
            raise PropcError(f"`{name}` names a parameter twice", self.span(name))
        return Function(tuple(map(str, parameters)), body, scope)

    def _let(self, statement: Node, scope: Scope) -> bool:
        return self._define(statement.children[0], scope, partial(self._let_value, statement, scope))

    def _shared_let(self, statement: Node) -> None:
        if self._let(statement, self.scope):
            self.lets.append(statement)
            self._layouts.clear()

    def _parameter(self, statement: Node) -> None:
        name, expression = statement.children
        self.settable["param"].append(str(name))

        def value() -> Quantity:
            evaluator, node = self.evaluator, expression
            if name in self.defines:
                evaluator = Evaluator(Source(f"-D {name}", self.defines[name]))
                node = parse_tree(evaluator.source, "expression")
            quantity = evaluator.quantity(node, self.scope)
            quantity.numbers(evaluator.span(node))
            if evaluator is not self.evaluator:
                for error in evaluator.loops.errors():
                    raise error
            return quantity

        self._define(name, self.scope, value)

    def _data(self, statement: Node) -> None:
        def value(name: Token) -> Quantity:
            if name not in self.data:
                raise PropcError(f"no array is given for `{name}`", self.span(name), f"add `--data {name}=FILE`")
            quantity = load_data(name, self.data[name])
            self.arrays[str(name)] = quantity.array
            return quantity

        for name in statement.children:
            self.settable["data"].append(str(name))
            self._define(name, self.scope, partial(value, name))

    def _arithmetic(self, statement: Node) -> None:
        name = statement.children[0]
        if self.arithmetic:
            raise PropcError("the arithmetic is already set", self.span(statement))
        self.arithmetic = next((known for known in ARITHMETICS if known == name), None)
        if not self.arithmetic:
            raise PropcError(
                f"there is no arithmetic `{name}`", self.span(name), f"choose from {', '.join(ARITHMETICS)}"
            )

    def _declaration(self, statement: Node, model: _Model | None = None, scope: Scope | None = None) -> None:
        model = model or self.models[""]

        def value() -> Quantity:
            if self.properties:
                hint = "move it above the first `property`"
                raise PropcError("this declaration follows a property", self.span(statement), hint)
            declaration = read_declaration(self.evaluator, statement, self.scope, self.labels)
            for index, label in enumerate(declaration.labels):
                self._define(label, self.scope, partial(_label, index, declaration.tensor.labels), must_use=False)
            self.labels.add(declaration.tensor.labels)
            siblings = [d.tensor for d in model.declarations if d.is_input == declaration.is_input]
            model.declarations.append(declaration)
            return _variables(declaration, siblings, self.span(statement))

        keyword, name = statement.children[:2]
        defined = self._define(name, self.scope if scope is None else scope, value, must_use=keyword != "input")
        model.is_broken |= not defined

    def _model(self, statement: Node) -> None:
        name, *body = statement.children
        if name in self.models:
            raise PropcError(f"there is already a model `{name}`", self.span(name))
        model = self.models[str(name)] = _Model()
        self.defined[f"model {name}"] = self.span(name)
        scope: Scope = ChainMap()
        for line in body:
            if line.data == "declaration":
                self._declaration(line, model, scope)
        for (other,) in (line.children for line in body if line.data == "isomorphic"):
            original = self._declared(other) if other != name else _Model()
            model.is_broken, model.isomorphic_to = True, str(other)
            model.declarations = model.declarations or list(original.declarations)
            shapes = [[(d.is_input, d.tensor.shape) for d in m.declarations] for m in (model, original)]
            if shapes[0] != shapes[1]:
                raise PropcError(f"`{name}` and `{other}` declare different shapes", self.span(other))
            model.is_broken = False
            self.evaluator.used.add(f"model {other}")

    def _declared(self, name: Token) -> _Model:
        if name in self.models or self.models[""].declarations or self.models[""].is_broken:
            return self.models.get(name, self.models[""])
        raise PropcError(f"there is no model `{name}`", self.span(name), did_you_mean(name, self.models))

    def _runs(self, clause: Node | None) -> tuple[Run, ...]:
        named = [name for name in self.models if name]
        default = named[0] if len(named) == 1 and not self.models[""].declarations else ""
        runs: dict[str, Run] = {}
        for name, model in (run.children for run in clause.children) if clause else ():
            if name in runs or name in self.scope:
                raise PropcError(f"`{name}` is already defined", self.span(name))
            isomorphic_to = self._declared(model).isomorphic_to if model else None
            runs[name] = Run(str(name), str(model or default), isomorphic_to)
        return tuple(runs.values()) or (Run("", default),)

    def _layout(self, runs: tuple[Run, ...], span: Span, *, needs_output: bool = True) -> _Layout:
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        ranges: list[Formula] = []
        scopes = []
        for number, run in enumerate(runs):
            model = self.models.get(run.model, self.models[""])
            self.evaluator.used.add(f"model {run.model}")
            if model.is_broken:
                raise AlreadyReported
            sides = {declaration.is_input for declaration in model.declarations}
            if not (needs_output or True in sides):
                raise PropcError(f"{span.source.name} must declare the `input` of one model")
            if needs_output and sides != {True, False}:
                hint = "say which model runs, as in `runs a of NAME`" if len(self.models) > 2 else None
                raise PropcError("this property's model needs an `input` and an `output`", span, hint)
            own: dict[str, Value | Unusable] = {}
            for declaration in model.declarations:
                siblings = inputs if declaration.is_input else outputs
                own[declaration.tensor.name] = variables = _variables(declaration, siblings, span)
                siblings.append(replace(declaration.tensor, run=number))
                if declaration.limits:
                    *ends, place = declaration.limits
                    ranges += [bounds(variables.array, bool(k), False, end, place) for k, end in enumerate(ends)]
            scopes.append(self.scope if not run.name and model is self.models[""] else self._scope_with(own))
        scope = scopes[0]
        if runs[0].name:
            scope = self._scope_with(
                {d.tensor.name: Unusable(True) for m in self.models.values() for d in m.declarations}
            )
            scope.update({run.name: RunNames(own) for run, own in zip(runs, scopes, strict=True)})
        return _Layout(Signature(tuple(inputs), tuple(outputs), runs), And(tuple(ranges)), scope)

    def _scope_with(self, variables: Mapping[str, Value | Unusable]) -> Scope:
        """The file's names with other `variables` in place of the declared ones, and the `let`s read afresh."""
        scope = self.scope.new_child({d.tensor.name: Unusable(True) for d in self.models[""].declarations})
        scope.update(variables)
        for statement in self.lets:
            name = str(statement.children[0])
            try:
                scope[name] = variables[name] if name in variables else self._let_value(statement, scope)
            except Unqualified:
                scope[name] = Unusable(is_per_run=True)
        return scope

    def _property(self, statement: Node) -> None:
        name, description, family, runs_clause, *body = statement.children
        if name in self.properties:
            raise PropcError(f"there is already a property `{name}`", self.span(name))
        self.properties[name] = None
        if not any(line.data == "require" for line in body):
            raise PropcError(f"property `{name}` requires nothing", self.span(name), "add a `require`")
        runs = self._runs(runs_clause)
        layout = self._layouts[runs] = self._layouts.get(runs) or self._layout(runs, self.span(name))
        if family:
            binder, later_description = family.children
            description = description or later_description
            variants, members = self._family(binder, body, layout.scope)
        else:
            formulas = (self._formula(keyword, body, layout.scope) for keyword in ("assume", "require"))
            variants, members = (Variant(*formulas),), None
        self.properties[name] = Property(
            str(name), layout.signature, variants, layout.ranges, members, unquote(description), self.span(name)
        )

    def _formula(self, keyword: str, body: list[Node], outer: Scope) -> Formula:
        """The conjunction of a property's `assume` or `require` lines."""
        scope = outer.new_child()
        terms: list[Formula] = []

        def read(line: Node) -> None:
            formula = self.evaluator.formula(line.children[0], scope)
            if keyword == "assume" and reads_outputs(formula):
                hint = "write `require condition implies ...` for a condition on outputs"
                raise PropcError("an assumption may read only inputs", self.span(line), hint)
            terms.append(And((formula,), self.span(line)))

        last = max((place for place, line in enumerate(body) if line.data == keyword), default=-1)
        for line in body if keyword == "require" else body[: last + 1]:
            if line.data == keyword:
                self._attempt(partial(read, line))
            elif line.data in ("let", "function"):
                self._let(line, scope)
        return And(tuple(terms))

    def _family(self, binder: Node, body: list[Node], outer: Scope) -> tuple[tuple[Variant, ...], Family]:
        name, _, condition = binder.children
        domain, span = self.evaluator.domain(binder, outer), self.span(binder)
        members = self.evaluator.members = Members(domain, span)

        def scope() -> Scope:
            return outer.new_child({str(name): members.item()})

        try:
            if condition and members.count:
                kept, group_of = members.groups(lambda: self.evaluator.decide(condition, scope()))
                members = self.evaluator.members = Members(
                    domain.with_array(domain.array[np.array(kept)[group_of]]), span
                )
            if not members.count:
                raise PropcError("this family has no members, so it would hold whatever the model does", span)
            assumptions, assumption_of = members.groups(lambda: self._formula("assume", body, scope()))
            requirements, requirement_of = members.groups(lambda: self._formula("require", body, scope()))
        finally:
            self.evaluator.members = None
        is_data = domain.notation is Notation.DATA or is_table_of_records(domain, binder, body, by_field=True)
        if span in domain.pair_loops and not is_data:  # A data set may well have two rows.
            is_one_formula = not condition and len(assumptions) == len(requirements) == 1
            width = domain.array[:1].size
            if not (is_one_formula and all(only_moves_limits(f, width) for f in (*assumptions, *requirements))):
                spelling = self._as_range(binder, body, assumptions[0]) if width == 1 else None
                self.evaluator.loops.note_pair(binder, spelling)
        pairs, variant_of = np.unique(assumption_of * len(requirements) + requirement_of, return_inverse=True)
        variants = tuple(
            Variant(assumptions[pair // len(requirements)], requirements[pair % len(requirements)]) for pair in pairs
        )
        return variants, Family(members.table, variant_of)

    def _as_range(self, binder: Node, body: list[Node], assumption: Formula) -> str | None:
        """How to write a family over two numbers as a range, if one `assume` alone reads its name."""
        lines = [line for line in body if count_uses(binder.children[0], line)]
        for term in conjuncts(assumption):
            if len(lines) == 1 and term.span == self.span(lines[0]):
                return as_range(self.evaluator.source, binder, lines[0].children[0], term)
        return None


def _label(index: int, labels: tuple[str, ...]) -> Quantity:
    return replace(Quantity.number(index, is_index=True), label_axes=frozenset([labels]))


def _variables(declaration: Declaration, earlier: list[Tensor], span: Span) -> Quantity:
    tensor, first = declaration.tensor, sum(tensor.size for tensor in earlier)
    if first + tensor.size > MAX_TENSOR_SIZE:
        raise PropcError(f"a property may have at most {MAX_TENSOR_SIZE:,} inputs, and as many outputs", span)
    numbers = np.arange(tensor.size) + first + (0 if declaration.is_input else FIRST_OUTPUT)
    origin = Origin(tensor.labels, tensor.size, range(tensor.size)) if tensor.labels else None
    return Quantity(numbers.reshape(tensor.shape), tensor.unit, holds="variables", origin=origin)
