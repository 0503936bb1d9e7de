"""Only the checker's result, with a replay on the user's own model, becomes "certified"."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property

import numpy as np
import onnx
import pytest
from checking import subjects
from helpers import DATA, cli, graph, identity, mlp

import propc
from propc.compiler import model as onnx_model
from propc.compiler.system import Models
from propc.runtime.checker import curves, network
from propc.runtime.checker.audit import Audit, InvalidStep
from propc.runtime.checker.ledger import Ledger
from propc.runtime.checker.network import Nonlinear
from propc.runtime.checker.steps import Split, Tighten
from propc.runtime.search import prover, task, turns
from propc.runtime.verdicts import judge
from propc.runtime.verdicts.outcomes import Verdict
from propc.speclang.frozen import Sealed

CASES = DATA / "cases"
# y is 5 at x = 0.3, and 0 from 0.001 away, so no replayed point gives a false proof away.
SPIKE = mlp([([[1], [-1]], [-0.3, 0.3]), ([[-1, -1]], [0.001]), ([[5000]], [0])])
HEAD = "input x output y "
FALSE = {
    "plain": HEAD + "property p { assume 0 <= x <= 1 require y <= 1 }",
    "first box": HEAD + "property p { assume 0 <= x <= 1 or 2 <= x <= 3 require y <= 1 }",
    "last box": HEAD + "property p { assume -3 <= x <= -2 or 0 <= x <= 1 require y <= 1 }",
    "one goal": HEAD + "property p { assume 0 <= x <= 1 require y >= -1 require y <= 1 require y <= 9 }",
    "family": HEAD + "property p for i in range(20) { assume 0 <= x + 5 - i <= 1 require y <= 1 }",
}


def wrap(monkeypatch, owner, name, change):
    """`change` gets what the method returns, and then its arguments."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: change(original(*given, **named), *given))


def shift_offsets(_, own, *rest):
    offsets = own.subject.claim.offsets
    offsets += 100


def zero_weights(_, own, *rest):
    for weight in own.subject.system.evaluator.weights.values():
        weight *= 0


def shrink_roots(_, own, *rest):
    own.subject.claim.root_ends = own.subject.claim.root_ends * 0


FAULTS = {
    "no first root": (task.Task, "roots_of", lambda roots, *_: roots[1:] if len(roots) > 1 else roots),
    "no last root": (task.Task, "roots_of", lambda roots, *_: roots[:-1] if len(roots) > 1 else roots),
    "no roots": (task.Task, "roots_of", lambda roots, *_: roots[:0]),
    "next member": (task.Task, "roots_of", lambda roots, own, _: (roots + 1) % len(own.subject.claim.root_ends)),
    "offsets": (task.Task, "__init__", shift_offsets),
    "weights": (task.Task, "__init__", zero_weights),
    "root boxes": (task.Task, "__init__", shrink_roots),
    "margins": (prover.Prover, "margins", lambda margins, *_: np.ones_like(margins)),
    "no search": (turns, "_unswept", lambda *_: iter(())),
}


@pytest.mark.parametrize("spec", FALSE)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_search_certifies_nothing_false(load, monkeypatch, fault, spec):
    wrap(monkeypatch, *FAULTS[fault])
    try:
        report = propc.certify(load(FALSE[spec]), SPIKE, attack=False, timeout=60)
    except (AttributeError, ValueError) as error:
        assert "read-only" in str(error) or "roots are not" in str(error)
    else:
        assert report.properties[5 if spec == "family" else 0].outcome != "certified"


def test_a_proof_over_the_reals_is_no_float32_proof(load, monkeypatch):
    original = task.Task.audit
    monkeypatch.setattr(task.Task, "audit", lambda own, roots, _: original(own, roots, "real"))
    with pytest.raises(ValueError, match="real arithmetic, not float32"):
        propc.certify(load(HEAD + "property p { assume 0 <= x <= 1 require y <= 9 }"), SPIKE)


