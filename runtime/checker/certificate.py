"""Certificate files. Nothing that is read here is believed: it only tells the checker what to compute."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from propc.runtime.checker.steps import Close, Delegate, Prove, ProveExactly, Split, Step, Tighten
from propc.speclang.errors import PropcError
from propc.speclang.limits import MAX_CERTIFICATE_BYTES, MAX_TEXT_BYTES
from propc.speclang.numbers import Array, Ints
from propc.speclang.spec import ARITHMETICS, Arithmetic

FORMAT_VERSION = 1
_MAGIC = b"propc certificate\n"
_HINTS = "<i4", "<i4", "<f4", "<i4", "u1", "<i4", "<f4"
_STEPS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "tighten": (Tighten, ("<i4", "<i4")),
    "split": (Split, ("<i4", "<i4", "<f8")),
    "delegate": (Delegate, ("<i4", "u1")),
    "prove": (Prove, _HINTS),
    "prove exactly": (ProveExactly, _HINTS),
    "close": (Close, ("<i4",)),
}
_NAMES = {kind: name for name, (kind, _) in _STEPS.items()}


class Proof(NamedTuple):
    """The steps of one audit, on some roots of the claim and the models with these hashes."""

    claim: str
    models: tuple[str, ...]
    arithmetic: Arithmetic
    by_slopes: bool
    roots: Ints
    steps: Sequence[Step]


def dump_certificate(proofs: Sequence[Proof]) -> bytes:
    chunks: list[bytes] = []

    def stored(array: Array, kind: str) -> tuple[int, ...]:
        chunks.append(array.astype(kind).tobytes())
        return array.shape

    def written(step: Step) -> list[object]:
        name = _NAMES[type(step)]
        return [name, *(stored(array, kind) for array, kind in zip(step, _STEPS[name][1], strict=True))]

    entries = [p._asdict() | {"roots": stored(p.roots, "<i4"), "steps": list(map(written, p.steps))} for p in proofs]
    header = json.dumps({"version": FORMAT_VERSION, "proofs": entries}, separators=(",", ":"))
    return _MAGIC + zlib.compress(b"".join([header.encode(), b"\n", *chunks]))


def parse_certificate(content: bytes, origin: str) -> list[Proof]:
    if not content.startswith(_MAGIC):
        raise PropcError(f"{origin} is not a propc certificate")
    try:
        unpacker = zlib.decompressobj()
        body = unpacker.decompress(content[len(_MAGIC) :], MAX_CERTIFICATE_BYTES)
        if not unpacker.eof or unpacker.unused_data:
            raise ValueError(f"it is cut off, or holds more than the limit of {MAX_CERTIFICATE_BYTES >> 20} MiB")
        end = body.index(b"\n", 0, MAX_TEXT_BYTES) + 1
        header = json.loads(body[:end])
        if header["version"] != FORMAT_VERSION:
            raise PropcError(f"{origin} has format version {header['version']!r:.20}", hint="upgrade propc")

        def taken(shape: list[int], kind: str) -> Array:
            nonlocal end
            if not (len(shape) in (1, 2) and all(type(size) is int and 0 <= size <= len(body) for size in shape)):
                raise ValueError("an array has no proper shape")
            array = np.frombuffer(body, kind, math.prod(shape), end).reshape(shape)
            end += array.nbytes
            return array.astype(np.int64) if kind == "<i4" else array

        def step(name: str, *shapes: list[int]) -> Step:
            read: Step = _STEPS[name][0](*(taken(*pair) for pair in zip(shapes, _STEPS[name][1], strict=True)))
            return read

        def proof(entry: dict[str, Any]) -> Proof:
            arithmetic, roots = ARITHMETICS[ARITHMETICS.index(entry["arithmetic"])], taken(entry["roots"], "<i4")
            models, steps = tuple(map(str, entry["models"])), [step(*item) for item in entry["steps"]]
            return Proof(str(entry["claim"]), models, arithmetic, bool(entry["by_slopes"]), roots.ravel(), steps)

        return list(map(proof, header["proofs"]))
    except (LookupError, MemoryError, OverflowError, RecursionError, TypeError, ValueError, zlib.error) as error:
        raise PropcError(f"{origin} is damaged: {error}") from error
