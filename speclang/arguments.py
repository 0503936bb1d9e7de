"""Checks the types of the arguments of the documented API, so that a wrong one is named before it does harm."""

import inspect
import os
import sys
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from numbers import Integral, Real
from reprlib import repr as short_repr
from typing import Any, NamedTuple

import numpy as np

from propc.speclang.builder import Misuse


class Kind(NamedTuple):
    wanted: str  # The end of the sentence "`name` must be ...".
    fits: Callable[[Any], bool]


def instance_of(wanted: str, *types: type) -> Kind:
    return Kind(wanted, lambda value: isinstance(value, types))


def either(*kinds: Kind) -> Kind:
    return Kind(", or ".join(kind.wanted for kind in kinds), lambda value: any(kind.fits(value) for kind in kinds))


def several(wanted: str, kind: Kind) -> Kind:
    """Any iterable of that kind, but no text."""

    def fits(value: Any) -> bool:
        return isinstance(value, Iterable) and not isinstance(value, str | bytes) and all(map(kind.fits, value))

    return Kind(wanted, fits)


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(WHOLE_NUMBER.fits(size) and size > 0 for size in value)


def _has_names(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(TEXT.fits, value))


TEXT = instance_of("a string", str)
PATH = Kind("a path", lambda value: isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str))
WHOLE_NUMBER = Kind("a whole number", lambda value: isinstance(value, Integral) and not isinstance(value, bool))
NUMBER = Kind("a number", lambda value: isinstance(value, Real) and not isinstance(value, bool))
NAMES = either(TEXT, several("a list of strings", TEXT))
MODULE = Kind("a torch module", _is_module)
FUNCTION = Kind("a function", callable)
BY_NAME = Kind("a dictionary whose keys are strings", _has_names)
_FLAG = Kind("True or False", lambda value: isinstance(value, Integral | np.bool_) and value in (0, 1))
_SHAPE = Kind("a tuple of positive whole numbers", _is_shape)
_PLOT = Kind(
    "the names of two inputs",
    lambda value: isinstance(value, Sequence) and len(value) in (0, 2) and several("", TEXT).fits(value),
)

# A name means the same throughout the API. Those that are missing are checked where they are used.
_NAMES_BY_KIND = {
    PATH: "path certificate output out json junit html solver_files results_path checkpoint_save_path onnx_path "
    "vnnlib_path directory new_directory",
    TEXT: "output_semantics arithmetic decision cluster engine revision source",
    WHOLE_NUMBER: "jobs member end_epoch vnnlib_version effort",
    BY_NAME: "defines data bound_opts training_options lr_scheduler_kwargs",
    FUNCTION: "task_loss optimizer_func lr_scheduler_func",
    MODULE: "verification_model",
    _FLAG: "attack progress relu check_torch complete refine coverage",
    _SHAPE: "input_shape verification_input_shape",
    _PLOT: "plot",
    Kind("a number of seconds or None", lambda value: value is None or NUMBER.fits(value)): "timeout",
    Kind("a dictionary of strings", lambda v: _has_names(v) and all(map(TEXT.fits, v.values()))): "expected_sha256",
}
_KINDS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}


def checks_arguments[**Parameters, Result](
    **own_kinds: Kind,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """A decorator. `own_kinds` add to the kinds that go with the arguments' names. A default is always allowed."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        kinds = _KINDS | own_kinds

        @wraps(function)
        def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            try:
                call = signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise Misuse(f"`{function.__qualname__}`: {error}") from None
            for name, value in call.arguments.items():
                if name not in kinds or value is signature.parameters[name].default:
                    continue
                if isinstance(value, Iterator):  # The check would use it up.
                    value = call.arguments[name] = list(value)
                if not kinds[name].fits(value):
                    raise Misuse(f"`{name}` must be {kinds[name].wanted}, not {short_repr(value)}")
            return function(*call.args, **call.kwargs)

        return checked

    return decorate
