"""The module that is captured is the one that the user calls, with its wrappers, its hooks and its own names."""

import io
import os
import socket
import sys
import threading
import time
from collections import namedtuple
from datetime import timedelta

import pytest
import torch
from modules import Function, at_most, average, average_plus, bump, capture, is_certified
from torch import nn

import propc
from propc.compiler.capture.state import Snapshot

pytestmark = pytest.mark.filterwarnings("ignore")


def compiled(module):
    return torch.compile(module, backend="eager")


def compiled_in_place(module):
    module.compile()
    return module


class Forwarding(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.model, name)

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)


WRAPPERS = {
    "none": lambda module: module,
    "DataParallel": nn.DataParallel,
    "compile": compiled,
    "inductor": torch.compile,
    "compile in place": compiled_in_place,
    "__getattr__": lambda module: Forwarding(compiled(module)),
}


def forward_hook(module):
    module.register_forward_hook(lambda _, __, y: 10 * y)


def pre_hook(module):
    module.register_forward_pre_hook(lambda _, args, kwargs: ((10 * args[0],), kwargs), with_kwargs=True)


def subclass_forward(module):
    base = type(module)
    vars(module).pop("forward", None)
    inner = getattr(module, "_orig_mod", None)
    forward = (lambda self, x: 10 * inner(x)) if inner else (lambda self, x: 10 * base.forward(self, x))
    object.__setattr__(module, "__class__", type("Scaled", (base,), {"forward": forward}))
    module._compiled_call_impl = None


def subclass_call(module):
    base = type(module)
    scaled = type("Scaled", (base,), {"__call__": lambda self, x: 10 * base.__call__(self, x)})
    object.__setattr__(module, "__class__", scaled)


def instance_forward(module):
    forward = module.forward
    module.forward = lambda x: 10 * forward(x)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("scale", [forward_hook, pre_hook, subclass_forward, subclass_call, instance_forward])
def test_what_is_added_around_a_module_is_captured(wrapper, scale):
    module = WRAPPERS[wrapper](average())
    assert is_certified(module, 1.01)
    scale(module)
    assert not is_certified(module, 9.99) and is_certified(module, 10.01)
    assert capture(module).run(torch.ones(2).numpy()).tolist() == [10]


def test_a_global_hook_is_captured():
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: 10 * y):
        assert not is_certified(average(), 9.99) and is_certified(average(), 10.01)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_module_trains(wrapper):
    inner = average()
    at_most(0.5).loss(WRAPPERS[wrapper](inner))().backward()
    assert inner.weight.grad.tolist() == [[1, 1]]


def test_a_hidden_name_may_leave_out_the_wrapper(load):
    module = nn.DataParallel(nn.Sequential(average(), nn.ReLU()))
    for name in ("0", "module.0"):
        spec = load(f'input x[2] in [0, 1]\noutput y\nhidden h "{name}"\nproperty p {{ require h <= 3 }}')
        assert spec.bounds(module)["p"].tolist() == [2]


def test_compiled_code_that_may_differ_from_eager_code_is_refused():
    def scaling(graph, _):
        return lambda *args: [10 * output for output in graph(*args)]

    with pytest.raises(propc.PropcError, match="its back end is not torch's own"):
        capture(torch.compile(average(), backend=scaling))
    asking = average_plus(lambda self, x: 5.0 * torch.compiler.is_compiling())
    assert is_certified(asking, 1.01)
    with pytest.raises(propc.PropcError, match="asks `is_compiling`"):
        capture(compiled(asking))


def _certify_on_one_rank(rank, store):
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    inner = nn.Sequential(average_plus(lambda self, x: min(0, int(x.requires_grad))), nn.BatchNorm1d(1, eps=1e-9))
    module = nn.parallel.DistributedDataParallel(inner)
    forward_hook(module)
    for _ in range(3):  # The second step rebuilds the buckets, and each one broadcasts the buffers.
        if rank == 0:
            assert is_certified(module, 10.01) and not is_certified(module, 9.99)
        module.eval()(torch.ones(2, 2)).sum().backward()
    torch.distributed.destroy_process_group()


