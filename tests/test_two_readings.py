"""Text with two readings is refused, and each spelling that the error offers means what it says."""

import re

import pytest
from helpers import is_violated, meaning, mlp

import propc
from propc.compiler.passes import simplify_spec
from propc.speclang.spec_printer import format_spec

HEAD = 'param eps = 0.25\ninput x[2] in [-1, 1]\ninput z "ft" in [-1, 1]\noutput y[a, b, c]\n'


def spec_text(body, family=""):
    return f"{HEAD}property p {family} {{ {body} {'' if 'require' in body else 'require false'} }}"


def refusal(load, text, **options):
    with pytest.raises(propc.PropcError) as caught:
        load(text, **options)
    return caught.value


def spellings(error):
    """The first piece of code on each line of the hint."""
    return [re.search("`(.*?)`", line)[1] for line in error.hint.split("\n")]


def texts(spec):
    return [text for _, text in spec.requirements()]


def test_brightness_holds_at_two_points_and_fails_on_the_range(load):
    dip = mlp([([[1], [-1]], [-0.6, 0.6]), ([[1, 1]], [-0.05])])  # |x - 0.6| - 0.05
    text = "input x in [0, 1]\noutput y\nproperty p {{ assume {} require y > 0 }}"
    points, whole_range = spellings(refusal(load, text.format("exists b in [-0.2, 0.2]: x == 0.5 + b")))
    assert (points, whole_range) == ("b in {-0.2, 0.2}", "x - 0.5 in [-0.2, 0.2]")
    assert propc.certify(load(text.format(f"exists {points}: x == 0.5 + b")), dip).outcome == "certified"
    assert propc.certify(load(text.format(whole_range)), dip).outcome == "violated"


def test_the_range_that_is_offered_for_a_tensor_moves_its_elements_together(load):
    _, whole_range = spellings(refusal(load, spec_text("assume exists t in [0, 0.5]: [0, 0.25] - t == x")))
    spec = load(spec_text(f"assume {whole_range}"))
    points = [[-0.25, 0, 0], [-0.25, 0.25, 0], [0.25, 0.5, 0]]
    assert [is_violated(spec, point, [0] * 3) for point in points] == [True, False, False]


@pytest.mark.parametrize(
    "body",
    [
        "assume exists t in [-eps, eps]: z == t",
        "assume exists t in [0, 1]: z == t",
        "assume exists t in [1, -1]: z == t / 2",
        "assume exists t in 0.5 + eps * [-1, 1]: z == t",
        "assume exists t in [0, len(x)]: z == t",
        "assume exists i in range(2): exists t in [i - 1, i]: z == t",
        "assume exists t in [-z, z]: x[0] == value(t)",
        "assume exists t in x[0] + [-eps, eps]: x[1] == t",
        "assume exists t in [x[0], x[1]]: z == t",
        "let pair = [-0.2, 0.2] assume exists t in pair: z == t",
        "let pairs = [[0, 1], [-1, 0]] assume forall i in range(2): exists t in pairs[i]: x[i] == t",
        "assume forall pair in {[0, 1], [-1, 0]}: exists t in pair: z == t",
        "let at(r) = exists t in r: z == t assume at([0, 1])",
        "let e = [0.1, 0.2] assume exists t in [-e, e]: x == t",
        "let e = [0.1, 0.2] assume exists t in [e - eps, e + eps]: x == t",
        "require forall t in [-1, 1]: abs(y[0] - t) > 0.1",
        "require forall t in [0, 1]: y > 0",
        "let low = [0, 0] let high = [1, 1] assume exists t in [low, high]: x == t",
        "let e = [0.5, -0.5] assume exists t in [0.8 * e, 1.2 * e]: x == t",
        "let e = [0.5, 0.5] assume exists t in [max(e - eps, 0), min(e + eps, 1)]: x == t",
        "let e = [0.5, 0.5] let box = [e, e + eps] assume exists t in box: forall i in range(2): x[i] == t[i]",
        "let e = [0.5, 0.5] assume exists t in e + [[-eps, -eps], [eps, eps]]: x == t",
        "assume exists t in [[-0.2, 0], [0.2, 0]]: x[0] == t[0] and x[1] == t[1]",
        "assume exists t in [[-0.2], [0.2]]: z == t",
        "require forall t in [x - 1, x + 1]: abs(y[:2] - t) > 0.1",
        "require forall j in [0, 2]: forall t in [0, 1]: abs(y[j] - t) > 0.1",
        "require min(abs(y[0] - t) for t in [0, 1]) > 0.1",
    ],
)
def test_a_loop_over_two_real_numbers_is_refused(load, body):
    assert "reads like a range" in refusal(load, spec_text(body)).message


