"""Bounds, the training strategies, checkpoints and `certify_properties`."""

import copy
import warnings
from functools import partial
from itertools import count, pairwise

import lirpa
import numpy as np
import torch
from torch import nn

import propc
from jobs import Job

PEER = f"auto_LiRPA {lirpa.VERSION}"
MARGIN = 1e4  # So that every row pays the hinge.
INPUTS, OUTPUTS, BATCHES = 24, 6, 4
SIZES = INPUTS, 96, 80, 64, OUTPUTS
NETWORK = "-".join(map(str, SIZES))
# A step's passes for the attack, and then for the loss: one at the attack's point, and two for intervals.
PASSES = {"PGD": (9, 1), "MTL-IBP": (9, 3), "CC-IBP": (9, 3), "Exp-IBP": (9, 3), "SABR": (9, 2), "IBP-R": (9, 3)}


def dense(*sizes):
    return nn.Sequential(*[layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())][:-1])


def jobs(scratch, scale, random):
    warnings.filterwarnings("ignore", module="jobs")
    torch.manual_seed(int(random.integers(1 << 31)))
    model, centres = dense(*SIZES), torch.rand(32 * scale, INPUTS)
    lower, upper, y = centres - 0.02, centres + 0.02, propc.Outputs()
    first_wins = propc.And(*(y[0] > y[j] for j in range(1, OUTPUTS)))
    spec = propc.PropertySpec("first_wins", first_wins, map(propc.Box, lower, upper, strict=True))
    rows = (torch.eye(OUTPUTS)[:1] - torch.eye(OUTPUTS)[1:]).expand(len(centres), -1, -1)
    size = f"{len(centres)} boxes, {NETWORK}"
    yield from bounds(scratch, model, spec, size, lower, upper, rows)
    yield from strategies(model, spec, size, lower, upper, rows)
    yield from checkpoints(scratch, scale)
    yield from certification(scale)


