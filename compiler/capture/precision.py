"""The shorter formats in which torch may multiply float32 tensors. By default, a GPU convolves in TF32."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from propc.compiler import net
from propc.speclang.numbers import Floats

Product = Literal["convolutions", "matrix products"]

PRODUCTS: dict[str, Product] = {
    "convolution": "convolutions",
    **dict.fromkeys(["addmm", "bmm", "dot", "mm", "mv"], "matrix products"),
}
_NODES = {"convolutions": net.Conv, "matrix products": net.Dense}


class ShortFormat(NamedTuple):
    """They sort from the finest to the coarsest."""

    roundings: int  # The relative error of cutting off a number's last bits, in float32's unit roundoffs.
    name: str


_FORMATS = {"tf32": ShortFormat(2 ** (24 - 10), "TF32"), "bf16": ShortFormat(2 ** (24 - 7), "bfloat16")}


def short_format(product: Product, device: torch.device) -> ShortFormat | None:
    """The coarsest that torch's settings allow now. A convolution may be run as a matrix product."""
    of_matrices, of_convolutions = _settings(device)
    settings = [of_matrices, of_convolutions] if product == "convolutions" else [of_matrices]
    return max((_FORMATS[setting] for setting in settings if setting in _FORMATS), default=None)


def _settings(device: torch.device) -> tuple[str, str]:
    """For matrix products and for convolutions."""
    backends = torch.backends
    if device.type == "cuda":
        return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return backends.mkldnn.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision  # type: ignore[attr-defined]


def with_short_products(
    errors: Mapping[str, net.WeightError],
    nodes: Sequence[net.Node],
    weights: Mapping[str, Floats],
    formats: Mapping[Product, ShortFormat],
) -> dict[str, net.WeightError]:
    """The weights' `errors`, and in each weight the error of shortening both operands of its products."""
    widened = dict(errors)
    for product, short in formats.items():
        for node in nodes:
            if not (isinstance(node, net.Conv | net.Dense) and isinstance(node, _NODES[product])):
                continue
            own = errors.get(node.weight, net.WeightError(0))
            truncated_sums = 2 * net.terms(node, weights)  # Tensor cores round their sums towards zero.
            shortening = 2 * short.roundings
            widened[node.weight] = net.WeightError(
                own.roundings + shortening + truncated_sums, own.magnitude, shortening
            )
    return widened
