"""The leaf artifact, and the rules for a well-formed one."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from propc.runtime.leaves.fields import Field, read_json
from propc.speclang.files import StrPath

FORMAT = "abcrown_leaf_artifact_v0_1"
_LEAF_KEYS = {"lo", "hi", "lb", "threshold", "witness_idx", "witness_margin"}


@dataclass(frozen=True, slots=True)
class Box:
    lo: list[float]
    hi: list[float]

    def contains(self, inner: Box) -> bool:
        ends = zip(self.lo, inner.lo, inner.hi, self.hi, strict=True)
        return all(first <= lo <= hi <= last for first, lo, hi, last in ends)


@dataclass(frozen=True, slots=True)
class Leaf:
    box: Box
    lb: list[float]
    threshold: list[float]
    witness_idx: int | None = None
    witness_margin: float | None = None


@dataclass(frozen=True, slots=True)
class Artifact:
    root: Box
    leaves: tuple[Leaf, ...]

    def document(self) -> dict[str, Any]:
        def entry(leaf: Leaf) -> dict[str, Any]:
            witness = {"witness_idx": leaf.witness_idx, "witness_margin": leaf.witness_margin}
            given = {name: value for name, value in witness.items() if value is not None}
            return {"lo": leaf.box.lo, "hi": leaf.box.hi, "lb": leaf.lb, "threshold": leaf.threshold, **given}

        root = {"lo": self.root.lo, "hi": self.root.hi}
        return {"format": FORMAT, "input_dim": len(self.root.lo), "root": root, "leaves": list(map(entry, self.leaves))}


def ordered_box(lo: Field, hi: Field, size: int | None) -> Box:
    low = lo.numbers(size)
    high = hi.numbers(len(low))
    for axis, (first, last) in enumerate(zip(low, high, strict=True)):
        if first > last:
            raise lo.error(f"and {hi.path} are reversed at coordinate {axis}: {first} > {last}")
    return Box(low, high)


def endpoint_box(field: Field, size: int) -> Box:
    if "center" in field.members() or "eps" in field.members():
        raise field.error("is given by `center` and `eps`, but `lo` and `hi` are expected")
    field.require_if_given("dim", size)
    return ordered_box(field["lo"], field["hi"], size)


def leaf_fields(leaves: Field) -> list[Field]:
    if not (items := leaves.items()):
        raise leaves.error("must hold at least one leaf")
    return [Field(item.value, f"{leaves.origin}: leaf {number}", "leaf") for number, item in enumerate(items)]


def _leaf(field: Field, size: int) -> Leaf:
    box, lb = endpoint_box(field, size), field["lb"].numbers()
    threshold = field["threshold"].numbers(len(lb))
    index, margin = field.optional("witness_idx"), field.optional("witness_margin")
    field.require_finite_besides(*_LEAF_KEYS)
    return Leaf(box, lb, threshold, index.natural() if index else None, margin.number() if margin else None)


def _plain_leaves(values: Any, size: int) -> tuple[Leaf, ...] | None:
    """What `_leaf` gives for each, read in bulk. None unless all are well-formed and alike."""
    try:
        if type(values) is not list or not all(type(leaf) is dict and leaf.keys() <= _LEAF_KEYS for leaf in values):
            return None
        columns = [[leaf[key] for leaf in values] for key in ("lo", "hi", "lb", "threshold")]
        indices, margins = ([leaf.get(key) for leaf in values] for key in ("witness_idx", "witness_margin"))
        given = [margin for margin in margins if margin is not None]
        rows = list(chain(*columns, [given]))
        if set(map(type, rows)) != {list} or not set(map(type, chain.from_iterable(rows))) <= {int, float}:
            return None
        lo, hi, lb, threshold, _ = arrays = [np.array(column, np.float64) for column in (*columns, given)]
    except KeyError, ValueError:
        return None
    is_shaped = lo.shape == hi.shape == (len(values), size) and lb.shape == threshold.shape
    if not (is_shaped and all(np.isfinite(array).all() for array in arrays) and (lo <= hi).all()):
        return None
    if not all(index is None or (type(index) is int and index >= 0) for index in indices):
        return None
    margins = [margin if margin is None else float(margin) for margin in margins]
    boxes = map(Box, lo.tolist(), hi.tolist(), strict=True)
    return tuple(map(Leaf, boxes, lb.tolist(), threshold.tolist(), indices, margins, strict=True))


def parse_artifact(top: Field) -> Artifact:
    tag = top.optional("format")
    if not tag or tag.value != FORMAT:
        hint = "`propc leaves convert` reads a raw dump, and `--kind` picks the checker of a bound certificate"
        raise top.error(f'must have "format": "{FORMAT}"', hint)
    size = top["input_dim"].natural()
    root = endpoint_box(top["root"], size)
    if (input_box := top.optional("input_box")) and endpoint_box(input_box, size) != root:
        raise input_box.error("disagrees with root")
    top["root"].require_finite_besides("lo", "hi")
    top.require_finite_besides("format", "input_dim", "root", "leaves")
    leaves = _plain_leaves(top["leaves"].value, size)
    return Artifact(root, leaves or tuple(_leaf(field, size) for field in leaf_fields(top["leaves"])))


def read_artifact(path: StrPath) -> Artifact:
    return parse_artifact(read_json(path))


def sample_artifact() -> Artifact:
    """True bounds on `2 + a - b` and `a`, over three boxes that tile 0 <= a <= 2, 0 <= b <= 2."""
    leaves = (
        Leaf(Box([0.0, 0.0], [1.0, 1.0]), [1.0, 0.0], [-0.5, 0.5], 0, 1.5),
        Leaf(Box([0.0, 1.0], [1.0, 2.0]), [0.0, 0.0], [-0.5, 0.5], 0, 0.5),
        Leaf(Box([1.0, 0.0], [2.0, 2.0]), [1.0, 1.0], [-0.5, 0.5], 1, 0.5),
    )
    return Artifact(Box([0.0, 0.0], [2.0, 2.0]), leaves)
