"""Runs a backward pass many times over, in float32 if it is large, and in torch if a device is asked for."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from propc.runtime.checker.convolution import Convolution
from propc.runtime.checker.lines import DEFAULT
from propc.runtime.checker.passes import Pass
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, Bools, Floats, Ints

_FEWEST_FOR_FLOAT32 = 600  # Variables.


def check_device(device: str) -> None:
    if device != "cpu":
        import torch

        try:
            torch.zeros(1, device=device).cpu()
        except (AssertionError, ImportError, RuntimeError) as error:
            raise PropcError(f"cannot use the device `{device}`: {str(error).splitlines()[0]}") from error


def free_bytes(device: str) -> int:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.mem_get_info(device)[0]
    import psutil

    return psutil.virtual_memory().available


def _to_torch(device: str, array: Any) -> Any:
    import torch

    if isinstance(array, np.ndarray):
        return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=device)
    if isinstance(array, Convolution):
        return array.moved(partial(_to_torch, device), partial(torch.zeros, device=device))
    entries = array.tocoo()
    places, values = np.stack([entries.row, entries.col]).astype(np.int64), entries.data.astype(np.float32)
    return torch.sparse_coo_tensor(
        torch.tensor(places), values, array.shape, device=device, check_invariants=False
    ).coalesce()


def _to_float32(array: Any) -> Any:
    if isinstance(array, Convolution):
        return array.moved(_to_float32, np.zeros)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


class Runner:
    """Takes and returns NumPy arrays, over the `tunable` and `multiplied` variables of the pass alone."""

    def __init__(self, backward: Pass, tunable: Ints, multiplied: Ints, device: str) -> None:
        self._there: Any = np.asarray
        self._back: Any = np.asarray
        if device != "cpu":
            import torch

            self._there, self._back = partial(_to_torch, device), lambda tensor: tensor.cpu().numpy()
            backward = replace(backward, dot=lambda a, b: (a * b).sum(0), zeros=partial(torch.zeros, device=device))
        elif len(backward.variables) >= _FEWEST_FOR_FLOAT32:
            self._there = _to_float32
        self._pass = backward if self._there is np.asarray else self._moved(backward)
        self._tunable, self._multiplied = self._there(tunable), self._there(multiplied)

    def _moved(self, backward: Pass) -> Pass:
        def moved(array: Any) -> Any:
            return None if array is None else self._there(array)

        def link(own: Any) -> Any:
            matrix = moved(own.matrix)
            transposed = matrix.T if hasattr(matrix, "nnz") else moved(own.transposed)
            return own._replace(matrix=matrix, transposed=transposed, places=moved(own.places))

        stages = [
            stage._replace(links=list(map(link, stage.links)), bias=moved(stage.bias)) for stage in backward.stages
        ]
        return replace(backward, stages=stages, table=moved(backward.table))

    def keep(self, columns: Bools) -> None:
        table = self._pass.table[..., self._there(np.flatnonzero(columns))]
        self._pass = replace(self._pass, table=np.ascontiguousarray(table) if isinstance(table, np.ndarray) else table)

    def bounds(self, slopes: Floats, multipliers: Floats, mixes: Floats) -> Floats:
        self._slopes, spread = self._pass.table[DEFAULT] + 0, None
        self._slopes[self._tunable, 0] = self._there(slopes)
        if len(multipliers):
            spread = self._pass.zeros(self._slopes.shape, dtype=self._slopes.dtype)
            spread[self._multiplied, 0] = self._there(multipliers)
        self._result = self._pass.run(self._there(mixes[:, None]), self._slopes, spread)
        return np.asarray(self._back(self._result.bounds[0]), np.float64)

    def gradients(self) -> tuple[Array, Array, Array]:
        """At the last bounds: those by the slopes, then the values of the multiplied variables and of the rows."""
        point, rows = self._pass.worst_point(self._result, self._slopes)
        on_slopes = self._pass.weights(self._result)[self._tunable, 0].clip(min=0) * point[self._tunable, 0]
        return self._back(on_slopes), self._back(point[self._multiplied, 0]), self._back(rows[:, 0])

    def weight_scales(self) -> Array:
        """For each multiplied variable, the typical size of the weights around it."""
        scales = self._pass.zeros(self._slopes.shape, dtype=self._slopes.dtype)
        for stage in self._pass.stages:
            for slot in stage.slots:
                sizes = abs(self._result.weights[stage.step])
                scales[slot] = (sizes * sizes).sum(0) / (sizes.sum(0) + 1e-30)
        return np.asarray(self._back(scales[self._multiplied, 0]))
