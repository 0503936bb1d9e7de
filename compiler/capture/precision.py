"""The shorter formats in which torch may multiply float32 tensors. By default, a GPU convolves in TF32."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from propc.compiler import net
from propc.speclang.numbers import Floats

Product = Literal["convolutions", "matrix products"]

PRODUCTS: dict[str, Product] = {
    "convolution": "convolutions",
    **dict.fromkeys(["addmm", "bmm", "dot", "mm", "mv", "vdot"], "matrix products"),
}
_NODES: dict[Product, type[net.Conv | net.Dense]] = {"convolutions": net.Conv, "matrix products": net.Dense}


class ShortFormat(NamedTuple):
    """They sort from the finest to the coarsest."""

    roundings: float  # The relative error of cutting off a number's last bits, in float32's unit roundoffs.
    name: str


_FULL_PRECISION = ("none", "ieee", "strict", "")
_FORMATS = {"tf32": ShortFormat(2 ** (24 - 10), "TF32"), "bf16": ShortFormat(2 ** (24 - 7), "bfloat16")}


def short_format(product: Product, device: torch.device) -> ShortFormat | None:
    """The coarsest that the settings allow now."""
    settings = [setting for setting in _settings(product, device) if setting not in _FULL_PRECISION]
    return max(map(_format_named, settings), default=None)


def _format_named(setting: str) -> ShortFormat:
    """An unknown format has no bound on its error, since it may also have a smaller range, as float16 has."""
    return _FORMATS.get(setting, ShortFormat(math.inf, f"`{setting}`"))


def _settings(product: Product, device: torch.device) -> Iterator[str]:
    backends: Any = torch.backends
    is_cuda = device.type == "cuda"
    yield (backends.cuda if is_cuda else backends.mkldnn).matmul.fp32_precision  # Convolutions may use it too.
    if product == "convolutions":
        yield (backends.cudnn if is_cuda else backends.mkldnn).conv.fp32_precision
    if not is_cuda:  # oneDNN, which has torch's CPU kernels, takes a default from the environment.
        for prefix in ("ONEDNN", "DNNL"):
            yield os.environ.get(f"{prefix}_DEFAULT_FPMATH_MODE", "").lower()


def with_short_products(
    errors: Mapping[str, net.WeightError],
    nodes: Sequence[net.Node],
    weights: Mapping[str, Floats],
    formats: Mapping[Product, ShortFormat],
    origin: str,
) -> dict[str, net.WeightError]:
    """The weights' `errors`, and in each weight the error of shortening both operands of its products."""
    widened = dict(errors)
    for product, short in formats.items():
        if short.roundings == math.inf:
            raise net.NoRule(origin, f"there is no bound rule for {product} in {short.name}, which the settings allow")
        for node in nodes:
            if not isinstance(node, _NODES[product]):
                continue
            own = errors.get(node.weight, net.WeightError(0))
            truncated_sums = 2 * net.terms(node, weights)  # Tensor cores round their sums towards zero.
            shortening = 2 * int(short.roundings)
            widened[node.weight] = net.WeightError(
                own.roundings + shortening + truncated_sums, own.magnitude, shortening
            )
    return widened