def test_a_pair_from_data_or_a_parameter_is_refused_and_can_be_indexed(load):
    points = meaning(load(spec_text("assume z == 0 or z == 0.5")))
    for head, options in (("data r\n", {"data": {"r": [0, 0.5]}}), ("param r = 1\n", {"defines": {"r": "[0, 0.5]"}})):
        loop, whole_range = spellings(refusal(load, head + spec_text("assume exists t in r: z == t"), **options))
        assert meaning(load(head + spec_text(f"assume exists {loop}: z == r[k]"), **options)) == points
        between = load(head + spec_text(f"assume {whole_range}"), **options)
        assert is_violated(between, [0, 0, 0.25], [0] * 3)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("forall j in [0, 2]: y[j] > 0", ["y[a] > 0", "y[c] > 0"]),
        ("forall j in [0, 1]: y[max(j + 1, 0)] > j", ["y[b] > 0", "y[c] > 1"]),
        ("forall j in [1, 2]: sum(y[:j]) > 0", ["y[a] > 0", "y[a] + y[b] > 0"]),
        ("forall i in range(3): forall j in [0, 1] if j > i: y[j] > 0", ["y[b] > 0"]),
        ("exists j in [0, 2]: argmax(y) == j", ["argmax(y) == a or argmax(y) == c"]),
        ("forall j in [a, c]: y[0] > j", ["y[a] > 0", "y[a] > 2"]),
        ("forall t in range(2): y[0] > t", ["y[a] > 0", "y[a] > 1"]),
        ("forall t in {\n-0.5,\n-1}: y[0] > t", ["y[a] > -0.5", "y[a] > -1"]),
        ("forall v in [y[a], y[c]]: v > 0", ["y[a] > 0", "y[c] > 0"]),
        ("forall v in y[:2] - x: v > 0", ["y[a] > x[0]", "y[b] > x[1]"]),
        ("forall row in [[1, 0], [0, 1]]: row @ y[:2] > 0", ["y[a] > 0", "y[b] > 0"]),
        ("forall row in [[1, 2], [3, 4]]: row @ y[:2] > 0", ["y[a] + 2 * y[b] > 0", "3 * y[a] + 4 * y[b] > 0"]),
        ("forall row in [[1, 0], [0, 1]]: y[:2] > row", ["y[:2] > [1, 0]", "y[:2] > [0, 1]"]),
        ("forall r in [[0, 1], [2, 3]]: y[a] not in r", ["y[a] not in [0, 1]", "y[a] not in [2, 3]"]),
        ("forall p in [[0, 1], [1, 2]]: y[p[0]] > y[p[1]]", ["y[a] > y[b]", "y[b] > y[c]"]),
        ("forall t in {x, x + 1}: y[:2] > t", ["y[:2] > x", "y[:2] > x + 1"]),
        ("forall v in [y[:2], y[1:]]: v > x", ["y[:2] > x", "y[1:] > x"]),
        ("forall i in range(2): y[i] > sum(x[i] for i in range(2))", ["y[:2] > sum(x)"]),
        ("x != [0, 1] or y[a] > 0", ["x[0] != 0 or x[1] != 1 or y[a] > 0"]),
        ("x not in {[0, 1]} or y[a] > 0", ["x[0] != 0 or x[1] != 1 or y[a] > 0"]),
        ("not (y[:2] > x)", ["y[a] <= x[0] or y[b] <= x[1]"]),
        ("forall k in [b]: argmax(y[:2] + 1) == k", ["y[b] > y[a]"]),
        ("argmax(y[1:]) == b - 1", ["y[b] >= y[c]"]),
        ("(y[:2] - [1, 2, 3][1:])[b] > 0", ["y[b] > 3"]),
        ("[y[a], y[b], 0][b] > 0", ["y[b] > 0"]),
        ("argmax([y[a], y[b]]) == b", ["y[b] > y[a]"]),
        ("forall k in [a, c]: y[k] > [1, 2, 3][[2, 1, 0]][k]", ["y[a] > 3", "y[c] > 1"]),
        ("y[:2] > [1 - 0.5, 1-0.5] and y[c] in [1 -eps, 1 +eps]", ["y[:2] > 0.5", "y[c] in [0.75, 1.25]"]),
        ("max(0,1-y[a]) < max(1,2,3)", ["y[a] > -2"]),
        ("sum(t * y[0] for t in [0.5, 2]) > 0", ["2.5 * y[a] > 0"]),
        ("forall i in range(2): forall j in range(i): y[j] > y[i]", ["y[a] > y[b]"]),
        ("forall i in range(2): sum(y[:i]) < y[c]", ["y[c] > 0", "y[c] > y[a]"]),
        ("forall j in range(2): y[j] > 0 implies z > 0", ["y[a] <= 0 or z > 0", "y[b] <= 0 or z > 0"]),
        ("argmax(y[:2]) == b", ["y[b] > y[a]"]),
        ("y[:2] >= [1,0]", ["y[a] >= 1", "y[b] >= 0"]),
        ("x > 0 implies y[:2] > 0", ["min(x) <= 0 or y[0:2] > 0"]),
    ],
)
def test_text_with_one_reading_is_accepted(load, body, expected):
    written_out = " ".join(f"require {text}" for text in expected)
    assert meaning(load(spec_text(f"require {body}"))) == meaning(load(spec_text(written_out)))


