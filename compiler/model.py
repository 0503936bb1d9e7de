"""A user's network: the original in ONNX Runtime, and our import of it, checked against each other."""

import math
from typing import Any

import numpy as np
import onnx

from propc.compiler.layers import Layers, fold_layers
from propc.compiler.onnx_import import import_net
from propc.compiler.onnx_io import Session, read_onnx
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Array, Floats
from propc.speclang.spec import Signature

_FLOAT_TYPES: dict[int, type[np.floating[Any]]] = {
    onnx.TensorProto.FLOAT: np.float32,
    onnx.TensorProto.DOUBLE: np.float64,
}


class Model:
    def __init__(self, source: StrPath | onnx.ModelProto) -> None:
        proto = source if isinstance(source, onnx.ModelProto) else read_onnx(source)
        self.origin = "the model" if proto is source else str(source)
        weights = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in weights]
        types = {value.type.tensor_type.elem_type for value in inputs}
        if len(types) != 1 or not types <= _FLOAT_TYPES.keys():
            raise PropcError(f"{self.origin}: the inputs must be all float32 or all float64")
        self.dtype = _FLOAT_TYPES[types.pop()]
        # A symbolic size, such as the batch's, counts as 1.
        self._shapes = {
            value.name: tuple(max(1, axis.dim_value) for axis in value.type.tensor_type.shape.dim)
            for value in inputs
        }
        self.input_size = sum(map(math.prod, self._shapes.values()))
        if self.input_size > MAX_TENSOR_SIZE:
            raise PropcError(f"{self.origin} has more than the limit of {MAX_TENSOR_SIZE:,} inputs")
        self._session = Session(proto, self.origin)
        self.output_size = len(self.run(np.zeros(self.input_size)))
        self.net = import_net(proto, self._shapes, self.origin)
        if not all(node.size for node in self.net.nodes):
            raise PropcError(f"{self.origin} computes with an empty tensor")
        with np.errstate(all="ignore"):
            self.layers = fold_layers(self.net)
        scales = np.array([[0.1], [1.0], [1.0], [10.0]])
        self.check_import(np.random.default_rng(0).normal(size=(len(scales), self.input_size)) * scales)

    def run(self, point: Array) -> Floats:
        """The original's flat outputs for one flat input, cast to its input type."""
        feeds, start = {}, 0
        for name, shape in self._shapes.items():
            feeds[name] = point[start : (start := start + math.prod(shape))].astype(self.dtype).reshape(shape)
        outputs = self._session.run(feeds)
        if not all(isinstance(output, np.ndarray) and output.dtype.kind in "fiub" for output in outputs):
            raise PropcError(f"{self.origin}: the outputs must be numeric tensors")
        return np.concatenate([output.ravel() for output in outputs], dtype=np.float64)

    def check_fits(self, signature: Signature) -> None:
        declared, actual = (signature.input_size, signature.output_size), (self.input_size, self.output_size)
        if declared != actual:
            sizes = "{} input(s) and {} output(s)"
            raise PropcError(
                f"the spec declares {sizes.format(*declared)}, but {self.origin} has {sizes.format(*actual)}",
                hint="declare all of them, in the model's order; a symbolic size counts as 1",
            )

    def check_import(self, points: Floats) -> None:
        """Raise unless the imported layers match ONNX Runtime at each row of `points`, up to rounding."""
        with np.errstate(all="ignore"):
            points = points.astype(self.dtype).astype(np.float64)
            original = np.array([self.run(point) for point in points]).T
            imported, values = self.layers.forward(points.T)
            if imported.shape != original.shape:
                raise PropcError(f"{self.origin}: the import has other outputs than ONNX Runtime gives")
            wrong = np.abs(imported - original) > _float32_error(self.layers, values)
        if (wrong & np.isfinite(original)).any():
            gap = np.abs(imported - original)[wrong].max()
            raise PropcError(f"{self.origin}: the import differs from ONNX Runtime by {gap:.3g}, so it is not used")


def _float32_error(layers: Layers, values: Floats) -> Floats:
    """A generous estimate of float32's error in each output. Independent errors add in quadrature."""
    variances, end = np.zeros_like(values), layers.input_size
    for layer in layers.layers:
        size = layer.weight_sizes @ np.abs(values[layer.columns]) + layer.bias_sizes[:, None]
        variance = layer.weight**2 @ variances[layer.columns] + (size * 2.0**-23) ** 2
        if end < len(values):
            variances[end : (end := end + len(layer.bias))] = variance
    return np.asarray(64 * np.sqrt(variance) + 1e-30)
