"""What only a GPU can show. The CPU's results are the oracle."""

import copy

import pytest
import torch
from controller_run import SHORT, controller
from helpers import EXAMPLES
from modules import MODULES, build, dense
from torch import nn

import propc
from propc.runtime.bounds import inner
from propc.runtime.training import draws
from propc.runtime.training.strategies import STRATEGIES

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore:.*(experimental|Exp-IBP)"),
]

HEAD = "input x[3] in [-1, 1]\noutput y[2]\n"
PLAIN = HEAD + "property p { require abs(y) <= 0.01 }"
FAMILY = HEAD + "property p for i in range(9) { assume abs(x - i / 10) <= 0.1  require y[0] > y[1] + i + x[0] }"


def graphs_of(penalty):
    return sum(map(len, penalty._objective.graphs.values()))


def steps(model, penalty, count=3):
    """The loss and the gradients of each step of a descent."""
    results, parameters = [], list(model.parameters())
    for step in range(count):
        torch.manual_seed(step)
        loss = penalty()
        gradients = torch.autograd.grad(3 * loss, parameters, materialize_grads=True)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter -= 0.01 * gradient
        results.append([tensor.detach().cpu() for tensor in (loss, *gradients)])
    return results


def penalty_that_matches_the_cpu(spec, model, *arguments, **options):
    moved = copy.deepcopy(model).cuda()
    penalty = spec.loss(moved, *arguments, **options)
    torch.testing.assert_close(steps(moved, penalty), steps(model, spec.loss(model, *arguments, **options)))
    return penalty


def spec_for(load, module, shape, limit):
    outputs = copy.deepcopy(module).eval()(torch.zeros(1, *shape).double()).numel()
    sizes = ", ".join(map(str, shape))
    return load(f"input x[{sizes}] in [-0.1, 0.2]\noutput y[{outputs}]\nproperty p {{ require y <= {limit} }}")


def small():
    torch.manual_seed(0)
    return dense(3, 8, 8, 2).double()


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("method", ["IBP", "CROWN-IBP", "CROWN"])
def test_a_replayed_step_is_the_cpus(load, name, method):
    module, shape = build(name)
    options = {"input_shape": shape, "refine_every": 2}
    assert graphs_of(penalty_that_matches_the_cpu(spec_for(load, module, shape, -9), module, method, **options)) == 1


@pytest.mark.parametrize(
    ("text", "is_replayed"),
    [
        (FAMILY, True),
        (HEAD + "property p for k in range(2) { require y[k] > 1 }", True),
        (PLAIN + "\nproperty q { assume x >= 0  require y[0] > 1 }", True),
        (HEAD + "property p { require y[0] > 1 or y[1] > 1 }", False),
        (HEAD + "property p { assume sum(x) == 1  require y > 1 }", False),
        (HEAD + "property p { runs a, b  assume abs(a.x - b.x) <= 0.1  require abs(a.y - b.y) <= 0.001 }", False),
    ],
)
def test_every_kind_of_spec_has_the_cpus_loss(load, text, is_replayed):
    assert bool(graphs_of(penalty_that_matches_the_cpu(load(text), small(), "CROWN"))) == is_replayed


def test_crown_on_a_large_net_bounds_only_its_unstable_neurons(load, monkeypatch):
    monkeypatch.setattr(inner, "_MOST_ENTRIES_AT_ONCE", 0)
    assert not graphs_of(penalty_that_matches_the_cpu(load(FAMILY), small(), "CROWN"))


def test_cells_too_many_for_the_gpu_are_moved_batch_by_batch(load, monkeypatch):
    monkeypatch.setattr(draws, "_MOST_KEPT_ON_DEVICE", 0)
    assert graphs_of(penalty_that_matches_the_cpu(load(FAMILY), small()))


def test_losses_keep_their_gradients_until_the_backward_pass(load):
    def gradients(model):
        torch.manual_seed(0)
        penalty = load(FAMILY).loss(model, batch_size=2)
        total = model(torch.ones(1, 3).to(model[0].weight)).sum()
        for factor in (1, 2, 3):
            loss = penalty()
            loss *= factor
            total = total + loss
            with torch.no_grad():
                plain = penalty()
            total = total + plain
        total.backward()
        return [total.item(), *(parameter.grad.cpu() for parameter in model.parameters())]

    torch.testing.assert_close(gradients(small().cuda()), gradients(small()))


