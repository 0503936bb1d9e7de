"""No value leaves the trace unseen, and a module with state or randomness is refused."""

import contextlib
import contextvars
import copy
import ctypes
import datetime
import functools
import gc
import io
import itertools
import logging
import os
import pickle
import random
import secrets
import threading
import time
import types
import uuid
import warnings
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from modules import Function, average, average_plus, bump, capture, is_certified
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils import dlpack
from torch.utils.checkpoint import checkpoint

import propc
from propc.compiler.evaluation import Evaluator

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_refused(module, message):
    with pytest.raises(propc.PropcError, match=message):
        is_certified(module, 1.5)


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def on_a_thread(tensor):
    results = []
    thread = threading.Thread(target=lambda: results.append(tensor + 0))
    thread.start()
    thread.join()
    return results[0]


def through_an_array(tensor):
    array = np.zeros((1, 1), np.float32)
    torch.from_numpy(array).copy_(tensor)
    return float(array[0, 0])


def through_an_earlier_array(tensor):
    box = torch.zeros(1, 1)
    array = box.numpy()
    box += tensor
    return float(array[0, 0])


def through_zeros(tensor):
    box = torch.zeros(1, 1)
    box[:] = tensor
    return pickle.loads(pickle.dumps(box))


def through_data(tensor):
    box = torch.zeros(1, 1)
    box.data = tensor
    return box


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(_, tensor):
        return torch.from_numpy(tensor.detach().numpy().copy())


@torch.library.custom_op("propc_tests::relu", mutates_args=())
def custom_relu(self: torch.Tensor) -> torch.Tensor:
    return self.clone()


