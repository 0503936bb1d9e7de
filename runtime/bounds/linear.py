"""The affine nodes of a `Net` in torch: applied to values, and transposed to rows of coefficients."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from propc.compiler import net
from propc.speclang.errors import PropcError

Weights = Mapping[str, Tensor]
Affine = net.Dense | net.Conv | net.Scale | net.Sum | net.Index
PiecewiseLinear = Affine | net.Input | net.Constant | net.Relu | net.Max

_picks = WeakKeyDictionary[net.Index, dict[torch.device, Tensor]]()


def _picks_on(device: torch.device, node: net.Index) -> Tensor:
    by_device = _picks.setdefault(node, {})
    if device not in by_device:
        with torch.inference_mode(False):
            by_device[device] = torch.tensor(node.picks, device=device)
    return by_device[device]


def piecewise_linear(node: net.Node) -> PiecewiseLinear:
    if isinstance(node, net.Function | net.Product):
        what = f"the function `{node.name}`" if isinstance(node, net.Function) else "a product of computed values"
        raise PropcError(f"training has no bounds for {what}", hint="it takes piecewise-linear models")
    return node


def apply(node: Affine, weights: Weights, operands: Sequence[Tensor], *, absolute: bool = False) -> Tensor:
    """The node's value for a batch. With `absolute`, by the sizes of its weights and without its bias."""
    if isinstance(node, net.Sum):
        return reduce(add, operands)
    if isinstance(node, net.Index):
        joined = torch.cat(list(operands), 1) if operands[1:] else operands[0]
        return joined.index_select(1, _picks_on(joined.device, node))
    (values,), weight = operands, weights[node.weight].abs() if absolute else weights[node.weight]
    if isinstance(node, net.Scale):
        return values * weight
    shift = weights[node.bias] if node.bias and not absolute else None
    if isinstance(node, net.Conv):
        images = values.reshape(-1, *node.input_shape)
        return functional.conv2d(images, weight, shift, node.stride, node.padding, node.dilation, node.groups).flatten(
            1
        )
    matrix = weight.T if node.transposed else weight
    rows = values if values.shape[1] == len(matrix) else values.reshape(-1, len(matrix))
    result = rows @ matrix if shift is None else torch.addmm(shift, rows, matrix)
    return result if rows is values else result.reshape(len(values), -1)


def transpose(
    nodes: Sequence[net.Node], node: Affine, weights: Weights, rows: Tensor, *, absolute: bool = False
) -> list[Tensor]:
    """Rows on the node's sources that equal `rows` on the node, but for its bias. The last axis is the elements."""
    if isinstance(node, net.Sum):
        return [rows] * len(node.sources)
    if isinstance(node, net.Index):
        sizes = [nodes[source].size for source in node.sources]
        picks = _picks_on(rows.device, node)
        return list(torch.split(rows.new_zeros(*rows.shape[:-1], sum(sizes)).index_add(-1, picks, rows), sizes, -1))
    weight = weights[node.weight].abs() if absolute else weights[node.weight]
    if isinstance(node, net.Scale):
        return [rows * weight]
    if isinstance(node, net.Conv):
        geometry = zip(node.input_shape[1:], node.padding, node.dilation, weight.shape[2:], node.stride, strict=True)
        unread = [(size + 2 * pad - spread * (k - 1) - 1) % step for size, pad, spread, k, step in geometry]
        images = functional.conv_transpose2d(
            rows.reshape(-1, *node.output_shape),
            weight,
            None,
            node.stride,
            node.padding,
            unread,
            node.groups,
            node.dilation,
        )
        return [images.reshape(*rows.shape[:-1], -1)]
    matrix = weight if node.transposed else weight.T
    if rows.shape[-1] == len(matrix):
        return [rows @ matrix]
    return [(rows.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)]


def bias(node: net.Node, weights: Weights) -> Tensor | None:
    """The node's constant part, for each element."""
    if isinstance(node, net.Constant):
        return weights[node.weight].flatten()
    if not isinstance(node, net.Dense | net.Conv) or not node.bias:
        return None
    own = weights[node.bias]
    if len(own) == node.size:
        return own
    copies = node.size // len(own)
    return own[:, None].expand(-1, copies).flatten() if isinstance(node, net.Conv) else own.repeat(copies)


def evaluate(nodes: Sequence[net.Node], weights: Weights, points: Tensor) -> Tensor:
    """The net's outputs for a batch of flat inputs."""
    values: list[Tensor] = []
    for node in map(piecewise_linear, nodes):
        operands = [values[source] for source in net.sources(node)]
        if isinstance(node, net.Input):
            values.append(points)
        elif isinstance(node, net.Constant):
            values.append(weights[node.weight].flatten().expand(len(points), -1))
        elif isinstance(node, net.Relu):
            values.append(operands[0].relu())
        elif isinstance(node, net.Max):
            values.append(operands[0].unflatten(1, (-1, node.size)).amax(1))
        else:
            values.append(apply(node, weights, operands))
    return values[-1]