@pytest.mark.parametrize(
    "body", ["assume z == t", "assume abs(z - t) <= 0.1", "assume z <= t * x[0]", "require abs(y[0] - t) > 0.1"]
)
def test_a_family_over_two_numbers_needs_braces_if_it_leaves_a_gap(load, body):
    points, _ = spellings(refusal(load, spec_text(body, "for t in [0, 1]")))
    members = [meaning(load(spec_text(f"let t = {t} {body}")))[0] for t in (0, 1)]
    assert meaning(load(spec_text(body, f"for {points}"))) == members


def test_a_family_is_offered_its_range(load):
    error = refusal(load, spec_text("assume x > 0 assume z == 0.5 + t", "for t in [-eps, eps]"))
    assert spellings(error) == ["t in {-eps, eps}", "z - 0.5 in [-eps, eps]"]


@pytest.mark.parametrize(
    ("family", "body"),
    [
        ("t in [0.25, 0.5]", "assume abs(x) <= t"),
        ("t in [0, 2]", "require y[t] > 0"),
        ("t in [0, 2]", "assume z == points[t - 1]"),
        ("t in points", "assume z == t"),
        ("row in [[0, 0.1], [0.5, 0.2]]", "assume abs(z - row[0]) <= row[1]"),
        ("t in [[0.1, 0.2], [0.3, 0.4]]", "assume abs(x) <= t"),
    ],
)
def test_a_family_of_two_radii_indices_or_data_needs_none(load, family, body):
    assert len(meaning(load("data points\n" + spec_text(body, f"for {family}"), data={"points": [0.5, 1]}))) == 2


