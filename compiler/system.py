"""The runs of a property as one network, from all their inputs to all their outputs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Union

import numpy as np
import onnx

from propc.compiler import net
from propc.compiler.carrying import carried_model
from propc.compiler.compiled import CompiledSpec
from propc.compiler.evaluation import Evaluator
from propc.compiler.layers import Layers, fold_layers
from propc.compiler.model import Model
from propc.compiler.onnx_io import read_onnx
from propc.compiler.tolerance import float32_tolerance
from propc.speclang.errors import PropcError, did_you_mean
from propc.speclang.files import StrPath
from propc.speclang.numbers import Array, Floats, Ints
from propc.speclang.spec import Signature

if TYPE_CHECKING:
    from torch.nn import Module

    from propc.compiler.torch_model import TorchModel

    AnyModel = Model | TorchModel

ModelSource = Union[StrPath, onnx.ModelProto, "Module"]
ModelSources = ModelSource | Mapping[str, ModelSource]

_CLOSE = 1e-5  # A relative gap that needs no estimate of the rounding error.


class Models:
    """The files, graphs or modules that a user gave, matched with the models that a spec names.

    `input_shape` is that of one sample for a module, where the spec's own does not fit.
    """

    def __init__(self, spec: CompiledSpec, given: ModelSources, input_shape: Sequence[int] | None = None) -> None:
        sources = dict(given) if isinstance(given, Mapping) else {"": given}
        needed = list(dict.fromkeys(run.model for prop in spec.properties for run in prop.signature.runs))
        if len(needed) == len(sources) == 1 and ("" in sources or len(spec.models) == 1):
            sources = dict(zip(needed, sources.values(), strict=True))
        usage = "give " + " and ".join(f"`{name}=FILE`" if name else "one `FILE`" for name in needed)
        for name in sources.keys() - spec.models:
            problem = f"the spec runs no model `{name}`" if name else "the spec runs several models"
            raise PropcError(problem, hint=did_you_mean(name, spec.models) or usage)
        for name in (name for name in needed if name not in sources):
            raise PropcError(f"no file is given for the model `{name}`" if name else "no model is given", hint=usage)
        self._sources, self.input_shape = sources, input_shape
        self._models: dict[tuple[str, tuple[str, ...]], AnyModel] = {}
        self._systems: dict[tuple[int, bytes | None], System] = {}
        for prop in spec.properties:
            self.system(prop.signature)

    def carried(self) -> dict[str, ModelSource]:
        """The sources, for a machine that does not have the files."""
        return {
            name: carried_model(source) if isinstance(source, str | os.PathLike) else source
            for name, source in self._sources.items()
        }

    def system(self, signature: Signature, shared: Ints | None = None) -> System:
        key = (id(signature), None if shared is None else shared.tobytes())  # The system keeps `signature` alive.
        if key not in self._systems:
            models = []
            for number, run in enumerate(signature.runs):
                hidden = tuple(t.hidden for t in signature.outputs if t.run == number and t.hidden)
                if (run.model, hidden) not in self._models:
                    self._models[run.model, hidden] = open_model(
                        self._sources[run.model], signature.of_run(number), self.input_shape, hidden
                    )
                models.append(self._models[run.model, hidden])
            self._systems[key] = System(signature, models, shared)
        return self._systems[key]


def open_model(
    source: ModelSource, signature: Signature, input_shape: Sequence[int] | None, hidden: tuple[str, ...] = ()
) -> AnyModel:
    if isinstance(source, onnx.ModelProto):
        return Model(source, "the model", hidden)
    if isinstance(source, str | os.PathLike):
        return Model(read_onnx(source), str(source), hidden)
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from propc.compiler.torch_model import TorchModel, sample_shapes

        return TorchModel(source, sample_shapes(signature, input_shape), hidden)
    raise PropcError(f"a model is an ONNX file or graph, or a torch module, and not a {type(source).__name__}")


class System:
    """With `shared`, input i is read from input `shared[i]`."""

    def __init__(self, signature: Signature, models: Sequence[AnyModel], shared: Ints | None) -> None:
        self.signature, self.models = signature, models
        self.dtype = np.float32 if any(model.dtype == np.float32 for model in models) else np.float64
        self.orders = [_output_order(signature.of_run(run), model) for run, model in enumerate(models)]
        self.shared = np.arange(signature.input_size) if shared is None else shared
        self.feeds = np.split(self.shared, np.cumsum([sum(model.input_sizes) for model in models[:-1]], dtype=np.int64))

    def run(self, point: Array) -> Floats:
        """The outputs of the user's own models."""
        runs = zip(self.models, self.feeds, self.orders, strict=True)
        return np.concatenate([model.run(point[feed])[order] for model, feed, order in runs])

    @cached_property
    def nodes(self) -> tuple[net.Node, ...]:
        runs = zip((model.nodes for model in self.models), self.feeds, self.orders, strict=True)
        return net.product(self.signature.input_size, list(runs))

    @cached_property
    def _unchecked_net(self) -> net.Net:
        nets = [model.net for model in self.models]
        return net.Net(
            self.nodes,
            net.product_weights([own.weights for own in nets]),
            np.float32 if any(own.dtype == np.float32 for own in nets) else np.float64,
            net.product_weights([own.inexact for own in nets]),
        )

    @cached_property
    def net(self) -> net.Net:
        """Compared with the original. Raises `NoRule` if a model has no net."""
        points = np.random.default_rng(0).normal(size=(4, self.signature.input_size))
        self.check_import(np.stack([0.1 * points[0], points[1], np.abs(points[2]), 10 * points[3]]))
        return self._unchecked_net

    @cached_property
    def evaluator(self) -> Evaluator:
        """In float64. It is compared with the original only once `net` has been asked for."""
        return Evaluator(self._unchecked_net, np.float64)

    @cached_property
    def layers(self) -> Layers:
        with np.errstate(all="ignore"):
            return fold_layers(self.net)

    def check_import(self, points: Floats) -> None:
        """Raise unless the net matches the original at each row of `points`, up to rounding."""
        origin, network = " and ".join(dict.fromkeys(model.origin for model in self.models)), self._unchecked_net
        with np.errstate(all="ignore"):
            points = points.astype(self.dtype).astype(np.float64)
            original = np.array([self.run(point) for point in points]).T
            imported, values = self.evaluator.forward(points.T)
            if imported.shape != original.shape:
                raise PropcError(f"the import of {origin} has other outputs than the original")
            gaps = np.abs(imported - original)
            wrong = (gaps > _CLOSE * np.abs(original)) & np.isfinite(original)
            if wrong.any():
                wrong &= gaps > float32_tolerance(network, values)
        if wrong.any():
            gap = gaps[wrong].max()
            raise PropcError(f"the import of {origin} differs from the original by {gap:.3g}, so it is not used")


