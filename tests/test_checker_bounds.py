"""The checker's bounds against exact values and against runtimes."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from checking import runtime, subjects
from helpers import exact, graph, mlp, random_layers

from propc.compiler import net
from propc.compiler.model import Model
from propc.runtime.checker.curves import ALLOWANCE, CURVES, curve_lines
from propc.runtime.checker.lines import LOWER, NOISE, UPPER
from propc.runtime.checker.network import Nonlinear, lowered
from propc.runtime.checker.steps import Prove, ProveExactly, Split, Tighten
from propc.runtime.checker.walk import Effort, Walk
from propc.speclang.affine import FIRST_OUTPUT, Affine

INPUTS = 4
TRUE_FUNCTIONS = {name: curve.value for name, curve in CURVES.items()} | {
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "floor": np.floor,
    "sign": np.sign,
}
needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="no type is finer than float64")


def convolution(**attributes):
    nodes = [("Concat", "a a a a a a a a", "wide", {"axis": 1}), ("Reshape", "wide image", "i")]
    return [*nodes, ("Conv", "i kernel c", "k", attributes), ("Mul", "k s", "scaled"), ("Flatten", "scaled", "b")]


POSITIVE = [("Abs", "a", "size"), ("Add", "size one", "p")]
# Each goes from `a`, of four elements, to `b`.
MIDDLES = {
    "relu": [("Relu", "a", "r"), ("Gemm", "r w v", "g"), ("Add", "g a", "sum"), ("Relu", "sum", "b")],
    "scaled": [("Relu", "a", "r"), ("Mul", "r s", "m"), ("MatMul", "m w", "g"), ("Div", "g three", "b")],
    "leaky": [("LeakyRelu", "a", "l", {"alpha": 0.3}), ("Clip", "l minus one", "b")],
    "norm": [("Gemm", "a w", "g"), ("BatchNormalization", "g v v v spread", "n"), ("Relu", "n", "b")],
    "conv": convolution(group=2, pads=[1, 1, 1, 1], strides=[2, 1]),
    "dilated": convolution(group=2, dilations=[2, 2], pads=[0, 1, 1, 0]),
    "max": [("Gather", "a picks", "g", {"axis": 1}), ("ReduceMax", "g", "b", {"axes": [2], "keepdims": 0})],
    "product": [("MatMul", "a w", "g"), ("Relu", "g", "r"), ("Mul", "r a", "b")],
    "square": [("Mul", "a a", "b")],
    "cube": [("Pow", "a three", "b")],
    "softmax": [("Softmax", "a", "b")],
    "log softmax": [("LogSoftmax", "a", "b")],
    **{name: [(name.capitalize(), "a", "b")] for name in ("sigmoid", "tanh", "exp", "sin", "cos", "floor", "sign")},
    **{name: [*POSITIVE, (name.capitalize(), "p", "b")] for name in ("log", "sqrt", "reciprocal")},
}
SCALES = {"plain": (0, 0), "uneven": (-4, 1), "tiny": (-24, -17), "subnormal": (-44, -36)}


def tiny_model(kind, scale, random, dtype):
    def draw(*shape):
        return random.normal(size=shape) * 10 ** random.uniform(*SCALES[scale], size=shape)

    weights = {"first": draw(INPUTS, 4), "shift": draw(4), "w": draw(4, 4), "v": draw(4), "kernel": draw(2, 1, 2, 2)}
    weights |= {"c": draw(2), "s": 0.7, "one": 1.0, "minus": -1.0, "three": 3.0, "spread": random.uniform(0.5, 2, 4)}
    weights |= {"image": [1, 2, 4, 4], "picks": [[0, 1, 2], [3, 1, 1]]}
    nodes = [("Gemm", "x first shift", "a"), *MIDDLES[kind]]
    size = Model(graph(nodes, {"x": [1, INPUTS]}, weights, ["b"], dtype=dtype), "m").output_sizes[0]
    weights["last"] = random.normal(size=(size, 2))
    return graph([*nodes, ("MatMul", "b last", "y")], {"x": [1, INPUTS]}, weights, dtype=dtype)


def true_outputs(model, point):
    """In fractions, but for the functions, which are in the finest type at hand."""
    values, weights = [], {name: exact(weight) for name, weight in model.weights.items()}
    for node in model.nodes:
        reads = [values[source] for source in net.sources(node)]
        match node:
            case net.Input() | net.Constant():
                value = exact(point) if isinstance(node, net.Input) else weights[node.weight]
            case net.Dense():
                matrix = weights[node.weight].T if node.transposed else weights[node.weight]
                value = reads[0].reshape(-1, len(matrix)) @ matrix + weights.get(node.bias, 0)
            case net.Conv():
                value = convolved(node, reads[0], weights[node.weight]) + weights[node.bias][:, None, None]
            case net.Index():
                value = np.concatenate(reads)[node.picks]
            case net.Sum():
                value = sum(reads)
            case net.Scale() | net.Product():
                value = reads[0] * (weights[node.weight] if isinstance(node, net.Scale) else reads[1])
            case net.Relu():
                value = np.maximum(reads[0], Fraction(0))
            case net.Max():
                value = reads[0].reshape(-1, node.size).max(axis=0)
            case net.Function(name="power"):
                value = reads[0] ** node.exponent
            case net.Function():
                results = TRUE_FUNCTIONS[node.name](reads[0].astype(float).astype(np.longdouble))
                value = np.array([Fraction(*result.as_integer_ratio()) for result in results])
        values.append(value.ravel())
    return values[-1]


def convolved(node, image, kernel):
    image, result = image.reshape(node.input_shape), np.zeros(node.output_shape, object)
    for channel, row, column, depth, down, across in np.ndindex(*node.output_shape, *kernel.shape[1:]):
        y, x = np.multiply((row, column), node.stride) - node.padding + np.multiply((down, across), node.dilation)
        if 0 <= y < image.shape[1] and 0 <= x < image.shape[2]:
            source = channel // (len(kernel) // node.groups) * kernel.shape[1] + depth
            result[channel, row, column] += kernel[channel, depth, down, across] * image[source, y, x]
    return result


def tightened(walk, lower, upper, effort):
    """For boxes by inputs."""
    ends = np.zeros((3, walk.network.variables, len(lower)))
    ends[LOWER], ends[UPPER] = -np.inf, np.inf
    ends[:NOISE, : lower.shape[1]] = lower.T, upper.T
    with np.errstate(all="ignore"):
        return walk.tightened(ends, effort)


@pytest.mark.parametrize("kind", MIDDLES)
@pytest.mark.parametrize("scale", SCALES)
def test_bounds_enclose_the_exact_values_and_the_runtime(kind, scale):
    random = np.random.default_rng([list(MIDDLES).index(kind), list(SCALES).index(scale)])
    for dtype in (np.float32, np.float64)[: 1 + (kind not in ("conv", "dilated", "leaky"))]:
        model = tiny_model(kind, scale, random, dtype)
        imported, runs = Model(model, "m").net, [runtime(model, optimised) for optimised in (False, True)]
        centres, radii = random.normal(size=(8, INPUTS)), np.repeat([0, 1e-6, 0.03, 1], 2)[:, None]
        lower, upper = centres - radii, centres + radii
        real, rounded = (
            tightened(Walk(lowered(imported), arithmetic), lower, upper, Effort(3, True))[:, -2:]
            for arithmetic in ("real", dtype.__name__)
        )
        assert np.isfinite(rounded[:NOISE, :, :6]).all()
        for box, share in [(box, share) for box in range(8) for share in (random.random(4), random.random(4).round())]:
            point = (lower[box] + share * (upper[box] - lower[box])).clip(lower[box], upper[box])
            for table, outputs in [
                (real, true_outputs(imported, point)),
                *((rounded, run([point])[0]) for run in runs),
            ]:
                assert np.isinf(table[NOISE, :, box]).all() or (
                    (table[LOWER, :, box] <= outputs).all() and (outputs <= table[UPPER, :, box]).all()
                ), (dtype, box)


@pytest.mark.parametrize("kind", MIDDLES)
def test_no_hints_or_cuts_lift_a_floor_above_a_margin(load, kind):
    random = np.random.default_rng(list(MIDDLES).index(kind))
    model, points = tiny_model(kind, "plain", random, np.float32), random.uniform(0.25, 0.5, (150, INPUTS))
    points[:50] = np.where(points[:50] > 0.375, 0.5, 0.25)
    run = runtime(model, True)
    outputs = np.array([run([point])[0] for point in points])
    margin = np.maximum(outputs[:, 0] + points[:, 0], -outputs[:, 1]).min()
    for offset in (1000, round(-margin - 0.001, 6)):
        text = f"require y[0] + x[0] + {offset} >= 0 or {offset} >= y[1]"
        (subject,) = subjects(load(f"input x[4] in [0.25, 0.5]\noutput y[2]\nproperty p {{ {text} }}"), model)
        audit, domains = subject.audit(np.arange(1), "float32"), np.arange(1)
        variables = np.arange(audit.walk.network.variables)
        with np.errstate(all="ignore"):
            for passes in (1, 0, 2, 1):
                audit.apply(Tighten(domains, np.array([passes, 0, passes % 2])))
                picks = random.choice(variables, len(domains))
                lower, upper = audit.ends(domains)[:NOISE, picks, np.arange(len(domains))]
                domains = audit.apply(Split(domains, picks, lower + (upper - lower) * random.uniform(-0.1, 1.1)))
            for size, step in [(0, Prove), (0.01, Prove), (0.3, Prove), (5, Prove), (0.1, ProveExactly)]:
                own = domains[: 1 if step is ProveExactly else None]
                shape = len(variables), len(own)
                slopes = random.integers(0, 256, shape).astype(np.uint8)
                multipliers = size * random.normal(size=shape) * (random.random(shape) < 0.3)
                audit.apply(step(own, 0 * own, random.random((2, len(own))), variables, slopes, variables, multipliers))
        floor = audit.result().item()
        assert 0 <= floor <= margin + offset if offset == 1000 else floor == -np.inf


@pytest.mark.parametrize("kind", ["relu", "leaky", "norm", "conv", "max"])
@pytest.mark.parametrize("distance", [1e-7, 0.01, 0.3])
def test_the_slope_rule_bounds_every_difference(load, kind, distance):
    random = np.random.default_rng(list(MIDDLES).index(kind))
    model, first = tiny_model(kind, "plain", random, np.float32), random.uniform(-1, 1, (200, INPUTS))
    second, run = (first + random.choice([0, distance], first.shape)).clip(-1, 1), runtime(model, True)
    lowest = min(run([b])[0, 0] - run([a])[0, 0] for a, b in zip(first, second, strict=True))
    body = f"runs a, b\nassume 0 <= b.x - a.x <= {distance}\nrequire b.y[0] - a.y[0] >= -1000"
    (subject,) = subjects(load(f"input x[4] in [-1, 1]\noutput y[2]\nproperty p {{ {body} }}"), model)
    audit, domains = subject.audit(np.arange(1), "float32", by_slopes=True), np.arange(1)
    for _ in range(7):
        audit.apply(Tighten(domains, np.array(Effort(2))))
        picks = random.integers(audit.walk.network.variables, size=len(domains))
        middles = audit.ends(domains)[:NOISE, picks, np.arange(len(domains))].mean(axis=0)
        domains = audit.apply(Split(domains, picks, middles * random.integers(2, size=len(domains))))
    none = np.zeros((0, len(domains)))
    audit.apply(Prove(domains, 0 * domains, none, domains[:0], none, domains[:0], none))
    assert 0 < audit.result().item() <= 1000 + lowest


def arguments(dtype, random):
    sizes = np.exp(
        random.uniform(np.log(float(np.finfo(dtype).smallest_subnormal)), 88 if dtype == np.float32 else 460, 8000)
    )
    spans = (random.uniform(-end, end, 8000) for end in (20, 750, 1e5))
    return np.concatenate([sizes, -sizes, *spans, 1 + random.normal(size=2000) * 1e-3]).astype(dtype)


@needs_long_double
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*CURVES, 2, 3, 7, 64])
def test_runtimes_keep_well_within_the_allowance(name, dtype):
    x, power = arguments(dtype, np.random.default_rng(0)), name if isinstance(name, int) else 0
    node = ("Pow", "x p", "y") if power else (name.capitalize(), "x", "y")
    model, tensor = graph([node], {"x": ["n"]}, {"p": float(power)}, dtype=dtype), torch.tensor(x)
    by_torch = (tensor**power if power else getattr(torch, name)(tensor)).numpy()
    step, unit = Nonlinear(len(x), (0,), "power" if power else name, 0, power), float(np.finfo(dtype).eps) / 2
    with np.errstate(all="ignore"):
        true = x.astype(np.longdouble) ** power if power else TRUE_FUNCTIONS[name](x.astype(np.longdouble))
        point = x.astype(np.float64)[:, None]
        low, high = (end[:, 0] for end in curve_lines(step, point, point, unit, 0)[4:])
        counts = np.maximum(-low, high) < (2.0**127 if dtype == np.float32 else 1e200)
        size = np.abs(true) + (not power and CURVES[name].is_bounded) + np.finfo(dtype).tiny / unit
        assert counts.sum() > 5000
        for y in (runtime(model, True)(x), by_torch, true):
            assert ((low <= y) & (y <= high))[counts].all()
            assert (np.abs(y - true) / size)[counts].max() < ALLOWANCE / 4 * unit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("width", [2, 10, 33])
def test_softmax_keeps_within_its_bounds(operator, width, dtype):
    random, model = np.random.default_rng(width), graph([(operator, "x", "y")], {"x": ["n", width]}, dtype=dtype)
    x = random.uniform(-1, 1, (100, width)) * 10 ** random.uniform(-3, 1.6, (100, 1))
    x = (x + random.choice([0, 0, 100, -1e4], (100, 1))).astype(dtype)
    points = x.astype(np.float64)
    table = tightened(Walk(lowered(Model(model, "m").net), dtype.__name__), points, points, Effort(0))[:, -width:]
    assert np.isfinite(table[NOISE]).all()
    for y in (runtime(model, True)(x), getattr(torch.nn, operator)(1)(torch.tensor(x)).numpy()):
        assert (table[LOWER] <= y.T).all() and (table[UPPER] >= y.T).all()


@needs_long_double
@pytest.mark.parametrize("name", [*TRUE_FUNCTIONS, 2, 3, 6])
def test_lines_enclose_each_function(name):
    random, power = np.random.default_rng(1), name if isinstance(name, int) else 0
    sizes = 10 ** np.concatenate([random.uniform(-3, 2, 500), random.uniform(-190, 190, 500), np.full(50, 154.3)])
    lower = (sizes * random.normal(size=len(sizes)))[:, None]
    upper = lower + (sizes * 10 ** random.uniform(-3, 1, len(sizes)))[:, None]
    with np.errstate(all="ignore"):
        step = Nonlinear(len(sizes), (0,), "power" if power else name, 0, power)
        below, above, floor, ceiling, low, high = curve_lines(step, lower, upper, 0, 2.0**-44)
        z = (lower + (upper - lower) * np.linspace(0, 1, 101)).clip(lower, upper).astype(np.longdouble)
        true, counts = z**power if power else TRUE_FUNCTIONS[name](z), np.maximum(-low, high)[:, 0] < 1e200
        holds = (low <= true) & (true <= high) & (below * z + floor <= true) & (true <= above * z + ceiling)
    assert counts.sum() > 400 and holds[counts].all()


def test_a_bend_that_underflows_still_counts():
    lower, upper, z = np.full((1, 1), 1e110), np.full((1, 1), 2e110), np.linspace(1e110, 2e110, 10001)
    with np.errstate(all="ignore"):
        below, _, floor, *_ = curve_lines(Nonlinear(1, (0,), "reciprocal", 0), lower, upper, 0, 2.0**-44)
    assert (below * z + floor <= 1 / z).all()


@pytest.mark.parametrize("passes", [1, 2, 5])
@pytest.mark.parametrize("kind", ["deep", "relu", "scaled", "norm", "max", "product", "tanh", "softmax"])
def test_compiled_chains_agree_with_numpy(kind, passes):
    random = np.random.default_rng(passes)
    deep = mlp(random_layers(passes, [INPUTS, 20, 9, 20, 12, 2], 2))
    model = deep if kind == "deep" else tiny_model(kind, "plain", random, np.float32)
    network = lowered(Model(model, "m").net).with_rows([Affine.variable(FIRST_OUTPUT)])
    centres, radii = random.normal(size=(30, INPUTS)), 10 ** random.uniform(-3, 0, (30, 1))
    plain, fast = Walk(network, "float32"), Walk(network, "float32")
    fast.use_compiled_loops()
    tables = [tightened(walk, centres - radii, centres + radii, Effort(passes, True)) for walk in (plain, fast)]
    np.testing.assert_allclose(tables[0][: NOISE + 1], tables[1][: NOISE + 1], rtol=1e-8, atol=1e-10)