def test_one_rank_certifies_without_the_others(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    ranks = torch.multiprocessing.spawn(_certify_on_one_rank, ((tmp_path / "store").as_uri(),), nprocs=2, join=False)
    while not ranks.join():
        pass
    assert [process.exitcode for process in ranks.processes] == [0, 0]


def test_a_proof_is_about_the_module_as_it_is_then():
    module = average_plus(lambda self, x: self.offset, offset=0.0)
    wrapper = propc.PropertyModelWrapper(module, (2,), [at_most(1.5)], nn.MSELoss(), 1, progress=False)
    before, stale = capture(module), capture(module)
    assert wrapper.certify_properties()["certified"]
    module.offset = 7.0
    assert not wrapper.certify_properties()["certified"]
    assert 7 in [weight.max() for weight in before.net.weights.values()]
    module.offset = 0.0
    module.register_forward_hook(lambda _, args, y: y + bump(args[0]))
    assert not wrapper.certify_properties()["certified"]
    with pytest.raises(propc.PropcError, match="has changed since it was captured"):
        _ = stale.net


class Excess(nn.Module):
    def forward(self, speed, limit):
        return speed - limit


class Optional(nn.Module):
    def forward(self, speed, gain=1.0, limit=0.0, *, bonus=0.0):
        return gain * speed - limit + bonus


SWAPPED = "input limit in [0, 1]\ninput speed in [2, 3]\noutput y\n"


def outcomes(load, module, declarations, *requirements):
    specs = (load(f"{declarations}property p {{ require {requirement} }}") for requirement in requirements)
    return [propc.certify(spec, module, attack=False).certified for spec in specs]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", [Excess, Optional])
def test_inputs_are_bound_by_the_names_of_the_parameters(load, wrapper, kind):
    assert outcomes(load, WRAPPERS[wrapper](kind()), SWAPPED, "y >= 0.9", "y <= 0") == [True, False]


def test_inputs_of_different_shapes_labels_and_keywords_are_bound_by_name(load):
    vectors = "input limit in [0, 1]\ninput speed[3] in [2, 3]\noutput y[3]\n"
    assert outcomes(load, Excess(), vectors, "y >= 0.9", "y <= 0") == [True, False]
    labels = "input state[limit, speed] in [0, 3]\noutput y\n"
    assert outcomes(load, Excess(), labels, "y >= state[speed] - state[limit] - 0.01") == [True]
    keyword = "input bonus in [5, 6]\ninput speed in [2, 3]\noutput y\n"
    assert outcomes(load, Optional(), keyword, "y >= 6.9", "y <= 6") == [True, False]


class Subclass(Excess):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.loss = Excess(), nn.MSELoss()

    def forward(self, *args):
        return self.model(*args)


class Decorated(nn.Module):
    forward = lambda *args: Excess.forward(*args)  # noqa: E731


@pytest.mark.parametrize("make", [Subclass, WithLoss, Decorated, lambda: torch.fx.symbolic_trace(Excess())])
def test_an_input_has_the_name_of_the_parameter_that_it_reaches(load, make):
    assert outcomes(load, make(), SWAPPED, "y >= 0.9", "y <= 0") == [True, False]


@pytest.mark.parametrize("nest", [lambda value: [value, value], lambda value: {"mean": value, "mode": value}])
def test_the_key_of_a_group_of_outputs_never_stands_for_another(load, nest):
    module = Function(lambda self, x: {"low": nest(x - 5), "high": nest(x + 5)})
    in_order, swapped = "output low[2] output high[2] ", "output high[2] output low[2] "
    assert outcomes(load, module, f"input x in [0, 1] {in_order}", "high >= 4", "high <= 0") == [True, False]
    with pytest.raises(propc.PropcError, match=r"declares `high`.* in another place"):
        outcomes(load, module, f"input x in [0, 1] {swapped}", "high <= 0")


def test_a_module_that_asks_for_the_mode_of_a_plain_call_is_refused():
    module = average_plus(lambda self, x: bump(x) if torch.is_grad_enabled() and not x.requires_grad else 0)
    with pytest.raises(propc.PropcError, match="another function with gradients"):
        capture(module)


def test_the_module_runs_only_on_the_users_own_thread():
    settings = threading.local()
    settings.offset = 5.0
    module = average_plus(lambda self, x: getattr(settings, "offset", 0.0))
    assert [is_certified(module, limit) for limit in (6.01, 1.5)] == [True, False]


def test_nothing_touches_the_module_after_a_time_out():
    module = average_plus(lambda self, x: time.sleep(0.2) or 0.0)
    assert propc.certify(at_most(1.5), module, timeout=0.05).outcome == "timeout"
    assert module.training
    module.average.bias.data.fill_(7)
    for thread in threading.enumerate():
        if thread.name == "propc-job":
            thread.join()
    assert module.training and module.average.bias.item() == 7


def test_an_attribute_that_no_call_mentions_is_left_alone():
    module = average_plus(lambda self, x: 0.0, replay_buffer=[])
    snapshot = Snapshot(module)
    module.replay_buffer.append("from another thread")
    assert not snapshot.restore() and module.replay_buffer


def test_a_module_may_print_to_a_stream_that_is_written_in_python(monkeypatch):
    class Stream(io.TextIOBase):
        def write(self, text):
            return os.getpid()

    monkeypatch.setattr(sys, "stdout", Stream())
    assert is_certified(average_plus(lambda self, x: print(x.shape) or 0.0), 1.01)


def test_a_weight_that_overrides_operators_is_refused():
    class Bumping(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result + bump(result) if function is nn.functional.linear else result

    module = average()
    module.weight = nn.Parameter(module.weight.detach().as_subclass(Bumping))
    with pytest.raises(propc.PropcError, match="of a subclass"):
        capture(module)


def test_an_eval_that_changes_weights_is_refused_and_undone():
    class Merging(nn.Linear):
        def eval(self):
            self.bias.data += 1
            return super().eval()

    module = Merging(2, 1)
    bias = module.bias.item()
    with pytest.raises(propc.PropcError, match="when it is put in eval mode"):
        capture(module)
    assert module.bias.item() == bias


def test_a_layer_may_be_moved_to_where_it_is():
    module = Function(lambda self, x: self.layer.to(x.device).float()(x), layer=average())
    assert [is_certified(module, limit) for limit in (1.01, 0.99)] == [True, False]


def test_a_wrapper_that_swaps_unnamed_arguments_is_refused(load):
    class Swapping(Forwarding):
        def forward(self, *args):
            return self.model(*args[::-1])

    with pytest.raises(propc.PropcError, match="not clear which input is which"):
        outcomes(load, Swapping(Excess()), SWAPPED, "y >= 0.9")


def test_a_wrapper_may_join_unnamed_arguments(load):
    class Joining(Forwarding):
        def forward(self, *args):
            first, second = args
            return self.model(torch.cat([first, 10 * second], 1))

    assert outcomes(load, Joining(average()), SWAPPED, "y >= 9.9", "y <= 9") == [True, False]


@pytest.mark.parametrize("container", [dict, namedtuple("Range", ["low", "high"])])
def test_outputs_are_bound_by_their_keys(load, container):
    module = Function(lambda self, x: container(low=x - 5, high=x + 5))
    declarations = "input x in [0, 1]\noutput high\noutput low\n"
    assert outcomes(load, module, declarations, "high >= 4", "high <= 0") == [True, False]


def test_an_optional_second_argument_is_not_guessed_at(load):
    class Scored(nn.Module):
        def forward(self, x, penalty=0.0):
            return x.sum(-1, keepdim=True) - penalty

    with pytest.raises(propc.PropcError, match=r"as \[1, 2\], and also as \[1, 1\] and \[1, 1\]"):
        outcomes(load, Scored(), SWAPPED, "y >= 1.9")
    spec = load(SWAPPED + "property p { require y >= 1.9 }")
    assert propc.certify(spec, Scored(), attack=False, input_shape=(2,)).certified


def test_a_batch_axis_is_not_guessed_at(load):
    declarations = "input x[2] in [0, 1]\noutput y[2]\n"
    with pytest.raises(propc.PropcError, match=r"one function on \[1, 2\] and another on \[2\]"):
        outcomes(load, Function(lambda self, x: x.flip(0)), declarations, "y[0] <= x[0] + 0.01")
    one_output = "input x[2] in [0, 1]\noutput y\n"
    assert outcomes(load, Function(lambda self, x: x.sum(0)), one_output, "y <= 2.1", "y <= 1.9") == [True, False]


def test_an_annotation_may_name_a_class_that_is_never_imported(load):
    class Excess(nn.Module):
        def forward(self, speed: Speeds, limit: Speeds):  # noqa: F821
            return speed - limit

    spec = load("input limit in [0, 1]\ninput speed in [2, 3]\noutput y\nproperty p { require y >= 0.9 }")
    assert propc.certify(spec, Excess()).certified
