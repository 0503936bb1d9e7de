"""What a name in a `.prop` file can stand for."""

import math
from collections import ChainMap
from dataclasses import dataclass
from fractions import Fraction

from propc.speclang.errors import PropcError
from propc.speclang.formula import Formula
from propc.speclang.parsing import Node
from propc.speclang.tensors import Quantity


@dataclass(frozen=True, slots=True)
class Choice:
    """`argmax(scores)` or `argmin(scores)`."""

    scores: Quantity
    largest: bool


@dataclass(frozen=True, slots=True)
class Function:
    parameters: tuple[str, ...]
    body: Node
    scope: Scope


@dataclass(frozen=True, slots=True)
class RunNames:
    """What `a.name` can reach."""

    scope: Scope


@dataclass(frozen=True, slots=True)
class Unusable:
    """A name whose definition failed or, if `is_per_run`, which must be qualified with a run."""

    is_per_run: bool


class AlreadyReported(Exception):
    """The statement uses a name whose own error is reported."""


class Unqualified(PropcError):
    pass


Value = Quantity | Choice | Function | RunNames | Formula
Scope = ChainMap[str, Value | Unusable]

CONSTANTS: dict[str, Value | Unusable] = {"pi": Quantity.number(Fraction(math.pi))}


def kind_of(value: Value) -> str:
    kinds = {Quantity: "a number", Choice: "an `argmax` or `argmin`", Function: "a function", RunNames: "a run"}
    return kinds.get(type(value), "a condition")
