import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from controller_run import BOUNDED, SHORT, Y, controller
from helpers import DATA, ROOT
from modules import Function, dense
from torch import nn
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import DataLoader

import propc
from propc import And, Box, Or, PropertySpec
from propc.runtime.training import cell_specs
from propc.runtime.training.cells import Partition
from propc.runtime.training.loop import Settings

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|Exp-IBP)")
SCHEDULED = {"lr_scheduler_func": MultiStepLR, "lr_scheduler_kwargs": {"milestones": [2, 4]}}


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_the_controller_certifies(seed, tmp_path):
    wrapper, loader = controller(seed)
    assert not wrapper.certify_properties()["certified"]
    wrapper.train_model(loader)
    assert wrapper.certify_properties("CROWN")["certified"]
    report = wrapper.certify_properties(complete=True, results_path=tmp_path / "results", timeout=300)
    assert report["certified"] and json.loads((tmp_path / "results" / "report.json").read_text()) == report
    assert wrapper(torch.rand(10_000, 2) * 2 - 1).abs().max() <= 0.1


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((name, {}) for name in ["IBP", "CROWN", "PGD", "MTL-IBP", "CC-IBP", "Exp-IBP", "SABR", "IBP-R", "GLS"]),
        ("GLS", {"estimator": "pgpe"}),
        ("MTL-IBP", {"alpha": 0.8, "pgd_steps": 20, "loss": "cross_entropy"}),
    ],
)
def test_every_strategy_certifies_the_controller(method, options):
    wrapper, loader = controller(training_method=method, training_options=options)
    wrapper.train_model(loader)
    assert wrapper.certify_properties(refine=True)["certified"]


def test_a_disjunction_is_trained_and_kept_whole():
    formula = And(Y[0] >= -0.1, Y[0] <= 0.1, Or(Y[1] >= 0.03, Y[1] <= -0.03))
    wrapper, loader = controller(spec=PropertySpec("band", formula, BOUNDED.domains))
    wrapper.train_model(loader)
    report = wrapper.certify_properties()
    assert report["certified"] and len(report["cells"][0]["lower_bounds"]) == 3


def test_the_ramp():
    settings = Settings(num_epochs=9, warm_up_epochs=2, weight_ramp_epochs=4)
    assert [settings.ramp(epoch, 0.5) for epoch in (1, 2, 5, 6)] == [0, 0.125, 0.875, 1]
    assert Settings(num_epochs=9, warm_up_epochs=2).ramp(2, 0.1) == 1


def linear(weight, bias=0.0):
    layer = nn.Linear(2, 1)
    layer.weight.data, layer.bias.data = torch.tensor([weight]), torch.tensor([bias])
    return layer


def test_outcomes_of_cells():
    def outcome(formula, **options):
        wrapper, _ = controller(spec=PropertySpec("p", formula, [Box([0, 0], [1, 0.5])]), model=linear([1.0, 0.0]))
        (cell,) = wrapper.certify_properties(**options)["cells"]
        return cell["outcome"], cell["witness"] and cell["witness"][0]

    assert outcome(Y[0] > -0.01) == ("certified", None)
    assert outcome(Y[0] >= 0) == outcome(Y[0] >= 0, complete=True) == ("unknown", None)
    assert outcome(Y[0] > 0.5) == ("violated", 0.5)
    assert outcome(Y[0] > 0) == ("violated", 0)
    hole = Or(Y[0] <= 0.2, Y[0] >= 0.3)
    assert outcome(hole) == ("unknown", None)
    assert outcome(hole, complete=True) == ("violated", pytest.approx(0.25, abs=0.05))
    assert outcome(Or(Y[0] > 0.4, Y[0] < 0.6), method="IBP", complete=True) == ("certified", None)
    assert outcome(Y[0] > 0, complete=True, timeout=1e-9) == ("timeout", None)


