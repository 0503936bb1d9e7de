"""Lower bounds on a property's margins, from one pass of a torch bound method."""

import torch

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.matrices import region_arrays
from propc.compiler.system import Models
from propc.compiler.torch_head import MarginHead
from propc.runtime.bounds.propagation import Interval, Method, lower_bounds
from propc.speclang.numbers import Floats


def lower_margins(prop: CompiledProperty, models: Models, method: Method) -> Floats:
    """By requirement, for a plain property. A disjunction is bounded by its best branch."""
    if error := emptiness(prop) or unboundedness(prop):
        raise error
    spec = CompiledSpec((prop,), None, ())
    head, regions = MarginHead(Circuit.of(spec)), region_arrays(spec)
    system = models.system(prop.signature, prop.cases[0].region.shared)
    system.layers  # noqa: B018  Folding compares the import with ONNX Runtime.
    weights = {name: torch.tensor(weight) for name, weight in system.net.weights.items()}
    boxes = Interval(torch.tensor(regions["lower"]), torch.tensor(regions["upper"]))
    products = lower_bounds(system.net, weights, boxes, head.on_outputs, head.on_inputs, method)
    return head.from_products(products, None).amin(0).numpy()
