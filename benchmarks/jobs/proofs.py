"""Start-up, and each kind of search with its check. A scale of 10 has ten times the weights or the members."""

import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import lirpa
import numpy as np
import onnxruntime
import torch
from measuring import EXAMPLES, PROPC
from torch import nn

import propc
from jobs import Job

ROBUST = """data points, labels
input x[{shape}]
output y[10]
property p for i in range(len(labels)) {{ assume abs(x - points[i]) <= {radius} require argmax(y) == labels[i] }}"""


def dense(*sizes):
    return nn.Sequential(*[layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())][:-1])


def convolutional(width):
    layers = nn.Conv2d(3, width, 4, 2, 1), nn.ReLU(), nn.Conv2d(width, 2 * width, 4, 2, 1), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, *dense(128 * width, 8 * width, 10))


def exported(module, shape, path):
    torch.onnx.export(module.eval(), (torch.zeros(1, *shape),), path, dynamo=False)
    return path


def expect(outcome, spec, model, **options):
    report = propc.certify(propc.load(spec, **options), model)
    assert report.outcome == outcome, report
    return report


def checked(*inputs, **options):
    assert propc.check(inputs[0], propc.load(inputs[1], **options), inputs[2])


def robustness(name, size, module, shape, count, radius, scratch, random):
    """The points with the widest margins, beside a peer's one pass of CROWN, which checks nothing."""
    points = torch.tensor(random.random((4 * count + 16, *shape), np.float32))
    scores, labels = module(points).detach().sort(descending=True)
    chosen = (scores[:, 0] - scores[:, 1]).argsort()[-count:]
    points, labels, data = (
        points[chosen],
        labels[chosen, 0],
        {key: scratch / f"{key}.npy" for key in ("points", "labels")},
    )
    np.save(data["points"], points), np.save(data["labels"], labels)
    spec, model, proof = scratch / "robust.prop", exported(module, shape, scratch / "robust.onnx"), scratch / "proof"
    spec.write_text(ROBUST.format(shape=", ".join(map(str, shape)), radius=radius))
    words = spec, "--model", model, *(word for key, path in data.items() for word in ("--data", f"{key}={path}"))

    @torch.no_grad()
    def crown():
        bounds, rows = lirpa.bounded(module, points[:1]), torch.eye(10)[labels, None] - torch.eye(10)
        for part, own in zip(points.split(64), rows.split(64), strict=True):
            bounds(part - radius, part + radius, "CROWN", own)

    certify = partial(expect, "certified", spec, model, data=data)
    yield Job(f"certify {name}", size, certify, "auto_LiRPA's CROWN", crown, ("certify", *words))
    certify().save_certificate(proof)
    yield Job(
        f"check {name}",
        size,
        partial(checked, proof, spec, model, data=data),
        "certify",
        certify,
        ("check", proof, *words),
    )


def controller(scale, scratch, random):
    """A limit a little beyond the sampled maximum takes many input splits, and one a little short of it an attack."""
    width = round(48 * scale**0.5)
    module = dense(4, width, width, width, 1)
    model, points = exported(module, (4,), scratch / "net.onnx"), random.uniform(-1.2, 1.2, (100_000, 4)).clip(-1, 1)
    outputs, session = module(torch.tensor(points).float()).detach(), onnxruntime.InferenceSession(model)

    def sample():
        for point in points[:10_000, None].astype(np.float32):
            session.run(None, {session.get_inputs()[0].name: point})

    for name, outcome, shift in (
        ("certify a controller", "certified", 0.05),
        ("find a counterexample", "violated", -0.01),
    ):
        limit, spec = outputs.max() + shift * (outputs.max() - outputs.min()), scratch / "limit.prop"
        spec.write_text(f"input x[4] in [-1, 1]\noutput y\nproperty p {{ require y <= {limit.item()} }}")
        words, call = ("verify", spec, "--network", model), partial(expect, outcome, spec, model)
        yield Job(name, f"{3 * width} neurons", call, "10,000 runs in ONNX Runtime", sample, words)


def jobs(scratch: Path, scale: int, random: np.random.Generator):
    torch.manual_seed(random.integers(1 << 30))
    if scale == 1:
        run = partial(subprocess.run, check=True, capture_output=True)
        imports = partial(run, [sys.executable, "-c", "import onnx, onnxruntime, lark"])
        words = "certify", EXAMPLES / "controller.prop", "--model", EXAMPLES / "controller.onnx"
        yield Job(
            "start up", "the README's example", partial(run, [PROPC, *words]), "the libraries' import", imports, words
        )
    yield from controller(scale, scratch, random)
    width, channels = round(256 * scale**0.5), round(8 * scale**0.5)
    cases = [
        ("a dense classifier", f"{3 * width} neurons", dense(784, width, width, width, 10), (784,), 1, 0.004),
        ("a convolutional classifier", f"{392 * channels} neurons", convolutional(channels), (3, 32, 32), 1, 0.002),
        ("a family", f"{300 * scale} images", dense(784, 64, 64, 10), (784,), 300 * scale, 0.004),
    ]
    for case in cases:
        yield from robustness(*case, scratch, random)
