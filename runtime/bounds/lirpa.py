"""Bounds from the user's own installation of auto_LiRPA."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from propc.compiler.system import System
from propc.compiler.torch_model import TorchModel, evaluating
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.propagation import Method
from propc.speclang.errors import PropcError


class LirpaEngine:
    def __init__(self, system: System, reads_inputs: bool, options: Mapping[str, Any]) -> None:
        model, *others = system.models
        is_plain = isinstance(model, TorchModel) and len(model.input_sizes) == len(model.output_sizes) == 1
        if not isinstance(model, TorchModel) or not is_plain or others or reads_inputs or system.nodes != model.nodes:
            hint = "propc's own engine takes every spec"
            raise PropcError("auto_LiRPA gets one run of a module, and requirements on its outputs alone", hint=hint)
        try:
            self._library = import_module("auto_LiRPA")
        except (AttributeError, ImportError) as error:  # It needs TorchScript, which newer releases of torch lack.
            raise PropcError(f'engine="auto_lirpa" needs auto_LiRPA, which does not import: {error}') from error
        self._model, self._options = model, dict(options)
        self._bounded: dict[object, Any] = {}
        # Wrapping writes to the parameters, which would spoil a forward pass that still awaits its backward pass.
        self._wrapped()

    def _wrapped(self) -> Any:
        """The `BoundedModule` for the model's present type and device."""
        like, module = self._model.like, self._model.module
        if (like.device, like.dtype) not in self._bounded:
            with evaluating(module):
                flat = module if self._model.output_is_flat else nn.Sequential(module, nn.Flatten())
                sample = like.new_zeros(1, *self._model.shapes[0][1:])
                bounded = self._library.BoundedModule(flat, sample, bound_opts=self._options, device=like.device)
                self._bounded = {(like.device, like.dtype): bounded}
            # Its `eval()` would freeze the user's parameters: their nodes copy their mode to `requires_grad`.
            for node in bounded.modules():
                node.training = isinstance(getattr(node, "param", None), nn.Parameter) and node.param.requires_grad
        return self._bounded[like.device, like.dtype]

    def row_bounds(self, box: Interval, rows: Tensor, method: Method) -> Tensor:
        """Boxes by rows."""
        like = self._model.like
        lower, upper = (end.reshape(-1, *self._model.shapes[0][1:]).to(like) for end in (box.lower, box.upper))
        points = self._library.BoundedTensor(
            (lower + upper) / 2, self._library.PerturbationLpNorm(x_L=lower, x_U=upper)
        )
        rows = rows.expand(len(lower), -1, -1).to(like)
        name = {"ALPHA-CROWN": "CROWN-Optimized"}.get(method, method)
        bounds = self._wrapped().compute_bounds((points,), C=rows, method=name, bound_upper=False)
        result: Tensor = bounds[0].to(box.lower)
        return result
