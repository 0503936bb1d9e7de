"""The variables that a VNN-LIB query declares: scalars in 1.0, networks of tensors in 2.0."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, filterfalse, islice

import numpy as np
from lark import Token

from propc.speclang.affine import FIRST_OUTPUT
from propc.speclang.errors import LimitError, PropcError, Source, Span, did_you_mean
from propc.speclang.limits import MAX_TENSOR_AXES, MAX_TENSOR_SIZE
from propc.speclang.numbers import Ints, Rationals, exact_texts
from propc.speclang.parsing import Node, span_of
from propc.speclang.spec import ARITHMETICS, INITIALIZED_INPUT, Arithmetic, Run, Signature, Tensor

_SCALAR = re.compile(r"[XY]_[0-9]+")
_CHARACTERS_PER_INPUT = 32  # Two bounds take more.


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """As VNN-LIB 2.0 writes them, in row-major order."""
    names = [name]
    for axis, size in enumerate(shape):
        steps = [f"{',' if axis else '['}{index}{']' if axis == len(shape) - 1 else ''}" for index in range(size)]
        names = [start + step for start in names for step in steps]
    return names


def span_within(source: Source, token: Token, word: str) -> Span:
    """The last place of `word` in a token that holds a whole run."""
    start = (token.start_pos or 0) + max(token.rfind(f" {word} "), token.rfind(f" {word})")) + 1
    return Span(source, start, start + len(word))


class Declarations:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.version = 1
        self.arithmetic: Arithmetic | None = None
        self._scalars: dict[str, int] = {}
        self._elements: dict[str, int] = {}  # By the text that runs of bounds have for them.
        self._tensors: dict[str, tuple[int, tuple[int, ...]]] = {}  # First variable and shape.
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._runs: dict[str, Run] = {}

    def _error(self, message: str, token: Token, hint: str | None = None) -> PropcError:
        return PropcError(message, span_of(self._source, token), hint)

    def scalar(self, name: Token, sort: Token) -> None:
        if not _SCALAR.fullmatch(name):
            hint = "inputs are X_0, X_1, ... and outputs are Y_0, Y_1, ..."
            raise self._error(f"`{name}` names neither an input nor an output", name, hint)
        self.scalars([str(name)], name)
        if sort != "Real":
            raise self._error(f"variables must be `Real`, not `{sort}`", sort)

    def scalars(self, names: list[str], token: Token) -> None:
        if self.version != 1:
            raise self._error("VNN-LIB 2.0 declares variables in `declare-network` alone", token)
        before = len(self._scalars)
        joined = " ".join(names).encode()
        indices = np.fromstring(joined.translate(None, b"XY_"), np.int64, sep=" ")
        is_output = np.frombuffer(joined.translate(None, b"_0123456789 "), "S1") == b"Y"
        if indices.max() >= MAX_TENSOR_SIZE:
            span = span_within(self._source, token, names[indices.argmax()])
            raise LimitError(f"a query may have at most {MAX_TENSOR_SIZE:,} inputs, and as many outputs", span)
        self._scalars.update(zip(names, (indices + FIRST_OUTPUT * is_output).tolist(), strict=True))
        if len(self._scalars) < before + len(names):
            added, counts = set(islice(self._scalars, before, None)), Counter(names)
            name = next(name for name in names if name not in added or counts[name] > 1)
            raise PropcError(f"`{name}` is declared twice", span_within(self._source, token, name))

    def network(self, command: Node) -> None:
        _, name, *parts, _ = command.children
        if self._scalars or name in self._runs:
            raise self._error("this is not the only declaration of the network", name)
        self.version, run, number = 2, Run(str(name), str(name), is_vnnlib_network=True), len(self._runs)
        self._runs[str(name)] = run
        kinds = Counter[str]()
        for kind, *details in (part.children[1:-1] for part in parts if part.data == "tensor"):
            self._tensor(number, kinds[kind], kind, *details)
            kinds[kind] += 1
        for side in ("input", "output"):
            if not kinds[f"declare-{side}"]:
                raise self._error(f"the network `{name}` declares no {side}", name)
        if not any(tensor.run == number for tensor in self._inputs):
            # All are `initialized`. The query is well formed, but no model will fit this stand-in.
            self._inputs.append(Tensor(f"{name}_has_no_free_input", (), run=number))
        for _, kind, other, _ in (part.children for part in parts if part.data == "equivalence"):
            if other not in self._runs or other == name or self._runs[name] != run:
                raise self._error(f"`{kind}` must come once, and name an earlier network", other)
            if self._shapes(number) != self._shapes(list(self._runs).index(other)):
                raise self._error(f"`{name}` and `{other}` declare different shapes", other)
            model = self._runs[other].model
            self._runs[name] = replace(run, model=model) if kind == "equal-to" else replace(run, isomorphic_to=model)

    def _shapes(self, run: int) -> list[list[tuple[int, ...]]]:
        return [[t.shape for t in side if t.run == run and not t.hidden] for side in (self._inputs, self._outputs)]

    def _tensor(
        self, run: int, place: int, kind: Token, name: Token, sort: Token, sizes: Token, option: Token | None = None
    ) -> None:
        """`place` counts the network's earlier tensors of this kind."""
        shape, hidden = _indices(sizes), self._hidden_name(place, kind, name, option)
        siblings = self._inputs if kind == "declare-input" and not hidden else self._outputs
        first = sum(tensor.size for tensor in siblings)
        if name in self._tensors:
            raise self._error(f"`{name}` is declared twice", name)
        if 0 in shape or len(shape) > MAX_TENSOR_AXES or first + math.prod(shape) > MAX_TENSOR_SIZE:
            limits = f"at most {MAX_TENSOR_AXES} axes and {MAX_TENSOR_SIZE:,} elements"
            raise self._error(f"every size must be at least 1, with {limits}", sizes)
        self._tensors[str(name)] = first + (0 if siblings is self._inputs else FIRST_OUTPUT), shape
        siblings.append(Tensor(str(name), shape, hidden=hidden, run=run))
        arithmetic = next((known for known in ARITHMETICS if known == sort.lower()), None)
        if arithmetic is None:
            raise self._error(f"propc has no sound analysis for `{sort}`", sort, f"it reads {', '.join(ARITHMETICS)}")
        if self.arithmetic not in (None, arithmetic):
            raise self._error(f"`{sort}` is mixed with `{self.arithmetic}`", sort, "use one type throughout")
        self.arithmetic = arithmetic
        # Naming every element at once is far quicker than reading each name, if the text may well hold them all.
        if shape and len(self._elements) + math.prod(shape) <= len(self._source.text) // _CHARACTERS_PER_INPUT:
            self._elements.update(zip(element_names(str(name), shape), count(self._tensors[name][0])))

    def _hidden_name(self, place: int, kind: Token, name: Token, option: Token | None) -> str | None:
        if option is not None and option.type == "INITIALIZED":
            if kind != "declare-input":
                raise self._error("only an input can be `initialized`", option)
            return f"{INITIALIZED_INPUT}{place}"
        if (kind == "declare-hidden") != bool(option and option[1:-1]):
            raise self._error("a hidden tensor, and no other, gives its ONNX name in quotes", option or name)
        return option[1:-1] if option else None

    def typed(self, numbers: Rationals, span: Span) -> Rationals:
        """In a query of floats, a literal stands for the nearest one."""
        if self.arithmetic in (None, "real"):
            return numbers
        rounded = numbers.round_to_nearest(np.dtype(self.arithmetic).type)
        if not np.isfinite(rounded).all():
            raise PropcError(f"a number here is too large for {self.arithmetic}", span)
        return Rationals.from_text(exact_texts(rounded))

    def variable(self, name: str, indices: str, span: Span) -> int:
        if name in self._scalars and not indices:
            return self._scalars[name]
        if name not in self._tensors:
            raise PropcError(f"`{name}{indices}` is not declared", span, did_you_mean(name, self._tensors))
        variable, shape = self._tensors[name]
        place = _indices(indices)
        if len(place) != len(shape) or any(index >= size for index, size in zip(place, shape, strict=True)):
            hint = "give one index for each axis, counting from 0"
            raise PropcError(f"`{name}{indices}` is not an element of the shape {list(shape)}", span, hint)
        return variable + sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(place))

    def variables(self, words: Sequence[str], run: Token) -> Ints:
        """The variables of a run of bounds."""
        with suppress(KeyError):
            return np.fromiter(map((self._scalars or self._elements).__getitem__, words), np.int64, len(words))
        for word in filterfalse(self._elements.__contains__, words):
            name, bracket, rest = word.partition("[")
            try:
                if not re.fullmatch(r"(?:\[(?:[0-9]{1,9}(?:,[0-9]{1,9})*)?\])?", bracket + rest):
                    raise PropcError(f"`{word}` is not a variable")
                self._elements[word] = self.variable(name, bracket + rest, Span(self._source, 0, 0))
            except PropcError as error:
                raise PropcError(error.message, span_within(self._source, run, word), error.hint) from None
        return np.fromiter(map(self._elements.__getitem__, words), np.int64, len(words))

    def signature(self) -> Signature:
        if self.version == 1:
            return Signature((self._joined("X"),), (self._joined("Y"),))
        if not self._runs:
            raise PropcError(f"{self._source.name} declares no network")
        runs = tuple(self._runs.values())
        return Signature(tuple(self._inputs), tuple(self._outputs), runs if runs[1:] else (replace(runs[0], name=""),))

    def _joined(self, letter: str) -> Tensor:
        variables = np.fromiter(self._scalars.values(), np.int64, len(self._scalars))
        counts = np.bincount(variables[(variables >= FIRST_OUTPUT) == (letter == "Y")] % FIRST_OUTPUT, minlength=1)
        for index in np.flatnonzero(counts != 1)[:1]:
            problem = f"declares `{letter}_{index}` twice" if counts[index] else f"does not declare `{letter}_{index}`"
            hint = "declare every input and output of the model once, counting from 0"
            raise PropcError(f"{self._source.name} {problem}", hint=hint)
        return Tensor(letter.lower(), (len(counts),))


def _indices(text: str) -> tuple[int, ...]:
    return tuple(map(int, text[1:-1].replace(",", " ").split()))
