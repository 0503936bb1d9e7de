"""The runs of a property as one network, from all their inputs to all their outputs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Union

import numpy as np
import onnx

from propc.compiler import net
from propc.compiler.binding import Port, element_order
from propc.compiler.carrying import carried_model
from propc.compiler.compiled import CompiledSpec
from propc.compiler.evaluation import Evaluator
from propc.compiler.layers import Layers, fold_layers
from propc.compiler.model import Model
from propc.compiler.onnx_inputs import fed_shapes
from propc.compiler.onnx_io import read_onnx
from propc.compiler.tolerance import float32_tolerance
from propc.speclang.errors import PropcError, did_you_mean
from propc.speclang.files import StrPath
from propc.speclang.frozen import Sealed, frozen_property
from propc.speclang.numbers import Array, Bools, Floats, Ints
from propc.speclang.spec import Signature

if TYPE_CHECKING:
    from torch.nn import Module

    from propc.compiler.torch_model import TorchModel

    AnyModel = Model | TorchModel

ModelSource = Union[StrPath, onnx.ModelProto, "Module"]
ModelSources = ModelSource | Mapping[str, ModelSource]

_CLOSE = 1e-5  # A relative gap that needs no estimate of the rounding error.


class Models(Sealed):
    """The files, graphs or modules that a user gave, matched with the models that a spec names.

    `input_shape` is that of one sample, where the spec's own does not say it.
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
        self._sources = sources
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self._files = {name: ModelFile(source, input_shape) for name, source in sources.items()}
        self._systems: dict[tuple[int, bytes | None], System] = {}
        for prop in spec.properties:
            self.system(prop.signature)

    def carried(self) -> dict[str, ModelSource]:
        """The sources, for a machine that does not have the files."""
        return {
            name: carried_model(source) if isinstance(source, str | os.PathLike) else source
            for name, source in self._sources.items()
        }

    def require_types(self, spec: CompiledSpec) -> None:
        """Raises if the spec names a type of floats that a model does not have."""
        if spec.arithmetic in (None, "real"):
            return
        for system in self._systems.values():
            for run, model in zip(system.signature.runs, system.models, strict=True):
                if model.dtype.__name__ != spec.arithmetic:
                    raise PropcError(
                        f"the spec is about {spec.arithmetic}, but {model.origin} takes {model.dtype.__name__}"
                    )
                others = [found for found in model.output_types if found != spec.arithmetic]
                if run.is_vnnlib_network and others:
                    message = f"the query declares {spec.arithmetic} throughout, but {model.origin} returns {others[0]}"
                    raise PropcError(message, hint="`real` fits any type")

    @property
    def scope(self) -> list[str]:
        """Sentences on what a verdict on these models leaves out."""
        return list(dict.fromkeys(sentence for system in self._systems.values() for sentence in system.scope))

    def system(self, signature: Signature, shared: Ints | None = None) -> System:
        key = (id(signature), None if shared is None else shared.tobytes())  # The system keeps `signature` alive.
        if key not in self._systems:
            models = [self._files[run.model].model(signature.of_run(k)) for k, run in enumerate(signature.runs)]
            self._systems[key] = System(signature, models, shared)
        return self._systems[key]


class ModelFile:
    """One source, read once. Runs that feed it alike get the same model."""

    def __init__(self, source: ModelSource, input_shape: Sequence[int] | None) -> None:
        self._source, self._input_shape = source, input_shape
        self._models: dict[Hashable, AnyModel] = {}

    @cached_property
    def _graph(self) -> tuple[onnx.ModelProto, str]:
        """With the name that messages give it."""
        if isinstance(self._source, onnx.ModelProto):
            return self._source, "the model"
        if isinstance(self._source, str | os.PathLike):
            return read_onnx(self._source), str(self._source)
        raise PropcError(
            f"a model is an ONNX file or graph, or a torch module, and not a {type(self._source).__name__}"
        )

    def model(self, signature: Signature) -> AnyModel:
        """For the signature of one run."""
        hidden = tuple(tensor.hidden for tensor in signature.outputs if tensor.hidden)
        opener: Callable[[], AnyModel]
        if "torch" in sys.modules and isinstance(self._source, sys.modules["torch"].nn.Module):
            from propc.compiler.torch_model import TorchModel, sample_shapes

            candidates = sample_shapes(self._source, signature, self._input_shape)
            key: Hashable = hidden, tuple(candidates), signature.output_size
            opener = partial(TorchModel, self._source, candidates, hidden, signature.output_size)
        else:
            proto, origin = self._graph
            shapes = fed_shapes(proto.graph, signature, self._input_shape, origin)
            key = hidden, tuple(shapes.items())
            opener = partial(Model, proto, origin, hidden, shapes)
        if key not in self._models:
            self._models[key] = opener()
        return self._models[key]


