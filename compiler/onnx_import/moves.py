"""Operators that only move elements.

Running one on element numbers shows where each goes, with every attribute and opset treated as ONNX Runtime does.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from propc.compiler import enclosure
from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import (
    Computed,
    Known,
    Run,
    Unsupported,
    Value,
    is_computed_integer,
    known,
    number,
    numbered,
)
from propc.speclang.numbers import Array

_OF_ONE_TENSOR = ["DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Reshape", "Resize"]
_OF_ONE_TENSOR += ["Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Upsample"]
# The operands whose elements move. The others say where to.
MOVED: dict[str, slice] = dict.fromkeys(_OF_ONE_TENSOR, slice(1)) | {
    "Concat": slice(None),
    "Pad": slice(0, 3, 2),
    "ScatterElements": slice(0, 3, 2),
    "ScatterND": slice(0, 3, 2),
    "Where": slice(1, 3),
}
_FLOAT32_NUMBERS = 1 << 24


def blending_attribute(operator: str, attributes: Mapping[str, Any]) -> str | None:
    """The attribute, if any, that makes the operator do more than move."""
    if operator in ("Resize", "Upsample"):
        if attributes.get("mode", "nearest") != "nearest":
            return "mode"
        if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            return "coordinate_transformation_mode"
        return "antialias" if attributes.get("antialias") else None
    return "reduction" if attributes.get("reduction", "none") != "none" else None


def move(
    build: Builder, operator: str, operands: Sequence[Value | None], attributes: Mapping[str, Any], run: Run
) -> list[Value]:
    if name := blending_attribute(operator, attributes):
        raise Unsupported(f"its attribute `{name}` is {attributes[name]}")
    moved = {place: own for place, own in list(enumerate(operands))[MOVED[operator]] if own}
    # Number 0 is what Pad and Trilu fill in.
    sources = [number(attributes.get("value", 0)), *moved.values()]
    dtype = np.float32 if sum(source.size for source in sources) <= _FLOAT32_NUMBERS else np.float64
    feeds: list[Array | Known | None] = []
    start = 1
    for place, operand in enumerate(operands):
        if operand and place in moved:
            feeds.append(numbered(operand.shape, start).astype(dtype))
            start += operand.size
        else:
            feeds.append(known(operand, "shape, index or condition") if operand else None)
    results = _same_at_both_ends(feeds, {key: value for key, value in attributes.items() if key != "value"}, run)
    values = [_picked(build, sources, picks.astype(np.int64)) for picks in results]
    if isinstance(only := sources[-1], Computed) and len(moved) == 1 and all(picks.all() for picks in results):
        return [replace(build.computed(value), whole=only.whole) for value in values]
    if any(map(is_computed_integer, sources)):
        raise Unsupported("it joins integers that depend on the input with others")
    return values


def _same_at_both_ends(feeds: Sequence[Array | Known | None], attributes: Mapping[str, Any], run: Run) -> list[Array]:
    """The results, if no rounding can change them. Only a scale can be inexact, and each place is monotone in it."""
    results = run([feed.in_runtime if isinstance(feed, Known) else feed for feed in feeds], attributes)
    if not any(isinstance(feed, Known) and feed.error for feed in feeds):
        return results
    for corner in itertools.product(*(feed.ends if isinstance(feed, Known) else [feed] for feed in feeds)):
        try:
            others = run(corner, attributes)
        except Unsupported:  # Such as for a scale just below 1, which Upsample does not take.
            raise Unsupported(enclosure.DEPENDS_ON_ROUNDING) from None
        if not all(map(np.array_equal, results, others, strict=True)):
            raise Unsupported(enclosure.DEPENDS_ON_ROUNDING)
    return results


def _picked(build: Builder, sources: Sequence[Value], picks: Array) -> Value:
    if any(isinstance(source, Computed) for source in sources):
        return build.pick(sources, picks)
    constants = [source for source in sources if isinstance(source, Known)]

    def pick(*arrays: Array) -> Array:
        return np.asarray(np.concatenate([array.ravel() for array in arrays])[picks])

    as_run = pick(*(constant.in_runtime for constant in constants)).astype(constants[1].in_runtime.dtype)
    if not picks.size or not any(constant.error for constant in constants):
        return Known(as_run)
    return Known.of(enclosure.joined(pick, [constant.enclosure for constant in constants]), as_run)
