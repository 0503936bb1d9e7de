"""The page's drawings, as SVG and as embedded images."""

import base64
import io
from html import escape

import numpy as np
from PIL import Image

from propc.report import PropertyReport
from propc.reports.slices import Slice, nearest_root
from propc.speclang.errors import plain
from propc.speclang.numbers import Floats
from propc.speclang.spec import Signature

_SIDE, _LEFT, _TOP = 320, 78, 10
_SMALLEST_IMAGE = 8


def map_figure(picture: Slice, signature: Signature, is_marked: bool) -> str:
    def box(state: str, x: float, y: float, side: float) -> str:
        place = f'x="{_LEFT + _SIDE * x:g}" y="{_TOP + _SIDE * (1 - y - side):g}"'
        return f'<rect class="{state}" {place} width="{_SIDE * side:g}" height="{_SIDE * side:g}"/>'

    def label(text: str, x: float, y: float, anchor: str, turn: int = 0) -> str:
        place = f'transform="translate({x:g} {y:g}) rotate({turn})" text-anchor="{anchor}"'
        return f"<text {place}>{escape(plain(text))}</text>"

    titles, ticks = [], []
    for axis, ends in zip(picture.axes, picture.ends.T, strict=True):
        (mean, std), unit = signature.scaling(axis), signature.locate(axis)[0].unit
        titles.append(signature.name(axis) + (f" ({unit})" if unit else ""))
        values = ends * float(std) + float(mean)
        ticks.append([f"{value * (abs(value) > 1e-9 * np.abs(values).max()) + 0:.5g}" for value in values])
    bottom, parts = _TOP + _SIDE, [box(*cell) for cell in picture.cells]
    if is_marked:
        x, y = (picture.through[list(picture.axes)] - picture.ends[0]) / (picture.ends[1] - picture.ends[0])
        parts.append(f'<circle cx="{_LEFT + _SIDE * x:g}" cy="{bottom - _SIDE * y:g}" r="5"/>')
    parts += [label(ticks[0][0], _LEFT, bottom + 18, "start"), label(ticks[0][1], _LEFT + _SIDE, bottom + 18, "end")]
    parts += [label(ticks[1][0], _LEFT - 8, bottom, "end"), label(ticks[1][1], _LEFT - 8, _TOP + 10, "end")]
    parts += [
        label(titles[0], _LEFT + _SIDE / 2, bottom + 34, "middle"),
        label(titles[1], _LEFT - 30, _TOP + _SIDE / 2, "middle", -90),
    ]
    keys = {"proved": "proved", "violated": "violated at the cell's middle", "open": "open"}
    caption = " ".join(f'<span class="key {state}"></span>{text}' for state, text in keys.items())
    if is_marked:
        caption += (
            ". The dot is the counterexample" + ", which fixes the other inputs" * (signature.input_size > 2) + "."
        )
    drawing = (
        f'<svg role="img" aria-label="A slice of the region" viewBox="0 0 412 372" width="412">{"".join(parts)}</svg>'
    )
    return f"<figure>{drawing}<figcaption>{caption}</figcaption></figure>"


def image_figures(prop: PropertyReport, fed: Floats) -> str:
    """The counterexample beside the middle of its box, if the input is an image."""
    subject, inputs = prop.entry.subject, prop.entry.property.signature.inputs
    if subject is None or len(inputs) != 1:
        return ""
    shapes = [
        inputs[0].shape,
        *getattr(subject.system.models[0], "input_shapes", {}).values(),
        (round(len(fed) ** 0.5),) * 2,
    ]
    if (pixels := next((own for shape in shapes if (own := _pixels(shape, len(fed))) is not None), None)) is None:
        return ""
    mean, std = (np.resize(np.array(part, np.float64), len(fed)) for part in (inputs[0].mean, inputs[0].std))
    middle = subject.claim.root_ends[nearest_root(prop, subject, fed)].mean(axis=0)
    original, changed = (values[pixels] * std[pixels] + mean[pixels] for values in (middle, fed))
    low, high, largest = (
        min(original.min(), changed.min()),
        max(original.max(), changed.max()),
        np.abs(changed - original).max(),
    )
    images = {
        "The original: the middle of the region": (original - low) / (high - low or 1),
        "The counterexample": (changed - low) / (high - low or 1),
        f"Their difference, up to ±{largest:.3g}": 0.5 + (changed - original) / (2 * largest or 1),
    }
    return "".join(
        f'<figure><img alt="{title}" src="{_png(shares)}"><figcaption>{title}</figcaption></figure>'
        for title, shares in images.items()
    )


def _pixels(shape: tuple[int, ...], size: int) -> np.ndarray | None:
    """The input's element numbers as rows by columns, and by colours if it has three."""
    if np.prod(shape) != size:
        return None
    numbers = np.arange(size).reshape(shape).squeeze()
    if numbers.ndim == 3 and len(numbers) == 3:
        numbers = numbers.transpose(1, 2, 0)
    return (
        numbers
        if numbers.shape[2:] in ((), (3,)) and numbers.ndim > 1 and min(numbers.shape[:2]) >= _SMALLEST_IMAGE
        else None
    )


def _png(shares: Floats) -> str:
    Image.fromarray(np.rint(255 * shares.clip(0, 1)).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