def test_the_search_cannot_settle_a_requirement_as_certified(load):
    spec = load(FALSE["plain"]).compiled
    (entry,) = judge.Judge(spec, Models(spec, SPIKE)).entries
    with pytest.raises(ValueError, match="only the judge"):
        entry.settle(0, Verdict("certified"))
    assert isinstance(entry.verdicts, tuple)


def writable_parts(value, path, seen):
    """Whatever could be changed through public names alone."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, np.ndarray):
        yield from [path] if value.flags.writeable else []
    elif isinstance(value, list | dict | set):
        yield path
    elif isinstance(value, tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from writable_parts(item, f"{path}[]", seen)
    elif hasattr(value, "indptr"):
        yield from writable_parts((value.data, value.indices, value.indptr), path, seen)
    elif isinstance(value, Sealed) or is_dataclass(value):
        names = [field.name for field in fields(value) if field.compare] if is_dataclass(value) else list(vars(value))
        names += [name for name, own in vars(type(value)).items() if isinstance(own, cached_property)]
        for name in set(names) - {"evaluator", "layers", "models"}:  # Only the search reads these.
            yield from () if name.startswith("_") else writable_parts(getattr(value, name), f"{path}.{name}", seen)


@pytest.mark.parametrize("largest_sparse", [0, 1 << 23])
def test_nothing_that_the_search_sees_of_the_checker_is_writable(load, monkeypatch, largest_sparse):
    monkeypatch.setattr(network, "_LARGEST_SPARSE", largest_sparse)
    model = graph([("Conv", "x w", "c"), ("Relu", "c", "y")], {"x": [1, 1, 3]}, {"w": np.ones((1, 1, 2))})
    text = "data d input x[3] in [0, 1] output y[2] property p for i in range(2) {"
    given = np.array([0.5, 0.25])
    spec = load(text + "assume x[0] <= d[i] or sum(x) <= 1 require y[0] < 3 or y[1] < d[i] }", data={"d": given})
    (subject,) = subjects(spec, model)
    audit = subject.audit(np.arange(2), "float32")
    audit.apply(Tighten(np.arange(2), np.array([1, 0])))
    assert list(writable_parts((subject, audit, audit.log()), "", {})) == []
    assert given.flags.writeable
    with pytest.raises(AttributeError, match="read-only"):
        audit.walk.rounding = None


def test_results_and_loans_count_only_where_they_came_from(load):
    (easy,) = subjects(load(HEAD + "property p { assume 2 <= x <= 3 require y <= 1 }"), SPIKE)
    (hard,) = subjects(load(FALSE["plain"]), SPIKE)
    root = np.zeros(1, np.int64)
    result = easy.result(easy.audit(root, "float32"))
    with pytest.raises(ValueError, match="another claim"):
        Ledger(hard).enter(result)
    with pytest.raises(propc.PropcError, match="another model or spec"):
        Ledger(hard).enter(easy.portable(result))
    with pytest.raises(KeyError):
        hard.result(Audit(easy.claim, easy.network, "float32", root))

    audit, other = hard.audit(root, "float32"), hard.audit(root, "float32")
    halves = audit.apply(Split(root, root, np.array([0.5])))
    borrowed = hard.borrow(hard.lend(audit, halves[1:]), None)
    with pytest.raises(KeyError):
        hard.result(borrowed)
    with pytest.raises(InvalidStep, match="not those of a loan"):
        hard.take_back(other, hard.repay(borrowed))
    assert hard.take_back(audit, hard.repay(borrowed)).tolist() == halves[1:].tolist()


def test_a_function_without_an_entry_raises(load, monkeypatch, tmp_path):
    model, spec = (
        graph([("Tanh", "x", "y")], {"x": [1]}),
        load(HEAD + "property p { assume 0 <= x <= 1 require y < 2 }"),
    )
    propc.certify(spec, model).save_certificate(tmp_path / "p.cert")
    monkeypatch.delitem(curves.CURVES, "tanh")
    with pytest.raises(NotImplementedError, match="no entry for the function `tanh`"):
        propc.check(tmp_path / "p.cert", spec, model)


def gaussian(z):
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


GELU = curves.Curve(
    lambda z: z * np.vectorize(math.erfc)(-z / 2**0.5) / 2, lambda z: gaussian(z) * (2 - z * z), (-2, 0, 2)
)


@pytest.mark.parametrize("name", [*curves.CURVES, "gelu"])
def test_each_curve_is_enclosed_between_the_points_of_its_grid(monkeypatch, name):
    monkeypatch.setitem(curves.CURVES, "gelu", GELU)
    random = np.random.default_rng(0)
    lower = random.uniform(0.01 if name in ("log", "sqrt", "reciprocal") else -9, 3, (1, 60))
    upper = lower + 10 ** random.uniform(-2, 1.3, lower.shape)
    below, above, floor, ceiling, least, most = curves.curve_lines(Nonlinear(1, (0,), name, 0), lower, upper, 0, 1e-14)
    points = lower + (upper - lower) * np.linspace(0, 1, 2001)[:-1, None]
    values = curves.CURVES[name].value(points)
    assert ((least <= values) & (values <= most)).all()
    assert ((below * points + floor <= values) & (values <= above * points + ceiling)).all()


PATHS = {
    "plain": ("property p { assume 99 <= x <= 101 require y <= 200 }", {}),
    "no attack": ("property p { assume 99 <= x <= 101 require y <= 200 }", {"attack": False}),
    "family": ("property p for i in range(20) { assume abs(x - 30 - 2 * i) <= 1 require y <= 200 }", {}),
    "last member": ("property p for i in range(300) { assume abs(x + 238 - i) <= 0.5 require y <= 200 }", {}),
    "workers": ("property p for i in range(20) { assume abs(x - 30 - 2 * i) <= 1 require y <= 200 }", {"jobs": 2}),
}


@pytest.mark.parametrize("path", PATHS)
def test_every_path_compares_the_import_inside_the_region(load, monkeypatch, tmp_path, path):
    text, options = PATHS[path]
    spec, model = load(HEAD + text), identity(1)
    propc.certify(spec, model, **options).save_certificate(tmp_path / "p.cert")
    assert propc.check(tmp_path / "p.cert", spec, model).accepted
    wrap(monkeypatch, onnx_model.Model, "run", lambda y, _, x: y + 5 * (x > 60.6))
    with pytest.raises(propc.PropcError, match="differs from the original"):
        propc.certify(spec, model, **options)
    with pytest.raises(propc.PropcError, match="differs from the original"):
        propc.check(tmp_path / "p.cert", spec, model)


@pytest.mark.parametrize("members", ["", "for i in range(20)"])
def test_every_path_replays_before_it_answers(load, monkeypatch, tmp_path, members):
    """Over the reals y = x, and in float32 y = 0."""
    model = onnx.load(DATA / "edge_cases" / "float32_absorption" / "model.onnx")
    spec = load(f"arithmetic real input x in [0.25, 0.5] output y property p {members} {{ require y > 0.1 }}")
    assert {prop.outcome for prop in propc.certify(spec, model, attack=False).properties} == {"violated"}
    with monkeypatch.context() as patch:
        patch.setattr(judge, "suspects", lambda *_: ())
        propc.certify(spec, model, attack=False).save_certificate(tmp_path / "p.cert")
    (checked,) = propc.check(tmp_path / "p.cert", spec, model).properties
    assert "the model itself breaks" in checked.reason


@pytest.mark.parametrize(
    "prop",
    [
        "p { assume x[0] >= 2",
        "p { assume x[0] > 0 and x[0] <= 0",
        "p { assume x[0] + x[1] >= 3",
        "p for i in range(40) { assume x[0] >= i / 20",
        "p for i in range(40) { assume i < 3",
    ],
)
def test_check_refuses_an_empty_region_as_certify_does(load, prop):
    case = CASES / "empty-region"
    spec = load(f"input x[2] in [-1, 1] output y[2] property {prop} require y[0] <= 100 }}")
    with pytest.raises(propc.PropcError, match="is empty"):
        propc.certify(spec, case / "controller.onnx")
    with pytest.raises(propc.PropcError, match="is empty"):
        propc.check(case / "other.cert", spec, case / "controller.onnx")


def test_members_that_their_data_leave_empty_are_refused(load):
    text = "data k input x in [0, 1] output y property p for i in range(9) { assume k[i] == 0 require y <= 2 }"
    with pytest.raises(propc.PropcError, match=r"`p\[1\]` is empty"):
        propc.certify(load(text, data={"k": np.array([0] + [1] * 8)}), SPIKE)


def test_an_empty_region_is_refused_where_exact_arithmetic_gives_up(load):
    text = (
        "input x[10] in [0, 1] output y[10] property p { assume sum(abs(x - 0.5)) <= 0.1 and x[0] >= %s require y < 2 }"
    )
    model = graph([("Relu", "x", "y")], {"x": [10]})
    with pytest.raises(propc.PropcError, match="is empty"):
        propc.certify(load(text % 0.61), model)
    assert propc.certify(load(text % 0.6), model).certified


def test_check_refuses_another_type_as_certify_does(load):
    case = CASES / "empty-region"
    spec = load("arithmetic float64 input x[2] in [-1, 1] output y[2] property p { require y[0] <= 100 }")
    with pytest.raises(propc.PropcError, match="about float64"):
        propc.check(case / "other.cert", spec, case / "controller.onnx")


@pytest.mark.parametrize(
    ("comparison", "is_sat"), [("> Y[0,0] 0.1", False), (">= Y[0,0] 0.1", True), ("> Y[0,0] 0.09", True)]
)
def test_rounding_a_pinned_real_input_makes_no_witness(tmp_path, comparison, is_sat):
    case = CASES / "real-pinned"
    query = (case / "real_pinned_tie.vnnlib").read_text().replace("> Y[0,0] 0.1", comparison)
    (tmp_path / "q.vnnlib").write_text(query)
    lines = cli("verify", tmp_path / "q.vnnlib", "--network", case / "relu.onnx").stdout.splitlines()
    assert lines[:4] == ["sat", "X real [1,2]", "0.1", "0.7"] if is_sat else lines == ["unsat"]


NO_RULE = graph([("Softsign", "x", "y")], {"x": [1]})


def test_an_operator_without_a_rule_is_named_before_any_search(load, monkeypatch, capsys):
    spec = load(HEAD + "property p { assume 0 <= x <= 1 require y < 2 }")
    monkeypatch.setattr(turns, "_unswept", lambda *_: iter(()))
    (requirement,) = propc.certify(spec, NO_RULE, progress=True).requirements
    assert (requirement.outcome, "Softsign" in requirement.reason) == ("unknown", True)
    assert "Softsign" in capsys.readouterr().err
    (finding,) = spec.lint(NO_RULE)
    assert (finding.severity, "Softsign" in str(finding)) == ("warning", True)


@pytest.mark.parametrize(
    ("nodes", "claim", "reason"),
    [
        ([("Sub", "x x", "d"), ("Sqrt", "d", "y")], "y < 100", "overflow or an undefined value"),
        ([("Add", "x large", "s"), ("Sub", "s large", "d"), ("Tanh", "d", "y")], "y > -0.5", "rounding of float32"),
        ([("Tanh", "x", "t"), ("Sub", "t t", "y")], "y <= 0", "within rounding of zero"),
    ],
)
def test_the_reason_for_unknown_is_the_real_one(load, nodes, claim, reason):
    model = graph(nodes, {"x": [1]}, {"large": 1e8})
    report = propc.certify(load(f"input x in [0.25, 0.5] output y property p {{ require {claim} }}"), model, timeout=60)
    assert report.outcome == "unknown"
    assert reason in report.requirements[0].reason
