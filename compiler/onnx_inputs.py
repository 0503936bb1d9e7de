"""Decides which inputs of an ONNX graph are fed, and in what shapes, from what a spec declares.

A symbolic axis takes its size from the spec. An input that has an initializer is fed only if the spec declares it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from propc.compiler.binding import Port, Shape, declared_ports, have_same_layout, namesakes
from propc.speclang.errors import PropcError
from propc.speclang.spec import Signature, initialized_input


class GraphInput(NamedTuple):
    name: str
    axes: tuple[int | str, ...] | None  # A symbolic axis is its name. None if not even the rank is given.
    has_default: bool

    @property
    def least_shape(self) -> Shape:
        return tuple(axis if isinstance(axis, int) else 1 for axis in self.axes or ())

    @property
    def least_size(self) -> int:
        return math.prod(self.least_shape)

    def shape_for(self, declared: Shape) -> Shape | None:
        """Its shape if it holds as many elements as `declared`. None if it cannot, or could in several ways."""
        if self.axes is None:
            return declared
        share, rest = divmod(math.prod(declared), self.least_size)
        symbolic = [place for place, axis in enumerate(self.axes) if isinstance(axis, str)]
        if rest or share == 1:
            return None if rest else self.least_shape
        # A lone first axis that the spec leaves out is the batch's.
        for shape in (declared, (1, *declared)):
            pairs = zip(self.axes, shape, strict=False)
            if len(shape) == len(self.axes) and all(isinstance(axis, str) or axis == size for axis, size in pairs):
                return shape
        growing = [place for place in symbolic if place > 0] or symbolic
        if len(growing) != 1:
            return None
        return tuple(share if place in growing else size for place, size in enumerate(self.least_shape))


def graph_inputs(graph: onnx.GraphProto) -> list[GraphInput]:
    stored = {tensor.name for tensor in graph.initializer}
    return [GraphInput(value.name, _axes(value), value.name in stored) for value in graph.input]


def _axes(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"axis {place} of {value.name}"
        for place, axis in enumerate(tensor.shape.dim)
    )


def default_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    """Where there is no spec: each symbolic size is 1, and initializers stay."""
    return {value.name: value.least_shape for value in graph_inputs(graph) if not value.has_default}


def fed_shapes(
    graph: onnx.GraphProto, signature: Signature, input_shape: Sequence[int] | None, origin: str
) -> dict[str, Shape]:
    """By name, in the graph's order. `signature` is that of one run. Sizes that do not fit are left to the binding."""
    fed = _fed_inputs(graph_inputs(graph), signature, origin)
    names = [value.name for value in fed]
    sizes = [value.least_size for value in fed]
    shapes = {value.name: value.least_shape for value in fed}
    if input_shape is not None and len(fed) == 1:
        wanted = {0: tuple(input_shape)}
    elif signature.input_size == sum(sizes) and all(value.axes is not None for value in fed):
        wanted = {}  # No axis has room to grow.
    else:
        wanted = _declared_shapes(declared_ports(signature.inputs, names, sizes), names)
    for place, shape in wanted.items():
        value = fed[place]
        symbolic = [axis for axis in value.axes or () if isinstance(axis, str)]
        found = value.shape_for(shape)
        if found is None and len(symbolic) > 1 and not math.prod(shape) % value.least_size:
            message = f"the spec does not settle the symbolic axes {', '.join(symbolic)} of `{value.name}` in {origin}"
            raise PropcError(message, hint="declare the input with all of its axes")
        shapes[value.name] = value.least_shape if found is None else found
    if input_shape is not None and len(fed) == 1:
        _require_fit(tuple(input_shape), Port(names[0], shapes[names[0]]), origin)
    return shapes


def _require_fit(input_shape: Shape, port: Port, origin: str) -> None:
    sample = Port("", input_shape)
    if port.size not in (sample.size, sample.size * math.prod(port.shape[:1])) or not have_same_layout(sample, port):
        raise PropcError(f"`input_shape` is {list(input_shape)}, but {origin} has {port}")


def _declared_shapes(declared: Sequence[Port], names: Sequence[str]) -> dict[int, Shape]:
    """By place among the model's `names`: the shape that the spec gives that input, as far as it can be told."""
    named = namesakes(declared, names) if len(names) > 1 else {}
    shapes = {place: declared[own].shape for place, own in named.items()}
    ours = [port for own, port in enumerate(declared) if own not in named.values()]
    theirs = [place for place in range(len(names)) if place not in named]
    if len(ours) == len(theirs):
        shapes |= {place: port.shape for place, port in zip(theirs, ours, strict=True)}
    elif len(theirs) == 1 and ours:
        shapes[theirs[0]] = (sum(port.size for port in ours),)
    return shapes


def _fed_inputs(inputs: Sequence[GraphInput], signature: Signature, origin: str) -> list[GraphInput]:
    places = (initialized_input(tensor.hidden) for tensor in signature.outputs if tensor.hidden)
    kept = [place for place in places if place is not None]
    for place in kept:
        if not (place < len(inputs) and inputs[place].has_default):
            raise PropcError(f"input {place + 1} of the query is `initialized`, but {origin} has no initializer for it")
    inputs = [value for place, value in enumerate(inputs) if place not in kept]
    free = [value for value in inputs if not value.has_default]
    if len(free) == len(inputs):
        return free
    names = [value.name for value in inputs]
    sizes = [value.least_size for value in inputs]
    declared = declared_ports(signature.inputs, names, sizes)
    named = namesakes(declared, names)
    names_a_default = any(inputs[k].has_default and declared[own].size == sizes[k] for k, own in named.items())
    if not names_a_default and signature.input_size == sum(value.least_size for value in free):
        return free
    is_one_each = [port.size for port in declared] == sizes
    if is_one_each or (len(declared) == len(inputs) and signature.runs[0].is_vnnlib_network):
        return inputs
    return [value for place, value in enumerate(inputs) if place in named or not value.has_default]


def symbolic_sizes(graph: onnx.GraphProto, shapes: dict[str, Shape], origin: str) -> dict[str, int]:
    """The size that `shapes` give each symbolic axis. Raises if one gets two."""
    sizes: dict[str, int] = {}
    for value in graph_inputs(graph):
        if value.name not in shapes:
            continue
        shape = shapes[value.name]
        axes = [f"axis {place} of {value.name}" for place in range(len(shape))] if value.axes is None else value.axes
        for axis, size in zip(axes, shape, strict=True):
            if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                raise PropcError(f"the spec gives the axis `{axis}` of {origin} the sizes {sizes[axis]} and {size}")
    return sizes
