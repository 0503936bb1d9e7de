"""Back-substitution through the gaps, for eight objectives at once, and the step that improves it."""

from propc.runtime.bounds.kernel.data import DEFAULT, ERROR, LEAST, MOST, RATE, TILE, Generators
from propc.runtime.native.building import compiled
from propc.runtime.native.lanes import Lanes, choose, larger, load, repeat, smaller, store


@compiled
def reset_slopes(gens: Generators, levels: int) -> None:
    for gap in range(gens.level_ends[0], gens.level_ends[levels]):
        store(gens.slopes, gap, 0, gens.relus[gap, DEFAULT])


@compiled
def back_substitute(gens: Generators, levels: int, errors: Lanes) -> Lanes:
    """A lower bound on each lane's objective. Leaves each generator's final coefficient behind."""
    inner, pushes, objective, coefficients = gens.inner, gens.pushes, gens.objective, gens.coefficients
    count, bound = gens.level_ends[levels], 0.0 - errors
    for level in range(levels, -1, -1):
        start, end = gens.level_ends[level - 1] if level else 0, gens.level_ends[level]
        for g in range(start, end, TILE):
            a0, a1 = load(objective, g, 0), load(objective, g + 1, 0)
            a2, a3 = load(objective, g + 2, 0), load(objective, g + 3, 0)
            for later in range(end, count):
                push = load(pushes, later, 0)
                a0 = a0 + repeat(inner, later, g) * push
                a1 = a1 + repeat(inner, later, g + 1) * push
                a2 = a2 + repeat(inner, later, g + 2) * push
                a3 = a3 + repeat(inner, later, g + 3) * push
            # Last first, so that a sum from past the level's end is overwritten.
            store(coefficients, min(g + 3, end - 1), 0, a3)
            store(coefficients, min(g + 2, end - 1), 0, a2)
            store(coefficients, min(g + 1, end - 1), 0, a1)
            store(coefficients, g, 0, a0)
        for g in range(max(start, 1), end):
            coefficient = load(coefficients, g, 0)
            if level:
                # A gap is at most 1, and at least its slope times its ReLU's input.
                push = larger(0.0, coefficient) * load(gens.slopes, g, 0)
                store(pushes, g, 0, push)
                error = larger(0.0 - push, push) * repeat(gens.relus, g, ERROR)
                bound = bound + (smaller(0.0, coefficient) - error)
            else:
                bound = bound - larger(0.0 - coefficient, coefficient)
    return bound + load(coefficients, 0, 0)


@compiled
def improve_slopes(gens: Generators, levels: int, rates: Lanes) -> None:
    """Find the point where each lane's last bound is attained, and move the slopes along their gradient."""
    point, inner, relus = gens.point, gens.inner, gens.relus
    zero = rates * 0.0
    store(point, 0, 0, 1.0)
    for g in range(1, gens.level_ends[0]):
        store(point, g, 0, 1.0 - choose(load(gens.coefficients, g, 0), 2.0, 0.0))
    for level in range(1, levels + 1):
        start, end = gens.level_ends[level - 1], gens.level_ends[level]
        for g in range(start, end, TILE):
            a0 = a1 = a2 = a3 = zero
            g1, g2, g3 = min(g + 1, end - 1), min(g + 2, end - 1), min(g + 3, end - 1)
            for earlier in range(start):
                entries = load(point, earlier, 0)
                a0 = a0 + repeat(inner, g, earlier) * entries
                a1 = a1 + repeat(inner, g1, earlier) * entries
                a2 = a2 + repeat(inner, g2, earlier) * entries
                a3 = a3 + repeat(inner, g3, earlier) * entries
            store(point, g, 0, a0)
            store(point, g1, 0, a1)
            store(point, g2, 0, a2)
            store(point, g3, 0, a3)
        for g in range(start, end):
            inside, slope = load(point, g, 0), load(gens.slopes, g, 0)
            coefficient = load(gens.coefficients, g, 0)
            store(point, g, 0, 1.0 + choose(coefficient, slope * inside - 1.0, 0.0))
            slope = slope + choose(coefficient, rates * inside * repeat(relus, g, RATE), 0.0)
            store(gens.slopes, g, 0, smaller(repeat(relus, g, MOST), larger(repeat(relus, g, LEAST), slope)))