@pytest.mark.parametrize(
    ("condition", "inside", "outside"),
    [
        ("x in {0, 1}", [0, 1, 0], [0, 0.5, 0]),
        ("x in {[0, 0], [1, 1]}", [1, 1, 0], [0, 1, 0]),
        ("z not in {0, 1}", [0, 0, 0.5], [0, 0, 1]),
        ("x != 0", [0, 1, 0], [0, 0, 0]),
        ("x not in [-0.5, 0.5]", [0, 1, 0], [0, 0.5, 0]),
        ("x in [-1, -0.5] or x in [0.5, 1]", [1, 1, 0], [-1, 1, 0]),
        ("x <= -0.5 or x >= 0.5", [1, 1, 0], [-1, 1, 0]),
        ("x in [[0, 0], [1, 0.5]]", [1, 0.5, 0], [0.5, 1, 0]),
        ("z > 0 and forall j in range(0): x[j] > 0", [0, 0, 1], [0, 0, 0]),
    ],
)
def test_regions(load, condition, inside, outside):
    spec = load(spec_text(f"assume {condition}"))
    assert [is_violated(spec, point, [0] * 3) for point in (inside, outside)] == [True, False]


@pytest.mark.parametrize(
    ("keyword", "condition", "x", "y", "violations"),
    [
        ("require", "y not in [-1, 1]", [0, 0, 0], [0, 2, 2], [False, True]),
        ("require", "not y in [-1, 1]", [0, 0, 0], [0, 2, 2], [False, True]),
        ("require", "not y[:2] + 1 > 1", [0, 0, 0], [0, 2, 2], [False, True]),
        ("require", "not y > [0, 1, 1]", [0, 0, 0], [0, 2, 2], [False, True]),
        ("require", "not y[:2] > x", [0, 0, 0], [0, 2, 2], [False, True]),
        ("require", "not [y, y + 1] > [0, 1, 1]", [0, 0, 0], [0, 2, 2], [False, True]),
        ("require", "y not in [-1, [1, 1, 1.5]]", [0, 0, 0], [0, 2, 2], [False, True]),
        ("require", "y not in 2 * [[0, 0, 0], [1, 1, 1]]", [0, 0, 0], [1, 3, 3], [False, True]),
        ("require", "y in [0, 1] implies y in [0, 0.5]", [0, 0, 0], [1, 2, 2], [False, True]),
        ("assume", "x in {0} or x in {1}", [0, 1, 0], [0, 0, 0], [False, True]),
        ("assume", "x[0:2] == 0 or x[:2] in [0.5, 1]", [0, 1, 0], [0, 0, 0], [False, True]),
        ("assume", "x == 0 or [0.5, 0.6] <= x", [0, 1, 0], [0, 0, 0], [False, True]),
        ("require", "x != 0", [0, 1, 0], [0, 0, 0], [False, True]),
        ("require", "y > 0 implies y > 1", [0, 0, 0], [0, 1, 2], [False, True]),
        ("assume", "x == 0 or x == 1", [0, 1, 0], [0, 0, 0], [False, True]),
        ("assume", "x == 0 or 0.5 <= x", [0, 1, 0], [0, 0, 0], [False, True]),
        ("require", "exists j in range(3): y[j] > 0 implies z > 0", [0, 0, 0], [0, 1, 0], [False, True]),
    ],
)
def test_both_spellings_load_and_differ(load, keyword, condition, x, y, violations):
    offered = spellings(refusal(load, spec_text(f"{keyword} {condition}")))
    assert [is_violated(load(spec_text(f"{keyword} {text}")), x, y) for text in offered] == violations


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("require y[0] not in [1, 0]", "this range is empty"),
        ("assume z in [eps, -eps] or z > 0.5", "this range is empty"),
        ("require x[0] in [x[1] + 1, x[1]] implies y > 0", "this range is empty"),
        ("assume x in [[-1, 1], [-1, 1]]", "a range for each element"),
        ("let box = [[0, 0.5], [0, 1]] assume x in box", "a range for each element"),
        ("assume z in [[0, 0.1], [0.5, 1]]", "more elements than the value"),
        ("assume z not in [a, c]", "takes a range"),
        ("let r = range(2) assume z in r", "takes a range"),
        ("require forall j in range(3) if j in [0.5, 2]: y[j] > 0", "1 is in this range, but not in this list"),
        ("require forall j in range(3): eps in [j, j + 1] implies y[j] > 0", "0.25 is in this range"),
        ("assume exists j in range(2): j in [x[0], x[1]]", "may lie between"),
        ("require argmax(y[1:]) != b", "this label is an index among 3"),
        ("let lim = [1, 2, 3] require (y[1:] - lim[1:])[b] > 0", "this label is an index among 3"),
        ("let lim = [1, 2, 3] / 2 require argmax(y[::-1] * lim[:]) == a", "this label is an index among 3"),
        ("require (y[:-1] - y[1:])[b] > 0", "this label is an index among 3"),
        ("require (y[1:] - x[:])[b] > 0", "this label is an index among 3"),
        ("require argmax([y[c], y[b], 0]) == a", "this label is an index among 3"),
        ("require argmax([0, y[a], y[b], y[c]]) == a", "this label is an index among 3"),
        ("require argmax(y[[c, b, a]]) != a", "this label is an index among 3"),
        ("require argmin(-y[::-1] + 1) != a", "this label is an index among 3"),
        ("require argmax([y[b], y[a], y[c]]) != a", "this label is an index among 3"),
        ("require argmax(y[j] for j in [b, a, c]) != a", "this label is an index among 3"),
        ("require forall k in [b]: argmax(y[1:]) != k", "this label is an index among 3"),
        ("let losers = [a, b] require argmax(y[1:]) not in losers", "this label is an index among 3"),
        ("let rest = y[1:] require rest[b] > 0", "this label is an index among 3"),
        ("require argmax(y[1:]) != argmax(y)", "count from different scores"),
        ("require argmax(y[1:]) != argmax(y[:2])", "count from different scores"),
        ("require forall y in {2, 3}: y > 1", "`y` is already defined"),
        ("assume exists eps in {0.1, 0.2}: abs(x) <= eps", "`eps` is already defined"),
        ("require sum(y[b] for b in range(3)) > 0", "`b` is already defined"),
        ("let k = 1 let f(v) = forall k in range(3): v[k] > 0 require f(y)", "`k` is already defined"),
        ("require max(y,0,5) > 1", "`0,5` may be one number or two"),
        ("assume x <= [0.5 -0.2]", "`0.5 -0.2` may be one item or two"),
        ("assume z in {0, -0.5\n-0.2}", "`-0.5 -0.2` may be one item or two"),
        ("assume exists t in [-eps +eps]: z == t", "may be one item or two"),
        ("assume abs(z) <= [0.1, 0.5]", "with 2 constants at once"),
        ("require z != [0, 1] or y > 0", "some element"),
        ("let zero = not (x != 0) assume zero", "some element"),
        ("require (x == 0 or x == 1) implies y > 0", "element by element"),
        ("require max(y, 0,5) > 1", "`0,5` may be one number or two"),
        ("assume exists t in [0,1, 0,2]: z == t", "`0,1` may be one number or two"),
        (f"assume exists t in [{'0,5, ' * 9}1]: z == t", "`0,5` may be one number or two"),
        ("require y[0] in [0,05]", "`0,05` may be one number or two"),
        ("require x[0] != x[1] != z", "a chain of `!=`"),
        ("require z > 0 implies y > 0 and z < 0 implies y < 0", "may join two implications"),
        ("require not exists j in range(3): y[j] > 0 and z > 0", "inside the `exists` or after it"),
        ("assume z > 0 and forall j in range(2): x[j] > 0 or z < 0", "inside the `forall` or after it"),
        ("require forall j in range(2): x[j] > 0 implies y[j] > 0 and forall j in range(3): y[j] < 9", "or after it"),
        ("assume z > 0 require y > 0 assume z > 0.5 require y > 1", "would also narrow"),
        ("require forall j in range(3, 0): y[j] > 0", "never has an item"),
        ("require forall j in range(3) if j > 5: y[j] > 0", "never has an item"),
        ("require not (exists j in range(0): y[j] > 0)", "never has an item"),
        ("assume z > 0 or exists j in range(0): x[j] > 0", "never has an item"),
        ("require sum(y[2:1]) < 1", "never has an item"),
        ("require sum(y[j] for j in range(3, 0)) < 1", "never has an item"),
        ("require argmax(y) not in range(2, 0)", "never has an item"),
    ],
)
def test_other_text_with_two_readings_is_refused(load, body, message):
    assert message in refusal(load, spec_text(body)).message


