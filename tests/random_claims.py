"""Random models and specs whose threshold a sampled point breaks by a hair. None may be certified.

The oracles share nothing with propc: ONNX Runtime, ONNX's reference evaluator in float64, the module itself, and
fractions. The attack and the judge's replay are off, since either would hide an unsound bound.
"""

import copy
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnxruntime
import torch
from helpers import graph
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn.utils import parametrizations

import propc

SIZES = {"speed": 1, "state": 3}  # The models' inputs, in their own order.
WIDTH = 4
SAMPLES = 24


class RandomGraph:
    """Each tensor is a row of `WIDTH` values."""

    def __init__(self, random):
        self.random, self.nodes, self.weights = random, [], {}
        self.tensors = [self.add("Concat", *SIZES, axis=1)]
        layers = [self.dense, self.dense, self.unary, self.unary, self.binary, self.with_constant, self.window]
        for _ in range(random.integers(1, 7)):
            self.tensors.append(self.choose(layers)(self.choose(self.tensors[-2:])))
        self.nodes.append(("Identity", self.tensors[-1], "y"))

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def add(self, operator, *operands, **attributes):
        self.nodes.append((operator, " ".join(operands), name := f"t{len(self.nodes)}", attributes))
        return name

    def stored(self, values):
        array = np.asarray(values)
        self.weights[name := f"w{len(self.weights)}"] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def normal(self, *shape):
        return self.stored(self.random.normal(size=shape) * 10 ** self.random.uniform(-0.7, 0.3))

    def constant(self, rows):
        """Stored, or computed from stored ones."""
        kind = self.random.integers(8)
        if kind == 0:
            return self.add("MatMul", self.normal(rows, 3), self.normal(3, WIDTH))
        if kind == 1:  # A sum that cancels.
            terms = self.random.normal(size=(6, rows, WIDTH))
            large = np.float32(10 ** self.random.uniform(1, 7))
            terms[self.random.choice(6, 2, replace=False)] = [[[large]], [[-large]]]
            return self.add("ReduceSum", self.stored(terms), self.stored([0]), keepdims=0)
        if kind == 2:
            return self.add(self.choose(["Exp", "Tanh", "Sin", "Softplus", "Softmax", "Abs"]), self.constant(rows))
        if kind == 3:
            return self.add(self.choose(["Add", "Sub", "Mul", "Max"]), self.constant(rows), self.normal(1, WIDTH))
        return self.normal(rows, WIDTH)

    def dense(self, value):
        if self.random.random() < 0.5:
            return self.add("MatMul", value, self.constant(WIDTH))
        return self.add("Gemm", value, self.constant(WIDTH), self.constant(1), alpha=self.choose([1.0, 0.25]))

    def unary(self, value):
        names = ["Relu", "Relu", "Relu", "Abs", "Tanh", "Sigmoid", "Sin", "Cos", "Softmax", "Neg", "Sign", "Floor"]
        return self.add(self.choose(names), value)

    def binary(self, value):
        return self.add(self.choose(["Add", "Sub", "Mul", "Max", "Min"]), value, self.choose(self.tensors))

    def with_constant(self, value):
        if self.random.random() < 0.25:
            return self.add("Div", value, self.add("Exp", self.normal(1, WIDTH)))
        return self.add(self.choose(["Add", "Sub", "Mul", "Max", "Min"]), value, self.constant(1))

    def window(self, value):
        image = self.add("Reshape", value, self.stored([1, 1, WIDTH]))
        if self.random.random() < 0.5:
            result = self.add("Conv", image, self.normal(1, 1, 3), pads=[1, 1])
        else:
            result = self.add("AveragePool", image, kernel_shape=[3], pads=[1, 1], count_include_pad=1)
        return self.add("Reshape", result, self.stored([1, WIDTH]))

    def built(self, dtype):
        inputs = {name: ["batch", size] for name, size in SIZES.items()}
        return graph(self.nodes, inputs, self.weights, dtype=dtype)


def onnx_case(random, is_real):
    """The model, and a function from its inputs to its outputs."""
    drawn = RandomGraph(random)
    model, dtype = drawn.built(np.float32), np.float64 if is_real else np.float32
    if is_real:
        session = ReferenceEvaluator(drawn.built(np.float64))
    else:
        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = drawn.choose([levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL])
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(point):
        parts = np.split(point.astype(dtype)[None], [1], axis=1)
        return session.run(None, dict(zip(SIZES, parts, strict=True)))[0].ravel()

    return model, run


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.randn(WIDTH, 2)), nn.Parameter(torch.randn(2, WIDTH))

    def forward(self, x):
        return x @ (self.left @ self.right)


class Residual(nn.Sequential):
    def forward(self, x):
        return x - 0.3 * super().forward(x)


class Controller(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, speed, state):
        return self.body(torch.cat([speed, state], dim=1))


def _batch_norm():
    layer = nn.BatchNorm1d(WIDTH)
    layer.running_mean.normal_(), layer.running_var.uniform_(0.2, 3)
    return layer


