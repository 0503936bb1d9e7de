"""A captured module as an ONNX graph to ship, with the module's own inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx

from propc.compiler.binding import Port
from propc.compiler.capture.readings import sample_points
from propc.compiler.evaluation import Evaluator
from propc.compiler.net_export import Interface, export_net
from propc.compiler.onnx_io import Session
from propc.compiler.tolerance import float32_tolerance
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, Floats

if TYPE_CHECKING:
    from propc.compiler.torch_model import TorchModel

RunBatch = Callable[[Sequence[Array]], list[Array]]


def shipped_graph(model: TorchModel, hidden: Sequence[str], run_module: RunBatch) -> onnx.ModelProto:
    """The results of the `hidden` submodules are inner tensors, under the same names."""
    points = sample_points(sum(model.input_sizes)).astype(model.dtype)  # Points by inputs.
    expected = np.array([model.run(point) for point in points])  # Points by outputs.
    with np.errstate(all="ignore"):
        _, values = Evaluator(model.net, np.float64).forward(points.T)
        tolerance = 2 * float32_tolerance(model.net, values).T  # Both sides round.

    own_count = len(model.output_ports) - len(hidden)
    inputs = _named(model.input_ports, "input", taken=hidden)
    outputs = _named(model.output_ports[:own_count], "output", taken=[*hidden, *(port.name for port in inputs)])
    hidden_ports = [Port(name, port.shape) for name, port in zip(hidden, model.output_ports[own_count:], strict=True)]
    inner = _named(hidden_ports, "hidden", taken=())
    has_batch = _takes_batches(model, run_module, points, expected, tolerance)
    interface = Interface(inputs, model.dtype, outputs, model.output_types[:own_count], has_batch, inner)
    proto = export_net(model.net, interface, for_solvers=False)

    session = Session(proto, f"the graph of {model.origin}")
    for point, own, allowed in zip(points, expected, np.broadcast_to(tolerance, expected.shape), strict=True):
        feeds = dict(zip((port.name for port in inputs), _split(point[None], inputs), strict=True))
        found = np.concatenate([output.ravel() for output in session.run(feeds)])
        if _differ(found, own[: len(found)], allowed[: len(found)]):
            hint = "if you have changed the module since, certify it again"
            raise PropcError(f"the graph captured from {model.origin} differs from the module", hint=hint)
    return proto


def _named(ports: Sequence[Port], default: str, taken: Sequence[str]) -> list[Port]:
    """A spec binds to these names just as it did to the module's: none has a `/`, and it ignores a `:0`."""
    named: list[Port] = []
    for place, port in enumerate(ports):
        name = base = port.name or (f"{default}/{place}" if ports[1:] else default)
        used = [*taken, *(other.name for other in named)]
        for number in range(len(used)):
            if name in used:
                name = f"{base}:{number}"
        named.append(Port(name, port.shape))
    return named


def _split(points: Array, ports: Sequence[Port]) -> list[Array]:
    """Flat points as a tensor for each port. Several points go along its first axis."""
    parts = np.split(points, np.cumsum([port.size for port in ports[:-1]], dtype=np.int64), axis=1)
    return [part.reshape(-1, *port.shape[1:]) for part, port in zip(parts, ports, strict=True)]


def _differ(found: Array, expected: Array, tolerance: Floats) -> bool:
    return bool((~(np.abs(found - expected) <= tolerance) & np.isfinite(expected)).any())


def _takes_batches(model: TorchModel, run_module: RunBatch, points: Array, expected: Floats, tolerance: Floats) -> bool:
    """Whether the first axis is one along which the module treats each sample on its own."""
    if not all(port.shape[:1] == (1,) for port in (*model.input_ports, *model.output_ports)):
        return False
    try:
        outputs = run_module(_split(points, model.input_ports))
    except Exception:  # The module's own code may raise anything.
        return False
    if [output.shape for output in outputs] != [(len(points), *port.shape[1:]) for port in model.output_ports]:
        return False
    return not _differ(np.hstack([output.reshape(len(points), -1) for output in outputs]), expected, tolerance)