def test_refinement_tiles_each_box_and_keeps_its_weight():
    domains = [Box([0, 0], [1, 100]), Box([5, 7], [6, 7])]
    wrapper, loader = controller(
        spec=PropertySpec("p", Y[0] > 1e6, domains), model=dense(2, 2), **SHORT, max_cells=5, split_count=3
    )
    wrapper.train_model(loader)
    assert [entry["cells"] for entry in wrapper.history] == [2, 4, 7, 10, 10, 10]
    cells = wrapper.certify_properties()["cells"]
    sizes = np.array([np.subtract(cell["upper"], cell["lower"]) for cell in cells])
    wide = sizes[:, 1] > 0
    assert (wide.sum(), sizes[wide].prod(axis=1).sum(), sizes[~wide, 0].sum()) == (5, 100, 1)
    assert (sizes[wide, 0] <= sizes[wide, 1] / 100).all()
    (draw,) = wrapper._trainer.objective.cells.draw(20_000)
    assert (draw.lower[:, 0] >= 5).mean() == pytest.approx(0.5, abs=0.02)
    assert ((draw.lower[:, 0] < 0.5) & (draw.upper[:, 1] <= 50)).mean() == pytest.approx(0.125, abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        SCHEDULED,
        {"training_method": "SABR", "match_property_batch_size": True},
        {"training_method": "GLS", "training_options": {"sigma_decay_milestones": [2]}},
        {"training_method": "GLS", "training_options": {"estimator": "pgpe"}},
    ],
)
def test_a_checkpoint_resumes_bit_for_bit(tmp_path, options):
    def start(seed):
        wrapper, _ = controller(seed, **SHORT, **options)
        data = controller()[1].dataset
        return (
            wrapper,
            DataLoader(data, 48, shuffle=True, generator=torch.Generator().manual_seed(seed)),
            DataLoader(data, 99),
        )

    alone, *loaders = start(0)
    alone.train_model(*loaders)
    first, *loaders = start(0)
    first.train_model(*loaders, end_epoch=3)
    first.save_checkpoint(tmp_path / "c.npz")
    second, *loaders = start(1)
    second.load_checkpoint(tmp_path / "c.npz")
    second.train_model(*loaders)
    assert_same_weights(alone, second)
    assert alone.history == second.history


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    killed = subprocess.run([sys.executable, ROOT / "tests" / "controller_run.py", tmp_path], check=False)
    assert killed.returncode == -9 and sorted(p.name for p in tmp_path.iterdir()) == [
        "epoch_0002.npz",
        "epoch_0004.npz",
    ]
    alone, loader = controller(**SHORT)
    alone.train_model(loader)
    resumed, loader = controller(**SHORT, checkpoint_save_path=tmp_path, checkpoint_save_interval=2)
    resumed.load_checkpoint(tmp_path / "epoch_0002.npz")
    resumed.train_model(loader)
    assert_same_weights(alone, resumed)
    assert (tmp_path / "epoch_0004_2.npz").read_bytes() != b""


def test_a_version_1_checkpoint_opens_and_goes_on():
    wrapper, loader = controller(model=dense(2, 4, 2), **SHORT, **SCHEDULED)
    wrapper.load_checkpoint(DATA / "stored" / "v1" / "checkpoint.npz")
    assert wrapper.epoch == 3 and wrapper._trainer.scheduler.get_last_lr() == [pytest.approx(1e-4)]
    assert wrapper.certify_properties("CROWN-IBP")["minimum_lower_bound"] == pytest.approx(
        wrapper.history[-1]["minimum_lower_bound"], abs=1e-5
    )
    wrapper.train_model(loader, loader)
    assert wrapper.epoch == 6


def test_a_checkpoint_must_match_and_be_whole(tmp_path):
    wrapper, loader = controller(**SHORT)
    wrapper.train_model(loader, end_epoch=1)
    wrapper.save_checkpoint(path := tmp_path / "c.npz")
    with pytest.raises(propc.PropcError, match="never overwritten"):
        wrapper.save_checkpoint(path)
    other = PropertySpec("bounded", BOUNDED.formula, [Box([-1, -1], [1, 2])])
    for key, options in {
        "margin": {"margin": 0.1},
        "properties": {"spec": other},
        "model": {"model": dense(2, 3, 2)},
    }.items():
        with pytest.raises(propc.PropcError, match=f"another `{key}`"):
            controller(**SHORT, **options)[0].load_checkpoint(path)
    wrapper.load_checkpoint(path)
    with pytest.raises(propc.PropcError, match="loaders differ"):
        wrapper.train_model(DataLoader(loader.dataset, 64))
    (tmp_path / "cut.npz").write_bytes(path.read_bytes()[:-100])
    torch.save({"code": print}, tmp_path / "pickled.pt")
    for name in ("cut.npz", "pickled.pt"):
        with pytest.raises(propc.PropcError, match="not a whole propc checkpoint"):
            wrapper.load_checkpoint(tmp_path / name)