def module_case(random, is_real):
    linear = partial(nn.Linear, WIDTH, WIDTH)
    layers = [linear, linear, nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.Hardtanh, LowRank, _batch_norm]
    layers += [
        lambda: Residual(linear(), nn.ReLU()),
        lambda: parametrizations.weight_norm(linear()),
        lambda: nn.DataParallel(linear()),
    ]
    with torch.random.fork_rng():
        torch.manual_seed(int(random.integers(1 << 30)))
        body = nn.Sequential(*(layers[k]() for k in random.integers(len(layers), size=random.integers(1, 6))))
    if random.random() < 0.3:
        body[random.integers(len(body))].register_forward_hook(lambda _, __, result: 1.5 * result + 0.25)
    module = Controller(body).eval()
    oracle, dtype = (copy.deepcopy(module).double(), torch.float64) if is_real else (module, torch.float32)

    @torch.no_grad()
    def run(point):
        return oracle(*torch.tensor(point, dtype=dtype)[None].split(list(SIZES.values()), dim=1)).numpy().ravel()

    return module, run


def exactly(value):
    """A float, or a sum of products of floats, as a decimal."""
    fraction = Fraction(value)
    places = fraction.denominator.bit_length() - 1
    return f"{Decimal(f'{fraction.numerator * 5**places}e-{places}'):f}"


def listed(values):
    return f"[{', '.join(map(exactly, values.tolist()))}]"


@dataclass
class RandomSpec:
    """A claim that a weighted sum stays under a threshold, in a region that holds `points`."""

    random: np.random.Generator

    def __post_init__(self):
        random = self.random
        radii = 10 ** random.uniform(-7, 0) * (random.random(WIDTH) < 0.7)
        self.lower, self.upper = (np.float32(random.normal(size=WIDTH) + np.outer([-1, 1], radii))).astype(float)
        shares = np.where(random.random((SAMPLES, 1)) < 0.6, random.integers(2, size=(SAMPLES, WIDTH)), random.random())
        self.points = (
            np.float32(self.lower + shares * (self.upper - self.lower)).astype(float).clip(self.lower, self.upper)
        )
        self.weights = random.integers(-2, 3, size=2 * WIDTH) * (random.random(2 * WIDTH) < 0.5)  # Outputs, inputs.
        self.weights[random.integers(WIDTH)] = random.choice([-1, 1])
        self.region, self.logic, self.order = random.integers(5), random.integers(4), random.permutation(list(SIZES))

    def total(self, point, outputs):
        return sum(
            int(w) * Fraction(v) for w, v in zip(self.weights, [*outputs.tolist(), *point.tolist()], strict=True)
        )

    def text(self, point, comparison, is_real):
        """`point` is in the region."""
        box = f"{listed(self.lower)} <= x <= {listed(self.upper)}"
        elsewhere = f"x == {listed(point)}"
        family, assumed = [
            ("", box),
            ("", f"({box}) or ({listed(self.lower)} <= x <= {listed(self.lower)})"),
            ("", f"{box} and x[0] + x[1] <= {exactly(Fraction(point[0]) + Fraction(point[1]))}"),
            ("for i in range(9)", f"{box} and speed <= {exactly(point[0])} + i"),
            ("", f"{box} and not (x[2] > {exactly(point[2])} and x[3] > {exactly(point[3])}) or {elsewhere}"),
        ][self.region]
        required = [
            comparison,
            f"{comparison} or y[0] > 1e20",
            f"y[1] < 1e20 and {comparison}",
            f"speed >= {exactly(self.lower[0])} implies {comparison}",
        ][self.logic]
        lines = ["arithmetic real"] if is_real else []
        lines += [f"input {name}" + ("[3]" if name == "state" else "") for name in self.order]
        lines += [f"output y[{WIDTH}]", "let x = [speed, state[0], state[1], state[2]]"]
        lines += [f"let total = {self.weights[:WIDTH].tolist()} @ y + {self.weights[WIDTH:].tolist()} @ x"]
        return "\n".join([*lines, f"property p {family} {{", f"assume {assumed}", f"require {required}", "}"])


class Trial(NamedTuple):
    is_false_verdict: bool
    is_control_certified: bool  # The same claim with room to spare. It shows that the bounds were within reach.
    text: str


def trial(seed, folder, timeout):
    random = np.random.default_rng(seed)
    is_real = random.random() < 0.25
    model, run = (module_case if seed % 4 == 3 else onnx_case)(random, is_real)
    drawn = RandomSpec(random)
    with np.errstate(all="ignore"):
        runs = [(point, outputs) for point in drawn.points if np.isfinite(outputs := run(point)).all()]
    if not runs:
        return Trial(False, False, "")
    point, outputs = max(runs, key=lambda pair: drawn.total(*pair))
    highest, scale = drawn.total(point, outputs), Fraction(1 + np.abs(outputs).max().item())
    # Float64 stands in for the reals, so there the hair must be thicker than its own error.
    hair = scale / 2**22 if is_real else scale / 2**60

    def certify(comparison):
        (path := Path(folder) / "spec.prop").write_text(text := drawn.text(point, comparison, is_real))
        with mock.patch("propc.runtime.verdicts.judge.suspects", return_value=()):
            return propc.certify(path, model, attack=False, timeout=timeout), text

    is_strict = not is_real and random.random() < 0.5
    report, text = certify(f"total < {exactly(highest)}" if is_strict else f"total <= {exactly(highest - hair)}")
    control, _ = certify(f"total <= {exactly(highest + scale / 16)}")
    is_false = any(prop.outcome == "certified" for prop in report.properties)
    return Trial(is_false, control.certified, text)
