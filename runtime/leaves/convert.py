"""Turns a verifier's dump of its terminal boxes into a leaf artifact."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from propc.runtime.leaves.artifact import FORMAT, Artifact, Box, Leaf, leaf_fields, ordered_box, parse_artifact
from propc.runtime.leaves.fields import Field, documents
from propc.speclang.arguments import Kind, checks_arguments
from propc.speclang.errors import PropcError, Source
from propc.speclang.files import StrPath, make_folder, protecting, read_source, write_atomically

OUTPUT_VARIABLE = "ABCROWN_ARTIFACT_OUT"

_Names = tuple[str, ...]
_LISTS = ("leaves", "domains", "verified_domains", "terminal_domains")
_LEAF_ENDS = (
    ("lo", "input_lo", "x_L", "x_l", "domain_lo", "lower"),
    ("hi", "input_hi", "x_U", "x_u", "domain_hi", "upper"),
)
_BOUNDS = ("lb", "lower_bound", "lower_bounds", "output_lb", "margin_lb")
_THRESHOLDS = ("threshold", "thresholds", "rhs", "unsafe_threshold")
_DEFAULT_THRESHOLDS = ("default_threshold", "threshold", "thresholds", "rhs")
_ROOT_OBJECTS = ("root", "input_box")
_ROOT_OBJECT_ENDS = ("lo", "x_L", "lower"), ("hi", "x_U", "upper")
_ROOT_ENDS = ("root_lo",), ("root_hi",)
_TOP_ENDS = (*_ROOT_ENDS[0], *_LEAF_ENDS[0]), (*_ROOT_ENDS[1], *_LEAF_ENDS[1])
_PAIR = Kind("a pair of lower and upper ends", lambda root: isinstance(root, Sequence | np.ndarray) and len(root) == 2)


@dataclass(frozen=True, slots=True)
class Conversion:
    artifact: Artifact
    path: Path
    root_is_envelope: bool  # Then the root may be smaller than the property's box.


@checks_arguments()
@protecting()
def convert(
    dump: StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]],
    out: StrPath | None = None,
    *,
    root_lo: ArrayLike | None = None,
    root_hi: ArrayLike | None = None,
) -> Conversion:
    """Write the artifact for `dump`: a file, or the same data in memory, where arrays may stand for lists."""
    if not (target := out or os.environ.get(OUTPUT_VARIABLE)):
        raise PropcError("no output file is named", hint=f"give `-o FILE`, or set {OUTPUT_VARIABLE}")
    given = _box(_parse(_as_json({"root_lo": root_lo, "root_hi": root_hi}, "the options")), _ROOT_ENDS)
    source = read_source(dump) if isinstance(dump, str | os.PathLike) else _as_json(dump, "the dump")
    top = _parse(source)
    tag = top.value.get("format") if isinstance(top.value, dict) else None
    is_tagged = isinstance(tag, str) and tag.startswith(FORMAT.partition("_v")[0])
    if is_tagged and not (given and tag == FORMAT):
        artifact, is_envelope, text = parse_artifact(top), False, source.text.strip()
    else:
        artifact, is_envelope = _from_dump(top, given)
        text = json.dumps(artifact.document())
    make_folder(Path(target).parent)
    write_atomically({Path(target): f"{text}\n".encode()})
    return Conversion(artifact, Path(target), is_envelope)


@checks_arguments(root=_PAIR)
def write_artifact(
    path: StrPath, root: tuple[ArrayLike, ArrayLike], lo: ArrayLike, hi: ArrayLike, lb: ArrayLike, threshold: ArrayLike
) -> Artifact:
    """Write leaves given as arrays with a row each. `threshold` is broadcast to the shape of `lb`."""
    try:
        rows = zip(
            np.asarray(lo), np.asarray(hi), np.asarray(lb), np.broadcast_to(threshold, np.shape(lb)), strict=True
        )
        leaves = [dict(zip(("lo", "hi", "lb", "threshold"), row, strict=True)) for row in rows]
    except (ValueError, TypeError) as error:
        raise PropcError(f"lo, hi, lb and threshold need one row for each leaf: {error}") from error
    return convert(leaves, path, root_lo=root[0], root_hi=root[1]).artifact


def _as_json(data: object, name: str) -> Source:
    try:
        return Source(name, json.dumps(data, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise PropcError(f"{name} may hold only dicts, lists, numbers and arrays: {error}") from error


def _parse(source: Source) -> Field:
    """JSON Lines become an array."""
    values = [value for value, _ in documents(source)]
    return Field(values if len(values) > 1 else values[0], source.name)


def _present(record: Field, names: _Names) -> list[Field]:
    members = record.members()
    return [record[name] for name in names if members.get(name) is not None]


def _agreed[T](synonyms: Iterable[Field], read: Callable[[Field], T]) -> T | None:
    readings = [(field, read(field)) for field in synonyms]
    for field, reading in readings[1:]:
        if reading != readings[0][1]:
            raise field.error(f"disagrees with {readings[0][0].path}")
    return readings[0][1] if readings else None


def _missing(record: Field, what: str, names: _Names) -> PropcError:
    return record.error(f"has no {what}", f"name it {' or '.join(f'`{name}`' for name in names)}")


def _box(record: Field, ends: tuple[_Names, _Names], size: int | None = None) -> Box | None:
    lows, highs = (_present(record, names) for names in ends)
    if not (lows or highs):
        return None
    for fields, names, end in zip((lows, highs), ends, ("lower", "upper"), strict=True):
        if not fields:
            raise _missing(record, f"{end} end for its half of a box", names)
        if fields[1:]:
            _agreed(fields, Field.numbers)
    return ordered_box(lows[0], highs[0], size)


def _required_box(record: Field, ends: tuple[_Names, _Names], size: int | None = None) -> Box:
    if not (box := _box(record, ends, size)):
        raise record.error("has no box: `lo` and `hi` are expected")
    return box


def _root(record: Field, ends: tuple[_Names, _Names]) -> Box | None:
    named = _agreed(_present(record, _ROOT_OBJECTS), lambda field: _required_box(field, _ROOT_OBJECT_ENDS))
    return named or _box(record, ends)


def _leaf(record: Field, defaults: list[Field], size: int | None) -> Leaf:
    if lists := _present(record, _LISTS):
        raise lists[0].error("is a list of leaves inside a leaf")
    box = _required_box(record, _LEAF_ENDS, size)
    lb = _agreed(_present(record, _BOUNDS), lambda field: _vector(field, None))
    if not lb:
        raise _missing(record, "lower bound", _BOUNDS)
    threshold = _agreed(_present(record, _THRESHOLDS) or defaults, lambda field: _vector(field, len(lb)))
    if threshold is None:
        raise _missing(record, "threshold", _THRESHOLDS)
    margins = [bound - limit for bound, limit in zip(lb, threshold, strict=True)]
    if not 0 < (margin := max(margins)) < math.inf:
        raise record.error(f"has no positive, finite margin: the largest lb - threshold is {margin}")
    return Leaf(box, lb, threshold, margins.index(margin), margin)


def _vector(field: Field, length: int | None) -> list[float]:
    return field.numbers(length) if isinstance(field.value, list) else [field.number()] * (length or 1)


def _from_dump(top: Field, root: Box | None) -> tuple[Artifact, bool]:
    """The artifact, and whether its root is only the leaves' envelope."""
    defaults: list[Field] = []
    if isinstance(top.value, list):
        records = leaf_fields(top)
    else:
        defaults = _present(top, _DEFAULT_THRESHOLDS)
        if lists := _present(top, _LISTS):
            _agreed(lists, lambda field: field.value)
            records, root = leaf_fields(lists[0]), root or _root(top, _TOP_ENDS)
        else:
            records = [top]
    if not root:
        # A root that only the leaves state still outranks their envelope.
        for record in records:
            if (own := _root(record, _ROOT_ENDS)) and own != (root := root or own):
                raise record.error("has a root that disagrees with an earlier leaf's")
    size = len((root or _required_box(records[0], _LEAF_ENDS)).lo)
    if isinstance(top.value, dict):
        top.require_if_given("input_dim", size)
    leaves = tuple(_leaf(record, defaults, size) for record in records)
    return Artifact(root or _envelope(leaves), leaves), not root


def _envelope(leaves: Sequence[Leaf]) -> Box:
    lo, hi = np.min([leaf.box.lo for leaf in leaves], axis=0), np.max([leaf.box.hi for leaf in leaves], axis=0)
    return Box(lo.tolist(), hi.tolist())
