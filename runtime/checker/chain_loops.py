"""What `Pass` and `_climb` compute, up to the order of sums, on one domain and eight objectives at a time."""

import numpy as np

from propc.runtime.checker.chains import WIDEST, Chain, Scratch
from propc.runtime.checker.lines import ABOVE, CEILING, DEFAULT, FIELDS, FLOOR, LEAST, LOWER, MOST, NOISE, UPPER
from propc.runtime.native import WIDTH
from propc.runtime.native.building import compiled
from propc.runtime.native.lanes import choose, larger, load, repeat, smaller, store
from propc.speclang.numbers import Bools, Floats


@compiled
def bound_layer(
    chain: Chain, top: int, table: Floats, wanted: Bools, rates: Floats, bounds: Floats, own: Scratch
) -> None:
    for domain in range(table.shape[2]):
        count = 0
        for element in range(len(wanted)):
            own.picks[count] = element
            count += wanted[element, domain]
        if count:
            _gather(chain, top, table, domain, own)
        for first in range(0, 2 * count, WIDTH):
            # A lane bounds a picked variable, or its negative. Spare lanes repeat the last.
            for lane in range(WIDTH):
                pick, sign = own.picks[min((first + lane) // 2, count - 1)], 1 - 2 * (lane % 2)
                own.sums[0, lane] = sign * chain.biases[top, pick]
                for e in range(own.starts[top - 1], own.starts[top]):
                    own.on_results[e, lane] = sign * chain.weights[0, (top * WIDEST + pick) * WIDEST + own.elements[e]]
            for e in range(own.starts[top]):
                store(own.slopes, e, 0, own.lines[e, DEFAULT])
            for step in range(len(rates) + 1):
                _pass_back(chain, top, own)
                for lane in range(min(WIDTH, 2 * count - first)):
                    pick = own.picks[(first + lane) // 2]
                    if bounds[lane % 2, pick, domain] < own.sums[1, lane] < np.inf:
                        bounds[lane % 2, pick, domain] = own.sums[1, lane]
                if step < len(rates):
                    _improve_slopes(chain, top, rates[step], own)


@compiled
def _gather(chain: Chain, top: int, table: Floats, domain: int, own: Scratch) -> None:
    """The elements that are not dead, layer by layer, with their lines."""
    size = 0
    for layer in range(top):
        for variable in range(chain.firsts[layer], chain.firsts[layer + 1]):
            for field in range(FIELDS):
                own.lines[size, field] = table[field, variable, domain]
            own.elements[size], is_dead = variable - chain.firsts[layer], True
            for field in range(LEAST, CEILING + 1):
                is_dead &= own.lines[size, field] == 0
            size += not is_dead
        own.starts[layer + 1] = size


@compiled
def _pass_back(chain: Chain, top: int, own: Scratch) -> None:
    """From the biases in the first row of `sums` to the bounds in its second."""
    bound, lines = load(own.sums, 0, 0), own.lines
    for layer in range(top - 1, -1, -1):
        for e in range(own.starts[layer], own.starts[layer + 1]):
            weight = load(own.on_results, e, 0)
            passed = weight * choose(weight, load(own.slopes, e, 0), lines[e, ABOVE])
            store(own.passed, e, 0, passed)
            offset = weight * choose(weight, lines[e, FLOOR], lines[e, CEILING])
            noise = larger(0.0 - passed, passed) * lines[e, NOISE]
            bound = bound + (offset + passed * chain.biases[layer, own.elements[e]] - noise)
        if layer:
            _multiply(chain, layer, layer, layer - 1, own, own.on_results)
    store(own.sums, 1, 0, bound)


@compiled
def _improve_slopes(chain: Chain, top: int, rate: float, own: Scratch) -> None:
    """`passed` becomes the values where each bound is attained. No bound's truth depends on them."""
    lines = own.lines
    for e in range(own.starts[1]):
        store(own.passed, e, 0, 0.0)
    for layer in range(top):
        if layer:
            _multiply(chain, layer, layer - 1, layer, own, own.passed)
        for e in range(own.starts[layer], own.starts[layer + 1]):
            value = load(own.passed, e, 0) + chain.biases[layer, own.elements[e]]
            weight, slope = load(own.on_results, e, 0), load(own.slopes, e, 0)
            below, above = slope * value + lines[e, FLOOR], value * lines[e, ABOVE] + lines[e, CEILING]
            store(own.passed, e, 0, choose(weight, below, above))
            moved = slope + value * (rate / (lines[e, UPPER] - lines[e, LOWER] + 1e-100))
            store(own.slopes, e, 0, choose(weight, smaller(larger(moved, lines[e, LEAST]), lines[e, MOST]), slope))


@compiled
def _multiply(chain: Chain, layer: int, source: int, target: int, own: Scratch, result: Floats) -> None:
    """The layer `target` of `result` from the layer `source` of `passed`, by `layer`'s weights or their transpose."""
    across, along = (1, WIDEST) if source == layer else (WIDEST, 1)
    base, last, elements, weights = layer * WIDEST * WIDEST, own.starts[target + 1] - 1, own.elements, chain.weights
    for e0 in range(own.starts[target], last + 1, 4):
        e1, e2, e3 = min(e0 + 1, last), min(e0 + 2, last), min(e0 + 3, last)
        w0, w1 = base + across * elements[e0], base + across * elements[e1]
        w2, w3 = base + across * elements[e2], base + across * elements[e3]
        a0 = a1 = a2 = a3 = load(own.sums, 2, 0)  # This row stays zero.
        for e in range(own.starts[source], own.starts[source + 1]):
            values, place = load(own.passed, e, 0), along * elements[np.uintp(e)]
            a0 = a0 + repeat(weights, 0, w0 + place) * values
            a1 = a1 + repeat(weights, 0, w1 + place) * values
            a2 = a2 + repeat(weights, 0, w2 + place) * values
            a3 = a3 + repeat(weights, 0, w3 + place) * values
        store(result, e0, 0, a0)
        store(result, e1, 0, a1)
        store(result, e2, 0, a2)
        store(result, e3, 0, a3)
