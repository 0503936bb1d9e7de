"""Makes a `Net` of what a builder holds, with no node or weight to spare."""

from collections import Counter
from dataclasses import replace

from propc.compiler import net
from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import Known


def finished(build: Builder, output: int) -> net.Net:
    nodes = net.pruned(build.nodes[: output + 1])
    readers = Counter(source for node in nodes for source in net.sources(node))
    for place, node in enumerate(nodes):
        if isinstance(node, net.Sum) and len(node.sources) == 2:
            for layer, shift in (node.sources, node.sources[::-1]):
                if readers[layer] == 1 and (biased := _with_bias(build, nodes[layer], nodes[shift])):
                    nodes[place] = biased
    nodes = net.pruned(nodes)
    weights = {name: build.weights[name] for node in nodes for name in net.weight_names(node)}
    inexact = {name: error for name, error in build.inexact.items() if name in weights}
    return net.Net(tuple(nodes), weights, build.dtype, inexact)


def _with_bias(build: Builder, layer: net.Node, shift: net.Node) -> net.Node | None:
    """`layer` plus `shift` as one node, if there is such a node."""
    if not isinstance(layer, net.Dense | net.Conv) or layer.bias or not isinstance(shift, net.Constant):
        return None
    values = build.weights[shift.weight]
    if isinstance(layer, net.Conv):
        copies = values.reshape(layer.output_shape[0], -1).T
    else:
        copies = values.reshape(-1, build.weights[layer.weight].shape[0 if layer.transposed else 1])
    if values.shape == copies[0].shape:
        return replace(layer, bias=shift.weight)
    error = build.inexact.get(shift.weight)
    if not (copies == copies[0]).all() or (error and error.magnitude is not None):
        return None
    return replace(layer, bias=build.weight(Known(copies[0], None, error)))