def _output_order(signature: Signature, model: AnyModel) -> Ints:
    """Where each declared output lies among the model's. Raises unless the declarations fit the model."""
    hidden = [tensor for tensor in signature.outputs if tensor.hidden]
    visible = model.output_sizes[: len(model.output_sizes) - len(hidden)]
    sides = [
        ("input", [tensor.size for tensor in signature.inputs], model.input_sizes),
        ("output", [tensor.size for tensor in signature.outputs if not tensor.hidden], visible),
        *(
            (f"`{t.hidden}`", [t.size], [size])
            for t, size in zip(hidden, model.output_sizes[len(visible) :], strict=True)
        ),
    ]
    for side, declared, actual in sides:
        if sum(declared) != sum(actual) or (len(declared) == len(actual) and declared != actual):
            sizes = [" + ".join(map(str, sizes)) for sizes in (declared, actual)]
            hint = "declare every input and output, in the model's order; a symbolic size counts as 1"
            raise PropcError(
                f"the spec declares {sizes[0]} {side} value(s), but {model.origin} has {sizes[1]}", hint=hint
            )
    is_hidden = np.repeat([bool(t.hidden) for t in signature.outputs], [t.size for t in signature.outputs])
    return np.argsort(np.argsort(is_hidden, kind="stable"))