def test_selection_prefers_a_certified_epoch_and_ends_the_trajectory(tmp_path):
    wrapper, loader = controller(num_epochs=40, lr=5e-3)
    wrapper.train_model(loader, loader)
    eligible = [entry for entry in wrapper.history[24:] if entry["minimum_lower_bound"] > 0]
    best = min(eligible, key=lambda entry: entry["validation_loss"])
    states, targets = loader.dataset.tensors
    assert wrapper.selected_epoch == best["epoch"] and wrapper.certify_properties("CROWN-IBP")["certified"]
    assert nn.MSELoss()(wrapper(states), targets).item() == pytest.approx(best["validation_loss"], rel=1e-4)
    for action in (lambda: wrapper.save_checkpoint(tmp_path / "c.npz"), lambda: wrapper.train_model(loader)):
        with pytest.raises(propc.PropcError, match="for inference"):
            action()


@pytest.mark.parametrize("population", [False, True])
def test_batch_norm_statistics_are_frozen_or_the_populations(population):
    model = nn.Sequential(nn.BatchNorm1d(2), dense(2, 8, 2), nn.Dropout().eval())
    wrapper, loader = controller(model=model, **SHORT, population_bn=population)
    wrapper.train_model(loader)
    torch.testing.assert_close(model[0].running_mean, loader.dataset.tensors[0].mean(0) * population)
    assert (model[0].weight != 1).all() and (model[0].training, model[0].momentum, model[2].training) == (
        True,
        0.1,
        False,
    )


def test_a_verification_model_holds_the_model_and_adds_no_parameter():
    model = dense(2, 8, 2)
    loop = Function(lambda self, x: x[:, :2] + self.net(x[:, 1:]), net=model)
    spec = PropertySpec("p", Y[0] <= 1.05, [Box([-1] * 3, [1] * 3)])
    wrapper, loader = controller(spec=spec, model=model, verification_model=loop, verification_input_shape=(3,))
    wrapper.train_model(loader)
    assert wrapper.certify_properties()["certified"]
    for whole, message in ((copy.deepcopy(loop), "very same"), (nn.Sequential(model, nn.Linear(2, 2)), "`1.weight`")):
        with pytest.raises(propc.PropcError, match=message):
            controller(model=model, verification_model=whole)


class Intervals:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return Box([index, 0], [index + 0.5, 0])

    def to_dict(self):
        return {"count": self.count}


def test_a_property_data_set_is_bounded_whole_and_named_in_checkpoints(tmp_path):
    def wrapped(count):
        spec = PropertySpec("p", Y[0] < 7, [Box([0, 0], [0, 0])])
        return controller(spec=spec, model=linear([1.0, 0.0]), property_dataset=Intervals(count), refinement=False)[0]

    report = wrapped(10).certify_properties()
    keys = "certified", "certified_count", "total_boxes", "certified_fraction", "minimum_lower_bound"
    assert [report[key] for key in keys] == [False, 7, 10, 0.7, -2.5]
    wrapped(10).save_checkpoint(tmp_path / "c.npz")
    with pytest.raises(propc.PropcError, match="another `property_dataset`"):
        wrapped(11).load_checkpoint(tmp_path / "c.npz")
    with pytest.raises(propc.PropcError, match="neither refinement nor complete"):
        wrapped(10).certify_properties(complete=True)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Y[0] > 0 and Y[1] > 0,
        lambda: 0 < Y[0] < 1,
        lambda: Y[0] == 1,
        lambda: Y[0] != 1,
        lambda: Y[0] * Y[1],
        lambda: Y[0] * float("inf"),
        lambda: Y[-1],
        lambda: And(),
        lambda: Or(Y[0] > 0, True),
        lambda: propc.Ge(Y[0], 0, scale=0),
        lambda: Box([0, 1], [1, 0]),
        lambda: Box([0], [float("inf")]),
        lambda: PropertySpec("p", Y[0] > 0, []),
        lambda: controller(spec=PropertySpec("p", Y[2] > 0, BOUNDED.domains)),
        lambda: controller(num_epochs=10),
        lambda: controller(propery_weight=1),
        lambda: propc.PropertyModelWrapper(dense(2, 2), (2,), [BOUNDED, BOUNDED], nn.MSELoss(), 1),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(propc.PropcError):
        mistake()