def test_a_replay_follows_parameters_that_are_moved_replaced_or_frozen(load):
    model = small()
    penalty = load(PLAIN).loss(model)

    def assert_as_on_the_cpu():
        model.zero_grad()
        twin = copy.deepcopy(model).cpu()
        losses = penalty(), load(PLAIN).loss(twin)()
        sum(loss.cpu() for loss in losses).backward()
        results = ([loss, *(own.grad for own in m.parameters())] for loss, m in zip(losses, (model, twin), strict=True))
        torch.testing.assert_close(*results, check_device=False)

    for change in (
        model.cuda,
        lambda: setattr(model[0], "weight", nn.Parameter(2 * model[0].weight.detach())),
        lambda: model[2].requires_grad_(False),
        model.float,
    ):
        change()
        assert_as_on_the_cpu()
        assert graphs_of(penalty) == 1
    with torch.inference_mode():
        assert penalty().item() > 0
    with torch.autocast("cuda"):
        assert penalty().dtype == torch.float32
    assert copy.deepcopy(penalty)().item() == pytest.approx(penalty().item())
    model.cpu()
    assert_as_on_the_cpu()
    assert not graphs_of(penalty)


@pytest.mark.parametrize("method", STRATEGIES)
def test_every_strategy_certifies_the_controller(method):
    wrapper, loader = controller(training_method=method, device="cuda")
    wrapper.train_model(loader)
    assert wrapper.certify_properties(complete=True)["certified"]
    assert propc.certify(EXAMPLES / "controller.prop", wrapper.model).certified


@pytest.mark.parametrize(
    ("method", "options"),
    [("GLS", {"bound_method": "ALPHA-CROWN"}), ("GLS", {"estimator": "pgpe"}), ("PGD", {"pgd_early_stopping": True})],
)
def test_other_options_train(method, options):
    wrapper, loader = controller(
        num_epochs=2,
        warm_up_epochs=0,
        weight_ramp_epochs=0,
        device="cuda",
        training_method=method,
        training_options=options,
    )
    wrapper.train_model(loader)
    assert wrapper.history[1]["property_loss"] < wrapper.history[0]["property_loss"]


@pytest.mark.parametrize("method", ["CROWN-IBP", "SABR"])
def test_a_checkpoint_resumes_bit_for_bit(tmp_path, method):
    def start(seed):
        return controller(seed, **SHORT, training_method=method, device="cuda")[0]

    loader = controller()[1]
    alone = start(0)
    alone.train_model(loader)
    first = start(0)
    first.train_model(loader, end_epoch=3)
    first.save_checkpoint(tmp_path / "c.npz")
    second = start(1)
    second.load_checkpoint(tmp_path / "c.npz")
    second.train_model(loader)
    torch.testing.assert_close(second.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_on_the_gpu_is_certified_and_refuted(load, name):
    module, shape = build(name)
    holds, fails = (spec_for(load, module, shape, limit) for limit in (1000, -1000))
    module.cuda()
    assert propc.certify(holds, module, input_shape=shape, attack=False).certified
    module.float()
    assert propc.certify(fails, module, input_shape=shape).outcome == "violated"


def test_a_claim_that_tf32_breaks_is_not_certified(load, monkeypatch):
    monkeypatch.setattr("propc.runtime.verdicts.judge.suspects", lambda *_: ())
    layer = nn.Conv2d(64, 64, 3, bias=False).cuda()
    nn.init.constant_(layer.weight, 1 + 2**-12)
    module = nn.Sequential(layer, nn.AdaptiveAvgPool2d(1))
    text = "input x[64, 8, 8] in [1, 2]\noutput y[64]\nproperty p {{ require y[0] >= {} }}"
    assert module(torch.ones(64, 64, 8, 8).cuda()).min() == 576  # It is 576.14 over the reals.
    assert not propc.certify(load(text.format(576.05)), module, attack=False, timeout=5).certified
    assert propc.certify(load(text.format(570)), module, attack=False).certified
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert propc.certify(load(text.format(576.05)), module, attack=False).certified