def test_a_family_over_two_tensors_needs_braces(load):
    head = "let low = [0, 0]\nlet high = [1, 1]\n"
    points, _ = spellings(refusal(load, head + spec_text("assume x == t", "for t in [low, high]")))
    assert len(meaning(load(head + spec_text("assume x == t", f"for {points}")))) == 2


def test_a_family_cannot_hide_a_parameter(load):
    text = spec_text("assume abs(x) <= eps", "for eps in [0.1, 0.2, 0.3]")
    assert "`eps` is already defined" in refusal(load, text, defines={"eps": "0.9"}).message


def test_a_loop_may_take_a_name_that_is_not_in_force(load):
    first = "let each(eps) = forall z in range(2): eps[z] > 0\n"
    second = "property q { let k = 1 require y[k] > 0 }\nproperty r { require forall k in range(3): y[k] > 0 }"
    assert len(load(f"{first}{spec_text('require each(y)')}\n{second}").properties) == 3


def test_a_label_belongs_to_its_axis(load):
    head = "input x[speed, gap] in [0, 1]\noutput y[brake, gas]\noutput pairs[4]\n"
    for body in ("y[gap] > 0", "y[[speed]] > 0", "y[gap:] > 0", "argmax(y) == gap"):
        assert "but the tensor has [brake, gas]" in refusal(load, f"{head}property p {{ require {body} }}").message
    assert "labels [speed, gap]" in refusal(load, head + "property p for k in [speed] { require y[k] > 0 }").message
    assert texts(load(head + "property p { require argmax(pairs[2:]) == gas }")) == ["pairs[3] > pairs[2]"]