def test_the_builders_margins():
    formula = And(propc.Le(2 * Y[0] - 1, np.float32(0.5) * Y[1], scale=4), Or(Y[1] > 2, 1 - Y[1] / 2 >= 3))
    assert formula.margin([[0, 4], [0, 2]]).tolist() == [0.75, 0]
    assert formula.holds([[0, 4], [0, 2]]).tolist() == [True, False]


def test_rounding_never_certifies_a_cell():
    def report(model, formula, lower, upper):
        return controller(spec=PropertySpec("p", formula, [Box(lower, upper)]), model=model)[0].certify_properties()

    assert report(linear([1.0, 0.0], 1.0), Y[0] > 1, [1e-9, 0], [2e-9, 0])["cells"][0]["outcome"] == "violated"
    for seed in range(20):  # The margin is zero at a corner that is not replayed.
        weight = (np.random.default_rng(seed).random(2) * [1e6, -1e6]).tolist()
        assert not report(linear(weight).double(), Y[0] > 0, [0, -1.3], [0.7, 0])["certified"]
    with pytest.raises(propc.PropcError, match="must be float32 or float64"):
        report(linear([1.0, 0.0]).bfloat16(), Y[0] > -1, [0, 0], [1, 1])


def test_a_checkpoint_from_before_the_first_epoch_resumes_too(tmp_path):
    first, loader = controller(**SHORT)
    first.save_checkpoint(tmp_path / "c.npz")
    first.train_model(loader)
    second = controller(1, **SHORT)[0]
    second.load_checkpoint(tmp_path / "c.npz")
    second.train_model(loader)
    assert_same_weights(first, second)


def test_batches_of_one_leave_the_statistics_alone():
    model = nn.Sequential(nn.BatchNorm1d(2), dense(2, 2))
    model[0].running_mean.fill_(5)
    wrapper, loader = controller(model=model, **SHORT, population_bn=True)
    wrapper.train_model(DataLoader(loader.dataset, 1), end_epoch=1)
    assert model[0].running_mean.tolist() == [5, 5]


def test_cells_are_certified_for_the_arithmetic_of_the_spec(load):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    with torch.no_grad():
        model[0].weight.fill_(1), model[0].bias.fill_(2.0**24)
    text = "input x in [0.25, 0.75]\noutput y\nproperty p { require y <= 16777216.875 }"

    def report(**options):
        wrapper = propc.PropertyModelWrapper(model, (1,), load(text, **options), torch.nn.MSELoss(), 1)
        return wrapper.certify_properties()

    assert report(arithmetic="real")["certified"] and "real" in report(arithmetic="real")["arithmetic"]
    assert not report()["certified"] and report()["minimum_lower_bound"] == 0.125


def test_splits_are_replayed_in_runs_as_they_are_one_by_one():
    specs = [PropertySpec(name, Y[0] > 0, [Box([0, 0], [1, 2]), Box([3, 3], [5, 4])]) for name in "ab"]
    specs[1].formula = Or(Y[0] > 0, Y[1] > 0)
    targets = propc.PropertyModelWrapper(dense(2, 2), (2,), specs, nn.MSELoss(), 1)._trainer.objective.cells.targets
    boxes = [(k, *np.array(ends)) for k, own in enumerate(targets) for ends in zip(own.lower, own.upper, strict=True)]
    random, splits = np.random.default_rng(0), []
    for _ in range(300):
        cell, axis = int(random.integers(len(boxes))), int(random.integers(2))
        boxes.append(copy.deepcopy(boxes[cell]))
        boxes[cell][2][axis] = boxes[-1][1][axis] = (boxes[cell][1][axis] + boxes[cell][2][axis]) / 2
        splits.append((cell, axis))
    cells = Partition(targets, splits)
    assert cells.splits == splits
    for k, draw in enumerate(cells.every()):
        np.testing.assert_array_equal(np.stack([draw.lower, draw.upper], 1), [box[1:] for box in boxes if box[0] == k])

    def sums(draw):
        return (draw.lower + draw.upper).sum(axis=1) - 8

    before = np.concatenate(list(map(sums, cells.every())))
    assert cells.refine(before, Settings(split_count=100))
    np.testing.assert_array_equal(cells.updated(before, sums), np.concatenate(list(map(sums, cells.every()))))
    for bad in ([(4, 0)], [(0, 0), (5, 0)], [(-1, 0)], [(0, 2)], [(0, -1)], [(0.5, 0)]):
        with pytest.raises(propc.PropcError, match="do not tile"):
            Partition(targets, bad)