def bounds(scratch, model, spec, size, lower, upper, rows):
    def step(loss):
        model.zero_grad()
        loss().backward()

    peer = partial(lirpa.bounded(model, lower[:1]), lower, upper, rows=rows)
    for method in ("IBP", "CROWN-IBP", "CROWN"):
        ours = spec.loss(model, method, batch_size=len(lower), margin=MARGIN, refine_every=0)
        theirs = partial(lambda method: (MARGIN - peer(method)).relu().sum() / len(lower), method)
        yield Job(f"{method} step", size, partial(step, ours), PEER, partial(step, theirs))
    (path := scratch / "boxes.prop").write_text(
        f"data centres\ninput x[{INPUTS}]\noutput y[{OUTPUTS}]\nproperty first_wins for i in range(len(centres)) {{\n"
        "assume abs(x - centres[i]) <= 0.02\nrequire y[0] > y[1:] }"
    )
    lower, upper, rows = (own[: len(own) // 4] for own in (lower, upper, rows))
    family = propc.load(path, data={"centres": ((lower + upper) / 2).numpy()})
    # The peer also optimises the slopes of its inner bounds, so it does more, and its bounds can be tighter.
    theirs = partial(lirpa.bounded(copy.deepcopy(model), lower[:1]), lower, upper, "CROWN-Optimized", rows)
    ours = partial(family.bounds, model, "ALPHA-CROWN")
    yield Job("ALPHA-CROWN bounds", f"{len(lower)} boxes, {NETWORK}", ours, PEER, theirs)


def strategies(model, spec, size, lower, upper, rows):
    """An epoch ends with a bound on every cell, and so does the yardstick's."""
    loader = [(torch.rand(len(lower), INPUTS), torch.rand(len(lower), OUTPUTS)) for _ in range(BATCHES)]

    def plain_epoch(module, optimiser, peer, method, attacks=0, passes=0, samples=1):
        for inputs, targets in loader:
            optimiser.zero_grad()
            for _ in range(samples):
                loss = nn.functional.mse_loss(module(inputs), targets)
                for _ in range(attacks):
                    torch.autograd.grad(module(points := lower.clone().requires_grad_()).sum(), points)
                for _ in range(passes):
                    loss = loss + (MARGIN - module(lower)).relu().mean()
                if peer:
                    loss = loss + (MARGIN - peer(lower, upper, method, rows)).relu().sum() / len(lower)
                loss.backward()
            optimiser.step()
        with torch.no_grad():
            return peer(lower, upper, method, rows) if peer else (module(lower), module(upper))

    for name in ("IBP", "CROWN-IBP", "CROWN", *PASSES, "GLS"):
        # A tiny rate keeps the same neurons unstable on both sides.
        options = {"margin": MARGIN, "lr": 1e-7, "property_batch_size": len(lower), "progress": False}
        wrapper = propc.PropertyModelWrapper(
            copy.deepcopy(model), (INPUTS,), spec, nn.MSELoss(), 1000, training_method=name, **options
        )
        own = copy.deepcopy(model)
        peer = None if name in PASSES else lirpa.bounded(own, lower[:1])
        method, samples = ("CROWN", 2) if name == "GLS" else (name, 1)
        optimiser = torch.optim.Adam(own.parameters(), 1e-7)
        yield Job(
            f"{name} epoch",
            f"{BATCHES} steps of {size}",
            lambda wrapper=wrapper: wrapper.train_model(loader, end_epoch=wrapper.epoch + 1),
            PEER if peer else "its plain torch passes",
            partial(plain_epoch, own, optimiser, peer, method, *PASSES.get(name, (0, 0)), samples),
        )


def square_spec(limit, boxes=1):
    y, edges = propc.Outputs(), np.linspace(-1, 1, boxes + 1)
    strips = [propc.Box([left, -1, -1], [right, 1, 1]) for left, right in pairwise(edges)]
    return propc.PropertySpec("small", propc.And(y[0] <= limit, y[0] >= -limit, y[1] <= limit), strips)


def checkpoints(scratch, scale):
    model, cells = dense(3, 16, 2), 1000 * scale
    model.register_parameter("table", nn.Parameter(torch.randn(250_000 * scale)))  # Weight for the file alone.
    options = {"refinement": True, "max_cells": cells, "split_count": cells, "max_depth": 20, "progress": False}
    wrapper = propc.PropertyModelWrapper(model, (3,), square_spec(-1), nn.MSELoss(), 15, **options)
    wrapper.train_model([(torch.rand(8, 3), torch.rand(8, 2))])
    paths, size = (scratch / f"{k}.npz" for k in count()), f"{scale} MB of weights, {cells} cells"
    yield Job(
        "checkpoint save",
        size,
        lambda: wrapper.save_checkpoint(next(paths)),
        "torch.save of the weights",
        lambda: torch.save(model.state_dict(), next(paths)),
    )
    wrapper.save_checkpoint(ours := next(paths))
    torch.save(model.state_dict(), theirs := next(paths))
    yield Job(
        "checkpoint load",
        size,
        partial(wrapper.load_checkpoint, ours),
        "torch.load of the weights",
        lambda: model.load_state_dict(torch.load(theirs)),
    )


def certification(scale):
    model, boxes = dense(3, 48, 48, 2), 100 * scale
    with torch.no_grad():
        reach = float(model(torch.rand(100_000, 3) * 2 - 1).abs().max())

    def job(name, limit, is_proved=True, **options):
        spec = square_spec(limit, boxes)
        wrapper = propc.PropertyModelWrapper(model, (3,), spec, nn.MSELoss(), 1)

        def call():
            assert wrapper.certify_properties(**options)["certified"] or not is_proved

        return Job(name, f"{boxes} boxes, 3-48-48-2", call, "propc.certify", partial(propc.certify, spec, model))

    yield job("certify_properties", 20 * reach)
    yield job("certify_properties with open cells", 1.2 * reach, is_proved=False)
    yield job("certify_properties with refine", 1.2 * reach, refine=True)
    yield job("certify_properties with complete", 1.2 * reach, complete=True)