@pytest.mark.parametrize(
    ("left", "right"), [("p.y[:2]", "p.y[2:]"), ("p.y", "q.y[::-1]"), ("p.y[1:]", "q.y[1:]"), ("p.y[1:]", "p.x")]
)
def test_two_heads_or_a_symmetry_compare_places(load, left, right):
    load(f"input x[3] in [0, 1]\noutput y[4]\nproperty s {{ runs p, q require argmax({left}) == argmax({right}) }}")


def test_declared_pairs_are_refused_until_the_ends_have_names(load):
    rest = "\noutput y\nproperty p { require y > 0 }"
    assert "a range for each element" in refusal(load, f"input x[2] in [[0, 1], [0, 10]]{rest}").message
    arrays = load(f"let low = [0, 1]\nlet high = [0, 10]\ninput x[2] in [low, high]{rest}").matrices()
    assert (arrays["lower"].tolist(), arrays["upper"].tolist()) == ([[0, 1]], [[0, 10]])


def test_a_member_with_reversed_ends_is_refused(load):
    text = "data ends\n" + spec_text("require y[0] not in [ends[i, 0], ends[i, 1]]", "for i in range(2)")
    assert texts(load(text, data={"ends": [[0, 1], [2, 3]]})) == ["y[a] < 0 or y[a] > 1"]
    assert "this range is empty" in refusal(load, text, data={"ends": [[0, 1], [3, 2]]}).message


def test_a_decimal_comma_in_a_parameter_is_named(load):
    assert "`0.5`" in refusal(load, spec_text("assume z <= eps"), defines={"eps": "0,5"}).hint


def box(*ends):
    return " ".join(f"(>= X_{i} {low}) (<= X_{i} {high})" for i, (low, high) in enumerate(ends))


@pytest.mark.parametrize(
    "region",
    [
        f"(or (and {box((0, 0), (0, 0))}) (and {box((1, 1), (1, 1))}))",
        f"(and {box((-2, 2), (-2, 2))} (or (and (<= X_0 -1) (<= X_1 -1)) (and (>= X_0 1) (>= X_1 1))))",
        f"(or (and {box((1, 0), (0, 1))}) (and {box((2, 3), (2, 3))}))",
    ],
)
def test_a_query_is_printed_with_one_reading(load, region):
    declarations = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0"))
    query = load(f"{declarations}(assert {region})\n(assert (>= Y_0 0))")
    assert meaning(load(format_spec(simplify_spec(query.source)))) == meaning(query)
