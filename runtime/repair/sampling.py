"""The inputs on which a repair keeps the original's behaviour, and on which the two are compared."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from propc.compiler import net
from propc.compiler.compiled import CompiledSpec
from propc.compiler.evaluation import Evaluator
from propc.compiler.matrices import region_arrays
from propc.compiler.passes import Simplifier
from propc.compiler.regions import to_region
from propc.runtime.repair.behaviour import Decision, ranking
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, Floats


def products(model: net.Net) -> int:
    """About how much work one sample takes."""
    layers = (node for node in model.nodes if isinstance(node, net.Dense | net.Conv))
    total = sum(
        node.size
        * (weight := model.weights[node.weight]).size
        // weight.shape[isinstance(node, net.Dense) and not node.transposed]
        for node in layers
    )
    return total + 8 * sum(node.size for node in model.nodes)


def region_boxes(specs: Sequence[CompiledSpec], inputs: int) -> Floats:
    """Boxes by lower and upper ends by inputs, in the model's numbers, for every run."""
    parts = [np.stack([arrays["lower"], arrays["upper"]], axis=1) for arrays in map(region_arrays, _singly(specs))]
    return np.concatenate([own for part in parts for own in np.split(part, part.shape[2] // inputs, axis=2)])


def _singly(specs: Sequence[CompiledSpec]) -> list[CompiledSpec]:
    return [CompiledSpec((prop,), spec.arithmetic, spec.models) for spec in specs for prop in spec.properties]


def domain_boxes(specs: Sequence[CompiledSpec], inputs: int) -> tuple[Floats, str]:
    """The declared ranges where they bound every input, and else the regions. Then which of the two."""
    if any(prop.signature.input_size != inputs * len(prop.signature.runs) for s in specs for prop in s.properties):
        raise PropcError(f"the domain must declare the model's {inputs} input value(s)")
    for prop in (prop.statement for spec in specs for prop in spec.properties):
        for box in to_region(prop.ranges, prop.signature, Simplifier()).boxes:
            own = box.for_model(prop.signature)
            if np.isfinite(ends := np.stack([own.lower.nearest, own.upper.nearest])[None, :, :inputs]).all():
                return ends, "the declared input range"
    boxes = region_boxes(specs, inputs)
    if not (len(boxes) and np.isfinite(boxes).all()):
        raise PropcError("the domain is empty or unbounded")
    return boxes, "the regions of the properties"


def sample(boxes: Floats, count: int, random: np.random.Generator) -> Array:
    """A point in each column, uniform in one of the boxes."""
    chosen = random.integers(len(boxes), size=count) if len(boxes) > 1 else [0]
    lower, upper = boxes.astype(np.float32)[chosen].transpose(1, 2, 0)
    return np.asarray(lower + (upper - lower) * random.random((boxes.shape[2], count), np.float32))


@dataclass(frozen=True)
class Changes:
    """How the repaired network differs from the original, on samples. Inputs and outputs are the model's own, flat."""

    samples: int
    source: str
    changed_inputs: Array  # A row for each sample whose decision changed, or without one, the order of its scores.
    changed_in_regions: int  # How many of them lie in a box of some property's region.
    switches: tuple[tuple[int, int, int], ...]  # The earlier choice, the new one and how often, commonest first.
    largest_change: float
    largest_change_output: int
    largest_change_input: Array

    @property
    def changed(self) -> int:
        return len(self.changed_inputs)

    @property
    def agreement(self) -> float:
        return 1 - self.changed / self.samples


def compare(old: net.Net, new: net.Net, points: Array, source: str, decision: Decision, regions: Floats) -> Changes:
    before, after = (Evaluator(model, model.dtype).outputs(points) for model in (old, new))
    first, second = (ranking(outputs, decision)[: None if decision == "none" else 1] for outputs in (before, after))
    is_changed, differences = (first != second).any(axis=0), np.nan_to_num(np.abs(after - before), nan=np.inf)
    changed, is_inside = points[:, is_changed].T, np.zeros(is_changed.sum(), np.bool_)
    for lower, upper in regions:
        is_inside |= ((lower <= changed) & (changed <= upper)).all(axis=1)
    pairs = Counter(zip(first[0, is_changed].tolist(), second[0, is_changed].tolist(), strict=True))
    switches = tuple((*pair, count) for pair, count in pairs.most_common() if decision != "none")
    output, place = np.unravel_index(differences.argmax(), differences.shape)
    largest = float(differences[output, place]), int(output), points[:, place]
    return Changes(points.shape[1], source, changed, int(is_inside.sum()), switches, *largest)
