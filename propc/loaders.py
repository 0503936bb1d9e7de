"""ONNX networks and VNN-LIB queries as objects to train with."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from propc.api import load
from propc.compiler.carrying import files_with_weights
from propc.compiler.model import Model
from propc.compiler.onnx_io import opset_of, read_onnx
from propc.compiler.system import System
from propc.properties import PropertySpec
from propc.speclang.arguments import checks_arguments
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, read_bytes
from propc.speclang.vnnlib_cases import OutputSemantics

_OLDEST_OPSET = 13  # That onnx2torch has converters for throughout.
_RANDOM_POINTS, _MOST_BOXES = 128, 1024


@checks_arguments()
def load_vnnlib_property(
    path: StrPath, *, input_shape: Sequence[int] | None = None, output_semantics: OutputSemantics = "unsafe"
) -> PropertySpec:
    query = load(path, output_semantics=output_semantics)
    spec = PropertySpec.of(query.compiled, input_shape)
    spec.files = query.files
    return spec


@checks_arguments()
def load_vnnlib_problem(
    onnx_path: StrPath,
    vnnlib_path: StrPath,
    *,
    input_shape: Sequence[int] | None = None,
    output_semantics: OutputSemantics = "unsafe",
    expected_sha256: Mapping[str, str] | None = None,
) -> tuple[nn.Module, PropertySpec, dict[str, Any]]:
    """A trainable module from batches of `input_shape` to flat outputs, the property, and their provenance."""
    paths = {"model": onnx_path, "specification": vnnlib_path}
    hashes = {key: sha256(path) for key, path in paths.items()}
    for key, expected in (expected_sha256 or {}).items():
        if key not in paths:
            raise PropcError(f"`expected_sha256` takes `model` and `specification`, not `{key}`")
        if hashes[key] != expected.lower():
            raise PropcError(f"{paths[key]} has the SHA-256 {hashes[key]}, not {expected}")
    original = Model(read_onnx(onnx_path), str(onnx_path))
    if len(original.input_sizes) != 1 or len(original.output_sizes) != 1:
        raise PropcError(f"{onnx_path} must have one input and one output")
    (shape,) = original.input_shapes.values()
    own = shape[1:] if shape[1:] and shape[0] == 1 else shape
    spec = load_vnnlib_property(vnnlib_path, input_shape=input_shape, output_semantics=output_semantics)
    System(spec.compiled_for(onnx_path).properties[0].signature, [original], None)
    spec = PropertySpec.of(spec.compiled_for(onnx_path), input_shape or own)
    spec.files = frozenset(files_with_weights(paths))
    module = _checked(_trainable(original), original, spec)
    provenance = {key: str(path) for key, path in paths.items()} | {"sha256": hashes}
    return module, spec, provenance | {"input_shape": spec.domains[0].shape, "output_semantics": output_semantics}


def sha256(path: StrPath) -> str:
    """Of the file as it is stored."""
    return hashlib.sha256(read_bytes(path, unpack=False)).hexdigest()


class ConvertedModel(nn.Module):
    """A graph that is fixed to one sample, or has no batch axis, is mapped over the batch."""

    def __init__(self, graph: nn.Module, shape: tuple[int, ...], takes_batches: bool) -> None:
        super().__init__()
        self.graph, self.shape, self.takes_batches = graph, shape, takes_batches

    def forward(self, inputs: Tensor) -> Tensor:
        if self.takes_batches:
            outputs: Tensor = self.graph(inputs.reshape(-1, *self.shape[1:]))
        else:
            outputs = torch.stack([self.graph(sample.reshape(self.shape)) for sample in inputs])
        return outputs.reshape(len(inputs), -1)


def _trainable(original: Model) -> torch.fx.GraphModule:
    from onnx2torch import convert
    from onnx2torch.node_converters import OnnxBinaryMathOperation, OnnxConstant, OnnxMatMul
    from onnx2torch.node_converters.gemm import OnnxGemm

    proto = original.proto
    try:
        if opset_of(proto, _OLDEST_OPSET) < _OLDEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
        graph: torch.fx.GraphModule = convert(proto)
    except Exception as error:  # The converter's errors share no base class.
        raise PropcError(f"onnx2torch cannot convert {original.origin}: {error}") from error

    def module_of(node: torch.fx.Node) -> nn.Module | None:
        return graph.get_submodule(str(node.target)) if node.op == "call_module" else None

    def is_layer(node: torch.fx.Node) -> bool:
        return isinstance(module_of(node), OnnxMatMul | OnnxGemm | nn.Linear | nn.modules.conv._ConvNd)

    def is_bias(node: torch.fx.Node) -> bool:
        own = module_of(node)
        return (
            isinstance(own, OnnxBinaryMathOperation)
            and own.math_op_function is torch.add
            and any(map(is_layer, node.all_input_nodes))
        )

    # onnx2torch keeps a MatMul's weight and its bias as buffers, which do not train. Normalisation stays fixed.
    for node in graph.graph.nodes:
        is_stored = node.op == "get_attr" or isinstance(module_of(node), OnnxConstant)
        if is_stored and any(is_layer(user) or is_bias(user) for user in node.users):
            path, _, name = (str(node.target) + ("" if node.op == "get_attr" else ".value")).rpartition(".")
            owner = graph.get_submodule(path)
            if not isinstance(weight := getattr(owner, name), nn.Parameter) and weight.is_floating_point():
                delattr(owner, name)
                setattr(owner, name, nn.Parameter(weight.clone()))
    return graph


def _checked(graph: nn.Module, original: Model, spec: PropertySpec) -> nn.Module:
    """The module, once it matches ONNX Runtime on each box's corners, middle and random points."""
    random, (shape,) = np.random.default_rng(0), original.input_shapes.values()
    shares = np.concatenate(
        [np.tile([[0.0], [1.0], [0.5]], original.input_sizes), random.random((_RANDOM_POINTS, *original.input_sizes))]
    )
    boxes = spec.domains[:: -(-len(spec.domains) // _MOST_BOXES)]
    points = np.concatenate([box.lower.ravel() + shares * (box.upper - box.lower).ravel() for box in boxes]).astype(
        original.dtype
    )
    expected, problem = np.array([original.run(point) for point in points]), "its outputs differ"
    for takes_batches in (True, False) if shape[1:] and shape[0] == 1 else (False,):
        module = ConvertedModel(graph, shape, takes_batches).eval()
        try:
            with torch.no_grad():
                found = module(torch.from_numpy(points)).numpy()
        except (IndexError, RuntimeError, ValueError) as error:
            problem = str(error)
        else:
            if found.shape == expected.shape and np.allclose(found, expected, rtol=1e-4, atol=1e-5):
                return module
    raise PropcError(f"the torch conversion of {original.origin} does not match ONNX Runtime: {problem}")