@pytest.mark.parametrize("boxes", [[Box([0, 0], [1, 1])], [Box([0, 0], [0.25, 1]), Box([0.5, 0], [1, 1])]])
def test_cells_that_leave_a_gap_certify_nothing(boxes, monkeypatch):
    def without_the_right(cells):
        return (draw.part(np.flatnonzero(draw.lower[:, 0] < 0.5)) for draw in cells._draws)

    wrapper, _ = controller(spec=PropertySpec("p", Y[0] < 0.75, boxes), model=linear([1.0, 0.0]))
    wrapper._trainer.objective.cells = Partition(wrapper._trainer.objective.cells.targets, [(0, 0)])
    monkeypatch.setattr(Partition, "every", without_the_right)
    report = wrapper.certify_properties()
    assert (report["certified_fraction"], report["covered"], report["certified"]) == (1, False, False)


@pytest.mark.parametrize(
    "region",
    [
        "{ assume 0.1 <= x <= 0.7",
        "{ assume x[0] == 0.1 and x[1] <= 0",
        "{ assume x[0] == x[1]",
        "{ assume x[0] + x[1] <= 0.1",
        "{ assume x <= -0.3 or x >= 0.1",
        "for i in range(3) { assume abs(x - i / 10) <= 0.1",
    ],
)
@pytest.mark.parametrize("units", ["", "normalized(0.1, 0.3)"])
def test_cells_are_seen_to_cover_their_region_without_another_search(load, region, units):
    spec = load(f"input x[2] in [-1, 1] {units}\noutput y[1]\nproperty p {region}\nrequire y <= 9 }}")
    wrapper, _ = controller(spec=spec, model=linear([1.0, 0.0]))
    cells = Partition(wrapper._trainer.objective.cells.targets)
    for _ in range(3):
        cells.refine(np.zeros(len(cells)), Settings())
    draws = list(map(cell_specs.stretched, cells.every()))
    assert not len(cell_specs.uncovered_members(spec.compiled.properties[0], draws))
    assert len(cell_specs.uncovered_members(spec.compiled.properties[0], [d.part(slice(1, None)) for d in draws])) == 1


def test_a_region_that_is_not_seen_to_be_covered_is_proved_whole(monkeypatch):
    monkeypatch.setattr(cell_specs, "stretched", lambda draw: draw)
    spec = PropertySpec("p", Y[0] < 2, [Box([0, 0], [1, 1])])
    wrapper, _ = controller(spec=spec, model=linear([1.0, 0.0]))
    draws = list(wrapper._trainer.objective.cells.every())
    assert len(cell_specs.uncovered_members(draws[0].target.property, draws))
    assert wrapper.certify_properties()["certified"]


def test_each_of_two_boxes_that_touch_gets_its_own_witness():
    spec = PropertySpec("p", And(Y[0] > 0.25, Y[0] < 1.75), [Box([0, 0], [1, 1]), Box([1, 0], [2, 1])])
    cells = controller(spec=spec, model=linear([1.0, 0.0]))[0].certify_properties()["cells"]
    assert [cell["witness"] for cell in cells] == [[0, 0], [2, 1]]


@pytest.mark.parametrize("device", ["meta", "abacus", 1.5])
def test_a_device_that_cannot_hold_the_weights_leaves_them_as_they_are(device):
    model = linear([2.0, 3.0])
    spec = PropertySpec("p", Y[0] >= 0, [Box([0, 0], [1, 1])])
    with pytest.raises(propc.PropcError, match="device"):
        propc.PropertyModelWrapper(model, (2,), spec, nn.MSELoss(), 1, device=device)
    assert model.weight.tolist() == [[2.0, 3.0]]
