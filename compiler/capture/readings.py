"""Chooses how a module takes the declared inputs, and refuses to guess where the choice matters."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from propc.compiler.capture.arguments import Caller, Keys
from propc.compiler.capture.graph import Bench
from propc.compiler.capture.refusals import Unsupported
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Floats

_SCALES = (1.0, 0.1, 10.0, 1.0)


def sample_points(size: int) -> Floats:
    """A row for each point."""
    return np.random.default_rng(0).normal(scale=np.array(_SCALES)[:, None], size=(len(_SCALES), size))


def flat_outputs(outputs: Sequence[tuple[Keys, Tensor]]) -> Floats:
    return torch.cat([output.detach().flatten().cpu().double() for _, output in outputs]).numpy()


def described(caller: Caller) -> str:
    return " and ".join(str(list(shape)) for shape in caller.shapes)


def fitting(bench: Bench, callers: Sequence[Caller], like: Tensor, output_size: int | None) -> list[Caller]:
    """Those with which the module runs and has the declared number of outputs. Failing that, the first that runs."""
    sizes: dict[Caller, int] = {}
    failures: list[Exception] = []
    for caller in callers:
        try:
            outputs = bench.run(partial(caller.call, caller.inputs(sample_points(caller.size)[0], like)))
        except Unsupported:
            if not sizes:
                raise
        except Exception as error:  # The module's own code may raise anything.
            failures.append(error)
        else:
            sizes[caller] = sum(output.numel() for _, output in outputs)
    if not sizes:
        message = f"{bench.origin} fails on an input of shape {described(callers[0])}: {failures[0]}"
        raise PropcError(message, hint="`input_shape` gives the shape of one sample") from failures[0]
    return [caller for caller, size in sizes.items() if size == output_size] or list(sizes)[:1]


def require_one_reading(bench: Bench, callers: Sequence[Caller], like: Tensor) -> None:
    """Raises unless the module computes the same with each of the `callers`."""
    chosen, *rivals = callers
    for rival in rivals:
        problem = f"{bench.origin} takes the declared inputs as {described(chosen)}, and also as {described(rival)}"
        if len(rival.shapes) != len(chosen.shapes):
            hint = "name the inputs as `forward` names its parameters, or give `input_shape` to join them in one"
            raise PropcError(problem, hint=hint)
    for point in sample_points(chosen.size) if rivals else []:
        expected = _outputs(bench, chosen, point, like)
        for rival in rivals:
            found = _outputs(bench, rival, point, like)
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            tolerance = torch.finfo(like.dtype).eps ** 0.5 * largest
            if found.shape != expected.shape or not np.allclose(found, expected, 0, tolerance, equal_nan=True):
                problem = f"{bench.origin} computes one function on {described(chosen)}"
                hint = "let the module take a batch, and give the shape of one sample as `input_shape`"
                raise PropcError(f"{problem} and another on {described(rival)}, and the spec fits both", hint=hint)


def _outputs(bench: Bench, caller: Caller, point: Floats, like: Tensor) -> Floats:
    """None at all if the module fails."""
    try:
        return flat_outputs(bench.run(partial(caller.call, caller.inputs(point, like))))
    except Exception:
        return np.zeros(0)
