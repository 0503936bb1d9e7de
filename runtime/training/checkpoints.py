"""Checkpoint files: nested plain values as JSON and tensors as raw arrays, in one `.npz`. There is no pickle."""

import io
import json
import random
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, read_bytes, write_atomically
from propc.speclang.numbers import Array

FORMAT_VERSION = 1
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def save(path: StrPath, state: Mapping[str, Any]) -> None:
    arrays: dict[str, Array] = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            arrays[name := f"tensor_{len(arrays)}"] = (
                value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            )
            return {"tensor": name, "dtype": str(value.dtype), "shape": list(value.shape)}
        if isinstance(value, Mapping):
            return {
                "counter" if isinstance(value, Counter) else "dict": [
                    list(map(encoded, item)) for item in value.items()
                ]
            }
        if isinstance(value, tuple | list):
            return {"tuple": list(map(encoded, value))} if isinstance(value, tuple) else list(map(encoded, value))
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if value is not None and not isinstance(value, bool | int | float | str):
            raise PropcError(f"a checkpoint holds tensors and plain values, and not a {type(value).__name__}")
        return value

    if Path(path).exists():
        raise PropcError(f"{path} exists, and a checkpoint is never overwritten")
    text, buffer = json.dumps({"version": FORMAT_VERSION, "state": encoded(state)}), io.BytesIO()
    np.savez(buffer, allow_pickle=False, checkpoint=np.frombuffer(text.encode(), np.uint8), **arrays)
    write_atomically({Path(path): buffer.getvalue()})


def load(path: StrPath) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(decoded, value)) if isinstance(value, list) else value
        if "tensor" in value:
            raw, dtype = torch.from_numpy(arrays[value["tensor"]]), _DTYPES[value["dtype"]]
            return (raw.view(dtype) if raw.numel() else raw.to(dtype)).reshape(value["shape"])
        ((kind, items),) = value.items()
        if kind == "tuple":
            return tuple(map(decoded, items))
        return (Counter if kind == "counter" else dict)({decoded(key): decoded(item) for key, item in items})

    try:
        arrays = np.load(io.BytesIO(read_bytes(path)), allow_pickle=False)
        document = json.loads(arrays["checkpoint"].tobytes())
        if document["version"] != FORMAT_VERSION:
            message = f"{path} has checkpoint version {document['version']}, and this propc reads {FORMAT_VERSION}"
            raise PropcError(message, hint="upgrade propc")
        return dict(decoded(document["state"]))
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        MemoryError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise PropcError(f"{path} is not a whole propc checkpoint: {error}") from error


def _generators(loaders: Iterable[Any]) -> list[torch.Generator]:
    owners = (
        owner
        for loader in loaders
        for owner in (
            loader,
            getattr(loader, "sampler", None),
            getattr(getattr(loader, "batch_sampler", None), "sampler", None),
        )
    )
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]  # type: ignore[union-attr]


def random_state(loaders: Iterable[Any]) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "loaders": [generator.get_state() for generator in _generators(loaders)],
    }


def restore_random_state(state: Mapping[str, Any], loaders: Iterable[Any]) -> None:
    generators = _generators(loaders)
    if len(generators) != len(state["loaders"]):
        raise PropcError("the loaders have other random generators than those of the checkpoint")
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"])
    for generator, stored in zip(generators, state["loaders"], strict=True):
        generator.set_state(stored)