class System(Sealed):
    """With `shared`, input i is read from input `shared[i]`.

    By run, `input_orders` has the place of each of the model's inputs among the run's declared ones, and `feeds` its
    place among all. `orders` has the place of each declared output among the model's.
    """

    def __init__(self, signature: Signature, models: Sequence[AnyModel], shared: Ints | None) -> None:
        self.signature, self.models = signature, tuple(models)
        self.dtype = np.float32 if any(model.dtype == np.float32 for model in models) else np.float64
        runs = [(signature.of_run(run), model) for run, model in enumerate(models)]
        self.input_orders = tuple(_input_order(*run) for run in runs)
        self.orders = tuple(_output_order(*run) for run in runs)
        self.shared = np.arange(signature.input_size) if shared is None else shared.copy()
        by_run = np.split(self.shared, np.cumsum([len(order) for order in self.input_orders[:-1]], dtype=np.int64))
        self.feeds = tuple(inputs[order] for inputs, order in zip(by_run, self.input_orders, strict=True))

    @property
    def scope(self) -> tuple[str, ...]:
        return tuple(model.scope for model in self.models if model.scope)

    @property
    def is_in_model_order(self) -> bool:
        """Whether the spec declares its inputs and its outputs, hidden ones apart, in the models' own order."""
        runs = map(self.signature.of_run, range(len(self.models)))
        visible = [order[~_are_hidden(run)] for order, run in zip(self.orders, runs, strict=True)]
        return all((np.diff(order) > 0).all() for order in (*self.input_orders, *visible))

    @cached_property
    def single_run(self) -> System | None:
        """If there are two runs that use one model alike, the system of one of them."""
        if len(self.models) != 2 or self.models[0] is not self.models[1]:
            return None
        are_alike = all(np.array_equal(first, second) for first, second in (self.input_orders, self.orders))
        return System(self.signature.of_run(0), self.models[:1], None) if are_alike else None

    def run(self, point: Array) -> Floats:
        """The outputs of the user's own models."""
        runs = zip(self.models, self.feeds, self.orders, strict=True)
        return np.concatenate([model.run(point[feed])[order] for model, feed, order in runs])

    @frozen_property
    def nodes(self) -> tuple[net.Node, ...]:
        runs = zip((model.nodes for model in self.models), self.feeds, self.orders, strict=True)
        return net.product(self.signature.input_size, list(runs))

    @frozen_property
    def _unchecked_net(self) -> net.Net:
        nets = [model.net for model in self.models]
        return net.Net(
            self.nodes,
            MappingProxyType(dict(net.product_weights([own.weights for own in nets]))),
            np.float32 if any(own.dtype == np.float32 for own in nets) else np.float64,
            MappingProxyType(dict(net.product_weights([own.inexact for own in nets]))),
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

    def check_import(self, points: Floats) -> Floats:
        """Raise unless the net matches the original at each row of `points`. Returns the original's outputs there."""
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
        return original.T


def _input_order(signature: Signature, model: AnyModel) -> Ints:
    return element_order(
        "input", signature.inputs, model.input_ports, model.origin, signature.runs[0].is_vnnlib_network
    )


def _output_order(signature: Signature, model: AnyModel) -> Ints:
    """Where each declared output lies among the model's, which end in the hidden ones."""
    hidden = [tensor for tensor in signature.outputs if tensor.hidden]
    visible = [tensor for tensor in signature.outputs if not tensor.hidden]
    own_count = len(model.output_ports) - len(hidden)
    by_position = signature.runs[0].is_vnnlib_network
    places = np.argsort(element_order("output", visible, model.output_ports[:own_count], model.origin, by_position))
    for tensor, port in zip(hidden, model.output_ports[own_count:], strict=True):
        element_order(f"`{tensor.hidden}`", [tensor], [Port("", port.shape)], model.origin, by_position)
    is_hidden = _are_hidden(signature)
    order = np.empty(len(is_hidden), np.int64)
    order[~is_hidden] = places
    order[is_hidden] = np.arange(len(places), len(order))
    return order


def _are_hidden(signature: Signature) -> Bools:
    """By declared output."""
    return np.repeat([bool(t.hidden) for t in signature.outputs], [t.size for t in signature.outputs])
