"""How a module is called: which declared input is which argument, and what its outputs are named."""

import inspect
import math
from annotationlib import Format
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from propc.compiler.binding import Shape, declared_ports, namesakes
from propc.compiler.capture.refusals import Unsupported
from propc.speclang.numbers import Array
from propc.speclang.spec import Signature

Shapes = tuple[Shape | None, ...]  # For each parameter of `forward`, with the batch axis. None leaves it its default.
Keys = tuple[str, ...]  # Into nested dictionaries and tuples, outermost first. A position is an empty key.

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(module: nn.Module) -> tuple[nn.Module, list[Parameter]]:
    """The named parameters that a call fills, and the module that names them.

    That is a submodule if a wrapper takes `*args`, as `DataParallel` does.
    """
    for function in (module.__call__, module.forward):
        try:
            # An annotation may name a class that only a type checker imports.
            signature = inspect.signature(
                function, follow_wrapped=not _is_compiled(module), annotation_format=Format.FORWARDREF
            )
            parameters = signature.parameters.values()
        except TypeError, ValueError:  # It is written in C.
            return module, []
        if parameters and next(iter(parameters)).kind not in _VARIADIC:
            return module, [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    children = list(module.children())
    return parameters_of(children[0]) if len(children) == 1 else (module, [])


def _is_compiled(module: nn.Module) -> bool:
    """Its `forward` claims to be some function of the module inside it."""
    return "_orig_mod" in module._modules


def sample_shapes(module: nn.Module, signature: Signature, input_shape: Sequence[int] | None) -> list[Shapes]:
    """The ways in which the module might take the declared inputs, likeliest first."""
    if input_shape is not None:
        return [((1, *input_shape),)]
    names = [parameter.name for parameter in parameters_of(module)[1]]
    declared = declared_ports(signature.inputs, names)
    named = namesakes(declared, names) if len(names) > 1 else {}

    # A declaration goes to its namesake, and the others fill the places that are left.
    others = [port for place, port in enumerate(declared) if place not in named.values()]
    last_named = max(named, default=-1)
    apart: list[Shape | None] = []
    while others or len(apart) <= last_named:
        if len(apart) in named:
            apart.append(declared[named[len(apart)]].shape or (1,))
        else:
            apart.append((others.pop(0).shape or (1,)) if others else None)

    joined = ((signature.input_size,),)
    groupings: list[Shapes]
    if last_named > 0:  # The spec names a later parameter, and so means to feed it.
        groupings = [tuple(apart)]
    else:
        groupings = [joined, tuple(apart)] if len(apart) > 1 else [tuple(apart), joined]
    readings: list[Shapes] = []
    for shapes in groupings:
        batched = tuple(None if shape is None else (1, *shape) for shape in shapes)
        readings += [batched, shapes]
    return list(dict.fromkeys(readings))


class Caller:
    """Calls the user's own object on inputs of these `shapes`. Its outputs end in the results of `hidden`."""

    def __init__(self, module: nn.Module, shapes: Shapes, hidden: Sequence[nn.Module]) -> None:
        self.module = module
        self.shapes = [shape for shape in shapes if shape is not None]
        self.size = sum(map(math.prod, self.shapes))
        self.named_by, parameters = parameters_of(module)
        self.binds_by_name = len(parameters) > 1 and len(shapes) > 1
        self._hidden = hidden
        self.names: list[str] = []
        self._positional_count = 0
        for place, shape in enumerate(shapes):
            parameter = parameters[place] if place < len(parameters) else None
            if shape is not None:
                self.names.append(parameter.name if parameter else "")
                is_keyword = None in shapes[:place] or (parameter and parameter.kind is Parameter.KEYWORD_ONLY)
                self._positional_count += 0 if is_keyword else 1

    def inputs(self, point: Array, like: Tensor) -> list[Tensor]:
        """From a flat point, in the type and on the device of `like`."""
        parts = np.split(point, np.cumsum([math.prod(shape) for shape in self.shapes[:-1]], dtype=np.int64))
        return [torch.tensor(part.reshape(shape)).to(like) for part, shape in zip(parts, self.shapes, strict=True)]

    def call(self, inputs: Sequence[Tensor]) -> list[tuple[Keys, Tensor]]:
        """Each output, with the keys that lead to it."""
        count = self._positional_count
        with ExitStack() as stack:
            results = [stack.enter_context(_results_of(submodule)) for submodule in self._hidden]
            returned = self.module(*inputs[:count], **dict(zip(self.names[count:], inputs[count:], strict=True)))
        outputs = list(_keyed_outputs(("",), returned))
        is_each_called_once = all(len(own) == 1 for own in results)
        outputs += [(("",), own[0]) for own in results if own]
        if not (outputs and is_each_called_once and all(isinstance(output, Tensor) for _, output in outputs)):
            origin = f"the module {type(self.module).__name__}"
            raise Unsupported(f"{origin} must return tensors, and call each hidden submodule once")
        return outputs


@contextmanager
def _results_of(submodule: nn.Module) -> Iterator[list[Any]]:
    results: list[Any] = []

    def keep(_: nn.Module, __: Any, result: Any) -> None:
        results.append(result.clone() if isinstance(result, Tensor) else result)  # A later layer may work in place.

    with submodule.register_forward_hook(keep):
        yield results


def _keyed_outputs(keys: Keys, returned: Any) -> Iterator[tuple[Keys, Any]]:
    if isinstance(returned, tuple) and hasattr(returned, "__match_args__"):  # A named tuple, or one of torch's own.
        returned = dict(zip(returned.__match_args__, returned, strict=True))
    if isinstance(returned, Mapping):
        for key, value in returned.items():
            yield from _keyed_outputs((*keys, key if isinstance(key, str) else ""), value)
    elif isinstance(returned, tuple | list):
        for value in returned:
            yield from _keyed_outputs(keys if len(returned) == 1 else (*keys, ""), value)
    else:
        yield keys, returned