ESCAPES = {
    "tensor(data=)": (lambda t: torch.tensor(data=[t[0, 0]]), "`tensor`.*Python code reads"),
    "new_tensor": (lambda t: t.new_tensor([t[0, 0]]), "`new_tensor`"),
    "Tensor": (lambda t: torch.Tensor([t[0, 0]]), "Python code reads"),
    "full": (lambda t: torch.full((1,), t[0, 0]), "Python code reads"),
    "item": (lambda t: t.item(), "`item`"),
    "numpy": (lambda t: torch.from_numpy(t.numpy()), "`numpy`"),
    "asarray": (lambda t: float(np.asarray(t)[0, 0]), "`__array__`"),
    "dlpack": (lambda t: float(np.from_dlpack(t)[0, 0]), "dlpack"),
    "capsule": (lambda t: dlpack.from_dlpack(dlpack.to_dlpack(t)), "dlpack"),
    "data_ptr": (lambda t: ctypes.c_float.from_address(t.data_ptr()).value, "`data_ptr`"),
    "storage": (lambda t: t.storage()[0], "`storage`"),
    "set_": (lambda t: torch.zeros(1, 1).set_(t), "`set_`"),
    "repr": (lambda t: 5.0 * ("5." in repr(t)), "`__repr__`"),
    "format": (lambda t: float(f"{t[0, 0]}"), "`__format__`"),
    "pickle": (lambda t: pickle.loads(pickle.dumps(t)), "`__reduce_ex__`"),
    "deepcopy": (copy.deepcopy, "`__deepcopy__`"),
    "save": (saved_and_loaded, "cannot bound"),
    "apply_": (lambda t: t.apply_(lambda value: value), "`apply_`"),
    "map_": (lambda t: torch.zeros(1, 1).map_(t, lambda _, value: value), "`map_`"),
    "equal": (lambda t: 5.0 * (not torch.equal(t, torch.zeros(1, 1))), "`equal`"),
    "pool": (lambda t: ThreadPoolExecutor(1).submit(torch.relu, t).result(), "another thread"),
    "thread": (on_a_thread, "another thread"),
    "array": (through_an_array, "outlives the call"),
    "earlier array": (through_an_earlier_array, "outlives the call"),
    "zeros": (through_zeros, "Python code reads"),
    ".data =": (through_data, "swaps the memory"),
    "autograd function": (InNumpy.apply, "`numpy`"),
    "custom operator": (custom_relu, "no rule"),
    "negative view": (lambda t: -torch._neg_view(t), "another sign"),
    "conjugate view": (lambda t: (1j * -t).conj().imag, "complex"),
    "bytes": (lambda t: t.view(torch.int32).view(torch.float32), "another type"),
    "out=": (lambda t: torch.add(t, 0, out=torch.zeros(1, 1)), "`out=`"),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_value_cannot_leave_the_trace(name):
    escape, message = ESCAPES[name]
    assert_refused(average_plus(lambda self, x: escape(bump(x))), message)


@pytest.mark.parametrize("name", ESCAPES)
def test_a_failure_that_the_module_catches_is_still_a_refusal(name):
    def term(self, x):
        try:
            return ESCAPES[name][0](bump(x))
        except BaseException:
            return 0.0

    assert_refused(average_plus(term), "cannot bound|works round a failure|when it is traced")


def _overlapping_write(self, x):
    wide = x.repeat(2, 2)
    wide[:, 1:] += wide[:, :-1]
    return wide[:1, 3:]


def _duplicate_write(self, x):
    out = torch.zeros(1, 1)
    out[:, [0, 0]] = x
    return out


def _partly_filled(self, x):
    out = torch.empty(1, 2)
    out[:, 0] = x[:, 0]
    return out.sum(1)


UNDEFINED = {
    "empty": (lambda self, x: torch.empty(1), "uninitialised"),
    "empty_like": (lambda self, x: torch.empty_like(x)[:, :1].relu(), "uninitialised"),
    "partly filled": (_partly_filled, "uninitialised"),
    "resize_": (lambda self, x: x.clone().resize_(3)[2], "resizes"),
    "overlap": (_overlapping_write, "elements that it also writes"),
    "duplicates": (_duplicate_write, "one element twice"),
    "foreach": (lambda self, x: (torch._foreach_add_([x], 1.0) and 0.0) or 0.0, "`_foreach_add_`.*several tensors"),
    "foreach copy": (lambda self, x: torch._foreach_add([x], 1.0)[0][:, 0], "`_foreach_add`.*no rule"),
    "sparse": (lambda self, x: torch.ones(1, 2).to_sparse() @ x.T, "sparse"),
    "parameter as number": (lambda self, x: float(self.average.weight.data.numpy()[0, 0]), "depends on a parameter"),
    "type": (lambda self, x: bump(x) if type(x) is torch.Tensor else 0.0, "when it is traced"),
    "type as factor": (lambda self, x: bump(x) * (type(x) is torch.Tensor), "when it is traced"),
    "type as choice": (lambda self, x: [0 * x[:, :1], bump(x)][type(x) is torch.Tensor], "when it is traced"),
    "grad mode": (lambda self, x: bump(x) * torch.is_grad_enabled(), "with gradients than without"),
    "requires_grad": (lambda self, x: bump(x) if x.requires_grad else 0.0, "with gradients than without"),
    "inference mode": (lambda self, x: bump(x) * torch.is_inference_mode_enabled(), "asks `is_inference_mode"),
}


@pytest.mark.parametrize("name", UNDEFINED)
def test_a_result_that_the_graph_does_not_settle_is_refused(name):
    term, message = UNDEFINED[name]
    assert_refused(average_plus(term), message)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(_, tensor):
        return 2 * tensor


def _aliases(self, x):
    hidden = x + 1
    view, data = hidden.view(2, 1), hidden.data
    view[0] *= 3
    data.relu_().t_().unsqueeze_(0)
    return hidden + data.sum()


def _built_matrix(self, x):
    matrix = torch.empty(2, 2)
    row = matrix[0]
    matrix[1] = self.w[1]
    row.fill_(0.5)
    before = x @ matrix
    matrix[:, 1].mul_(3)
    return before + x @ matrix.T + row


def _scattered(self, x):
    out = x.new_empty(1, 3)
    out[:, [2]] = torch.ones(1)
    out[:, [1, 0]] = x
    return out


def _shared_array(self, x):
    array = np.zeros(2, np.float32)
    shift = torch.from_numpy(array)
    first = x + shift
    array[0] = 5
    return first + shift


def _catching(self, x):
    wide = x.expand(2, 2)
    try:
        return wide.view(-1)
    except RuntimeError:
        return wide.reshape(-1)


def _talking(self, x):
    warnings.warn("This is old.", stacklevel=1)
    logging.getLogger(__name__).warning("Called on %s.", x.shape)
    return x


RIGHT = {
    "aliases": _aliases,
    "built matrix": _built_matrix,
    "scattered": _scattered,
    "shared array": _shared_array,
    "catching": _catching,
    "talking": _talking,
    "as_strided": lambda self, x: torch.cat([x, -x], 1)[:, 2:].as_strided((2, 2), (1, 2), 0),
    "as_strided weight": lambda self, x: x @ self.w[1].as_strided((2, 2), (1, 2), 0),
    "autograd function": lambda self, x: Doubling.apply(x),
    "checkpoint": lambda self, x: checkpoint(torch.relu, x, use_reentrant=False),
    "same with gradients": lambda self, x: x.relu() if torch.is_grad_enabled() else functional.relu(x),
    "scalar sum": lambda self, x: x[0, 0].sum(0) + x[0, 1].amax(-1) + x[0, 0].mean() + x[0, 1].max(0).values,
    "scalar moves": lambda self, x: torch.stack([x[0, 0].flip(0), x[0, 1].clone(), x[0, 0].clamp(0, 1).abs()]),
    "vectors": lambda self, x: x[0] @ self.w + self.w @ x[0] + x[0] @ self.w[0] + self.w[1] @ x[0],
    "stacks": lambda self, x: x.expand(3, 1, 2) @ self.w.expand(3, 2, 2) + (self.w[None] @ x.T[None]).mT,
    "nothing": lambda self, x: torch.cat([x[:, :0].relu(), x, torch.zeros(1, 0)], 1) + x[:, :0].sum(),
    "masks": lambda self, x: x.masked_fill(self.w[0] > 0, 0.25) + x.expand(2, 2).tril() + torch.diag_embed(x),
    "types": lambda self, x: (x.double() * 0.1).float() + torch.arange(2) + torch.Tensor([1, 2]),
    "sizes": lambda self, x: x.split(torch.tensor([1, 1]).tolist(), 1)[int(torch.ones(()))],
    "slices": lambda self, x: x[:, : torch.ones((), dtype=torch.long)] + x[0, torch.tensor(1)],
    "weight's data": lambda self, x: x * self.w.data[0],
    "seeded generator": lambda self, x: x + float(np.random.default_rng(0).normal()),
}


@pytest.mark.parametrize("name", RIGHT)
def test_views_writes_and_odd_shapes_are_captured_rightly(name):
    module = Function(RIGHT[name], w=nn.Parameter(torch.tensor([[1.0, -2.0], [0.5, 3.0]])))
    model, points = capture(module), np.random.default_rng(1).normal(size=(8, 2))
    with torch.no_grad():
        expected = [module(torch.tensor(point[None]).float()).flatten() for point in points]
    np.testing.assert_allclose(Evaluator(model.net, np.float64).outputs(points.T).T, expected, atol=1e-5)


calls = 0
settings = types.ModuleType("settings")
settings.calls = 0
context = contextvars.ContextVar("calls", default=0)


def late(count):
    """Nothing in the first calls, which are all that a capture sees."""
    return 5.0 * (count > 100)


def _rebinding(self, x):
    old, self.last = self.last, bump(x).detach()
    return old


def _writing(self, x):
    old = self.last.clone()
    self.last.copy_(bump(x))
    return old


def _swapping_data(self, x):
    old = self.last.clone()
    self.last.data = bump(x)
    return old


def _growing_weight(self, x):
    self.average.weight.data *= 1.001
    return 0.0


def _first_input(self, x):
    if self.first is None:
        self.first = bump(x)
    return self.first


def _first_call(self, x):
    is_first, self.first = self.first is None, False
    return bump(x) * is_first


def _delay_line(self, x):
    out, self.old, self.last = self.old, self.last, bump(x)
    return out


def _attribute(self, x):
    self.calls += 1
    return late(self.calls)


def _tensor_counter(self, x):
    self.last = self.last + 1
    return 5.0 * (self.last > 100)


def _history(self, x):
    self.history.append(bump(x))
    return self.history[0] if len(self.history) > 100 else 0.0


def _ring(self, x):
    self.ring.rotate()
    return self.ring[0]


def _nested(self, x):
    self.config.inner["counts"][0] += 1
    return late(self.config.inner["counts"][0])


def _global(self, x):
    global calls
    calls += 1
    return late(calls)


def _other_module(self, x):
    settings.calls += 1
    return late(settings.calls)


def _default(self, x, seen=[]):  # noqa: B006
    seen.append(1)
    return late(len(seen))


def _context(self, x):
    context.set(context.get() + 1)
    return late(context.get())


@functools.cache
def singleton():
    return []


def _singleton(self, x):
    singleton().append(1)
    return late(len(singleton()))


def _thread_local(self, x):
    self.config.local.calls = getattr(self.config.local, "calls", 0) + 1
    return late(self.config.local.calls)


def _c_integer(self, x):
    self.config.integer.value += 1
    return late(self.config.integer.value)


def _closure():
    count = 0

    def term(self, x):
        nonlocal count
        count += 1
        return late(count)

    return term


class Counter:
    __slots__ = ("count",)
    total = 0

    def __init__(self):
        self.count = 0

    def own(self, module, x):
        self.count += 1
        return late(self.count)

    def shared(self, module, x):
        type(self).total += 1
        return late(self.total)


SEED = np.random.SeedSequence(0)


def _imported(self, x):
    from modules import NOTES

    NOTES.append(None)
    return late(len(NOTES))


def _in_holder(holder):
    def term(self, x):
        (counter,) = holder
        return counter.own(self, x)

    return term


STATEFUL = {
    "rebound buffer": (_rebinding, "from an earlier call"),
    "written buffer": (_writing, "outlives the call"),
    "swapped data": (_swapping_data, "swaps the memory"),
    "parameter": (_growing_weight, "outlives the call"),
    "first input": (_first_input, "from an earlier call"),
    "first call": (_first_call, "second call computes another function"),
    "delay line": (_delay_line, "keeps state"),
    "attribute": (_attribute, "each call changes `calls`"),
    "tensor counter": (_tensor_counter, "each call changes `last`"),
    "list": (_history, "each call changes `history`"),
    "deque": (_ring, "each call changes `ring`"),
    "nested array": (_nested, "writes to `inner`"),
    "global": (_global, "each call changes `calls`"),
    "other module": (_other_module, "each call changes `calls`"),
    "default argument": (_default, "each call changes `seen`"),
    "context variable": (_context, "context variable"),
    "cached list": (_singleton, "each call changes `singleton`"),
    "thread local": (_thread_local, "each call changes `calls`"),
    "C integer": (_c_integer, "writes to `integer`"),
    "closure": (_closure(), "each call changes `count`"),
    "slot": (Counter().own, "each call changes `count`"),
    "class attribute": (Counter().shared, "each call changes `total`"),
    "import in the call": (_imported, "each call changes `NOTES`"),
    "member of a set": (_in_holder({Counter()}), "each call changes `count`"),
    "key of a dictionary": (_in_holder({Counter(): 0}), "each call changes `count`"),
    "array of objects": (_in_holder(np.array([Counter()])), "each call changes `count`"),
    "children of a seed": (lambda self, x: late(SEED.spawn(1)[0].spawn_key[0]), "`spawn`.*keeps state"),
    "only with gradients": (lambda self, x: _attribute(self, x) if torch.is_grad_enabled() else 0, "`calls`"),
    "computed name": (lambda self, x: getattr(self, "yrotsih"[::-1]).append(0) or 0, "each call changes `history`"),
    "iterator": (lambda self, x: late(next(self.numbers)), "`numbers`.*iterator"),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_module_with_state_is_refused_and_left_as_it_was(name):
    term, message = STATEFUL[name]
    ring, counts = deque([0.0] * 200 + [5.0] + [0.0] * 200), np.zeros(1)
    config = types.SimpleNamespace(inner={"counts": counts}, local=threading.local(), integer=ctypes.c_int())
    parts = {"calls": 0, "first": None, "history": [], "old": torch.zeros(1, 1), "numbers": itertools.count()}
    module = average_plus(term, ring=ring, config=config, **parts)
    module.register_buffer("last", last := torch.zeros(1, 1))
    assert_refused(module, message)
    assert all(getattr(module, key) is part for key, part in parts.items())
    assert module.last is last and last.item() == 0 and module.average.weight.tolist() == [[0.5, 0.5]]
    assert module.history == [] and ring[200] == 5 and counts[0] == 0 and next(module.numbers) == 0
    assert calls == settings.calls == Counter.total == 0


def test_a_global_hook_with_state_is_refused():
    term = _closure()
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + term(module, args)):
        assert_refused(average(), "each call changes `count`")


DRAWS = {
    "torch": lambda self: torch.rand(()),
    "torch generator": lambda self: torch.rand((), generator=self.torch_generator),
    "dropout": lambda self: functional.dropout(torch.ones(()), 1e-9),
    "random": lambda self: random.random(),
    "random choice": lambda self: random.choice([0, 1]),
    "own Random": lambda self: random.Random().random(),
    "partial": lambda self: self.draw(),
    "numpy": lambda self: np.random.rand(),
    "numpy, imported inside": lambda self: __import__("numpy").random.rand(),
    "numpy generator": lambda self: self.generator.random(),
    "numpy RandomState": lambda self: self.legacy.rand(),
    "new numpy generator": lambda self: np.random.default_rng().random(),
    "urandom": lambda self: os.urandom(1)[0],
    "secrets": lambda self: secrets.randbelow(9),
    "uuid": lambda self: uuid.uuid4().int % 9,
    "time": lambda self: time.time(),
    "perf_counter": lambda self: time.perf_counter(),
    "datetime": lambda self: datetime.datetime.now().second,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_refused_even_if_it_changes_nothing(name):
    generators = {"generator": np.random.default_rng(0), "legacy": np.random.RandomState(0)}
    generators |= {"torch_generator": torch.Generator(), "draw": functools.partial(random.Random(0).random)}
    module = average_plus(lambda self, x: 5.0 * (float(DRAWS[name](self)) < -1), **generators)
    assert_refused(module, "is random|reads the clock")


@pytest.mark.parametrize("clock", [time.time, datetime.datetime.now])
def test_a_clock_that_a_c_function_calls_is_refused(clock):
    parts = {"now": functools.partial(clock), "first_seen": defaultdict(clock)}
    assert_refused(average_plus(lambda self, x: 5.0 * (self.now() is None), **parts), "reads the clock")
    assert_refused(average_plus(lambda self, x: 5.0 * (self.first_seen[0] is None), **parts), "reads the clock")


def test_a_file_that_numpy_reads_is_refused(tmp_path):
    np.zeros(1).tofile(path := tmp_path / "offset")
    assert_refused(average_plus(lambda self, x: float(np.fromfile(path)[0])), "asks the operating system")


def _lazy_cache(self, x):
    if self.cache is None:
        self.cache = self.average.weight.sum() / 4
    return self.cache


def _stash(self, x):
    self.cache = {"features": (x.relu(), x.shape)}
    return 0.25


@functools.cache
def quarter():
    return torch.ones(1) / 4


@pytest.mark.parametrize("term", [_lazy_cache, _stash, lambda self, x: quarter()])
def test_a_cache_or_a_value_that_is_never_read_is_no_state(term):
    module = average_plus(term, cache=None)
    assert is_certified(module, 1.26) and not is_certified(module, 1.24)
    assert module.cache is None and module(torch.ones(1, 2)).item() == 1.25


def test_a_hook_may_keep_the_latest_activation():
    module, seen = nn.Sequential(average()), {}
    module[0].register_forward_hook(lambda _, __, y: seen.update(latest=y))
    assert is_certified(module, 1.01) and not seen


def test_a_tensor_that_is_kept_out_of_reach_gets_its_data_back():
    remember = functools.cache(lambda tensor: [tensor])

    def term(self, x):
        remember(x[:, :1])
        return 0.0

    capture(average_plus(term))
    kept = [key[0] for table in gc.get_referents(remember) if isinstance(table, dict) for key in table]
    tensors = [tensor for tensor in kept if isinstance(tensor, torch.Tensor)]
    assert len(tensors) > 2 and all(type(tensor) is torch.Tensor and tensor.tolist() for tensor in tensors)


def test_a_pruned_module_keeps_its_own_weight():
    module = prune.l1_unstructured(average(), "weight", 1)
    weight = module.weight
    assert is_certified(module, 0.51) and module.weight is weight and module.training


def test_a_module_that_is_not_ready_is_refused_untouched():
    lazy = nn.LazyLinear(1)
    assert_refused(lazy, "has no values for `weight` yet")
    assert lazy.has_uninitialized_params()

    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 0.1 * (self.training - mode)
            return super().train(mode)

    module = Merging(2, 1)
    assert_refused(module, "changes `weight` when it is put in eval mode")
    assert is_certified(module.eval(), 9)


SHAPES = [(), (1,), (2,), (1, 2), (0,), (2, 0)]
UNARY = ["abs", "amax", "amin", "clone", "max", "mean", "min", "neg", "relu", "sum", "t", "tril", "zero_"]
ALONG_AXIS = ["amax", "amin", "cumsum", "flip", "max", "mean", "min", "roll", "squeeze", "sum", "unbind"]
BINARY = ["add", "add_", "clamp", "clamp_max", "copy_", "div", "fill_", "matmul", "maximum", "min", "mul_", "sub"]


def _first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("source", ["input", "weight"])
def test_an_operator_on_any_shape_is_right_or_refused(shape, source):
    weight = nn.Parameter(torch.tensor([[0.3, -1.7]]))

    def shaped(tensor, shape):
        return tensor.flatten()[: int(np.prod(shape))].reshape(shape).clone()

    operations = [lambda t, w, name=name: getattr(t, name)() for name in UNARY]
    operations += [lambda t, w, name=name: getattr(t, name)(-1) for name in ALONG_AXIS]
    for name, other in itertools.product(BINARY, [(), (2,)]):
        operations.append(lambda t, w, name=name, other=other: getattr(t, name)(shaped(w * 2, other)))
        operations.append(lambda t, w, name=name, other=other: getattr(shaped(w * 2, other), name)(t))
    point, captured = np.array([0.7, -0.4]), 0
    for operation in operations:

        def function(self, x, operation=operation):
            operand = shaped(x if source == "input" else self.w, shape)
            return torch.cat([x[0], _first(operation(operand, self.w)).flatten()])

        with contextlib.suppress(propc.PropcError):
            model = capture(Function(function, w=weight))
            found = Evaluator(model.net, np.float64).outputs(point[:, None])[:, 0]
            np.testing.assert_allclose(found, model.run(point), rtol=1e-5)
            captured += 1
    assert captured > len(operations) / 3
