"""Frozen records of options that check their own values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from propc.speclang.errors import PropcError, did_you_mean


def option(default: Any, is_valid: Callable[[Any], object], wanted: str) -> Any:
    return field(default=default, metadata={"is_valid": is_valid, "wanted": wanted})


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def at_least(least: int, default: int) -> Any:
    return option(
        default, lambda v: _is_number(v) and v >= least and isinstance(v, Integral), f"a whole number, {least} or more"
    )


def positive(default: float | None, most: float = math.inf) -> Any:
    wanted = "a positive number" + (f", {most} at the most" if most < math.inf else "")
    return option(default, lambda v: (v is None and default is None) or (_is_number(v) and 0 < v <= most), wanted)


def non_negative(default: float, most: float = math.inf) -> Any:
    return option(
        default, lambda v: _is_number(v) and 0 <= v <= most, f"from 0 to {most}" if most < math.inf else "0 or more"
    )


def flag(default: bool = False) -> Any:
    return option(default, lambda value: isinstance(value, bool), "True or False")


def one_of(*choices: str) -> Any:
    return option(choices[0], lambda value: value in choices, " or ".join(f"`{choice}`" for choice in choices))


def whole_numbers() -> Any:
    return option(
        (), lambda v: isinstance(v, Sequence) and all(isinstance(n, Integral) for n in v), "a list of whole numbers"
    )


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for own in fields(self):
            if "is_valid" in own.metadata and not own.metadata["is_valid"](value := getattr(self, own.name)):
                raise PropcError(f"`{own.name}` must be {own.metadata['wanted']}, not {value!r}")

    @classmethod
    def names(cls) -> list[str]:
        return [own.name for own in fields(cls)]

    @classmethod
    def of(cls, given: Mapping[str, Any], owner: str) -> Self:
        for name in given.keys() - cls.names():
            hint = did_you_mean(name, cls.names()) or f"it takes {', '.join(cls.names())}"
            raise PropcError(f"{owner} has no option `{name}`", hint=hint)
        return cls(**given)
