"""`spec.loss` in loops that users write."""

import copy
import socket

import numpy as np
import pytest
import torch
from helpers import EXAMPLES
from modules import dense
from torch import nn
from torch.utils.data import DataLoader

import propc

CONTROLLER = EXAMPLES / "controller.prop"


def fit(model, penalty, task, steps, weight=5.0):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (task() + weight * penalty()).backward()
        optimizer.step()
        scheduler.step()
    return task().item()


def test_every_source_of_a_spec_gives_the_same_loss(tmp_path):
    spec, y, model = propc.load(CONTROLLER), propc.Outputs(), dense(2, 8, 2)
    built = propc.PropertySpec(
        "p", propc.And(*(c for i in (0, 1) for c in (y[i] >= -0.1, y[i] <= 0.1))), propc.Box([-1, -1], [1, 1])
    )
    stored = [propc.load(spec.save(tmp_path / f"spec.{suffix}")[0]) for suffix in ("onnx", "vnnlib")]
    losses = [each.loss(model)().item() for each in (spec, built, *stored)]
    assert losses[0] > 0 and losses == pytest.approx([losses[0]] * 4)


def test_the_penalty_follows_the_models_type_and_copies():
    model = nn.Sequential(dense(2, 8, 2), nn.BatchNorm1d(2))
    model.penalty = propc.load(CONTROLLER).loss(model)
    single = model.penalty()
    with torch.autocast("cpu", torch.bfloat16):
        assert model.penalty() == single
    twin = copy.deepcopy(model)
    model.double()
    assert model.penalty().dtype == torch.float64 and model.penalty().item() == pytest.approx(single.item(), rel=1e-5)
    twin.penalty().backward()
    assert twin[1].weight.grad is not None and model[1].weight.grad is None and model[1].num_batches_tracked == 0


def test_the_target_margin_is_in_the_models_units(load):
    spec, model = (
        load("input x in [0, 1]\noutput y normalized(100, 1000)\nproperty p { require y >= 100 }"),
        nn.Linear(1, 1),
    )
    model.weight.data.zero_(), model.bias.data.fill_(0.04)
    assert spec.loss(model, margin=0.1)().item() == pytest.approx(0.06)


@pytest.mark.parametrize("method", ["IBP", "CROWN-IBP", "CROWN"])
def test_a_zero_hinge_means_that_the_spec_holds(method):
    torch.manual_seed(0)
    spec, model, states = propc.load(CONTROLLER), dense(2, 16, 16, 2), torch.rand(64, 2) * 2 - 1
    penalty = spec.loss(model, method, margin=0.01)
    fit(model, penalty, lambda: (model(states) + 0.05 * states).square().mean(), 200)
    assert penalty() == 0 and penalty.minimum_lower_bound() > 0 and propc.certify(spec, model, attack=False).certified
    resumed = spec.loss(model, method)
    resumed.load_state_dict(penalty.state_dict())
    assert resumed.cells == penalty.cells


def test_monotonicity_is_trained_without_flattening_the_model():
    torch.manual_seed(0)
    spec, model, x = (
        propc.load(EXAMPLES / "two_models.prop", properties="monotone"),
        dense(4, 16, 1),
        torch.rand(512, 4),
    )
    target = (x[:, 0] - 0.4).abs() + 2 * (x[:, 1] - x[:, 2]).abs()

    def task():
        return (model(x)[:, 0] - target).square().mean()

    fit(model, lambda: 0, task, 800)
    assert propc.certify(spec, model).outcome == "violated"
    assert fit(model, spec.loss(model, margin=5e-4), task, 600, weight=1) < target.var() / 4
    assert propc.certify(spec, model, timeout=30).certified


def test_a_coupled_region_does_not_constrain_its_bounding_box(load):
    torch.manual_seed(0)
    spec = load("input x[2] in [0, 1]\noutput y\nproperty p { assume x[0] <= x[1] require y <= 0.05 }")
    model, x = dense(2, 16, 1), torch.rand(256, 2)
    loss = fit(model, spec.loss(model), lambda: (model(x)[:, 0] - x[:, 0] + x[:, 1]).square().mean(), 500, weight=1)
    assert loss < 0.005 and model(torch.tensor([1.0, 0.0])) > 0.7 and propc.certify(spec, model).certified


def test_robustness_on_a_data_set_uses_each_members_own_rows(load):
    torch.manual_seed(0)
    points, labels = np.array([[0.1, 0.1], [0.9, 0.2], [0.5, 0.9], [0.1, 0.7]]), np.array([2, 0, 1, 2])
    text = "data p, k\ninput x[2] in [0, 1]\noutput y[3]\nproperty r for i in range(4) { assume abs(x - p[i]) <= 0.1 "
    spec, model = (
        load(text + "require argmax(y) == k[i] and y[0] <= 3 * p[i, 0] }", data={"p": points, "k": labels}),
        dense(2, 16, 3),
    )
    fit(model, spec.loss(model, margin=0.05), lambda: torch.zeros(()), 200)
    assert model(torch.tensor(points).float()).argmax(1).tolist() == labels.tolist()
    assert propc.certify(spec, model, attack=False).certified


def test_a_new_model_is_trained_to_stay_close_to_a_stored_one(load):
    torch.manual_seed(0)
    body = "runs a of old, b of new assume a.x == b.x require abs(a.y - b.y) <= 0.05"
    spec, model = load(f"input x[2] in [-1, 1]\noutput y[2]\nproperty p {{ {body} }}"), dense(2, 8, 2)
    models = {"old": EXAMPLES / "controller.onnx", "new": model}
    fit(model, spec.loss(models), lambda: torch.zeros(()), 400)
    assert propc.certify(spec, models).certified


@pytest.mark.filterwarnings("ignore")
def test_under_lightning():
    lightning = pytest.importorskip("lightning")

    class Controller(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = dense(2, 16, 2)
            self.penalty = propc.load(CONTROLLER).loss(self, margin=0.01)

        def forward(self, states):
            return self.net(states)

        def training_step(self, states):
            return (self(states) + 0.05 * states).square().mean() + 5 * self.penalty()

        def validation_step(self, _):
            self.log("penalty", self.penalty())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 5e-3)

    torch.manual_seed(0)
    model, loader = Controller(), DataLoader(torch.rand(256, 2) * 2 - 1, 16)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    lightning.Trainer(max_epochs=12, accelerator="cpu", precision="64-true", limit_val_batches=1, **quiet).fit(
        model, loader, loader
    )
    assert propc.certify(CONTROLLER, model).certified


def _train_one_rank(rank, port, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(dense(2, 16, 2))
    penalty = propc.load(CONTROLLER).loss(model, margin=0.01, refine_every=4)
    states = torch.rand(2, 64, 2)[rank] * 2 - 1
    fit(model, penalty, lambda: (model(states) + 0.05 * states).square().mean(), 150)
    drawn = torch.tensor(penalty._objective.cells.draw(64)[0].lower)
    torch.save([model.module.state_dict(), drawn], folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(_train_one_rank, (port, tmp_path), nprocs=2)
    (first, first_cells), (second, second_cells) = (torch.load(tmp_path / f"{r}.pt", weights_only=True) for r in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    model = dense(2, 16, 2)
    model.load_state_dict(first)
    assert propc.certify(CONTROLLER, model).certified and not torch.equal(first_cells, second_cells)
