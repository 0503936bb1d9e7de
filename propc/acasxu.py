"""Presets for two ACAS Xu repair cases, from VNN-COMP 2021. The lowest score is the advisory, and ties are unsafe."""

import json
import re
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
from torch import nn

from propc.loaders import load_vnnlib_problem, sha256
from propc.properties import PropertySpec
from propc.speclang.arguments import checks_arguments
from propc.speclang.builder import And, Box, Or, Outputs
from propc.speclang.errors import PropcError
from propc.speclang.files import InputFile, StrPath, read_source, write_atomically

SOURCE = "https://raw.githubusercontent.com/VNN-COMP/vnncomp2021"
_FILES = {
    "7": ("ACASXU_run2a_1_9_batch_2000.onnx", "prop_7.vnnlib"),
    "8": ("ACASXU_run2a_2_9_batch_2000.onnx", "prop_8.vnnlib"),
}
_MOST_BYTES = 1 << 22


def _case(case: str | int) -> str:
    if str(case) not in _FILES:
        raise PropcError(f"there is no ACAS Xu preset `{case}`", hint="choose `7` or `8`")
    return str(case)


def acasxu_property(case: str, box: Box | Iterable[Box]) -> PropertySpec:
    y = Outputs()
    # An advisory that must not win is strictly above one of those that may.
    forbidden, allowed = {"7": ((3, 4), (0, 1, 2)), "8": ((2, 3, 4), (0, 1))}[_case(case)]
    return PropertySpec(f"acasxu_{case}", And(*(Or(*(y[i] > y[j] for j in allowed)) for i in forbidden)), box)


@checks_arguments()
def download_acasxu(new_directory: StrPath, revision: str, *, source: str = SOURCE) -> dict[str, Any]:
    """Fetch both cases at a commit, and write the manifest of their hashes last."""
    folder = Path(new_directory)
    if not re.fullmatch(r"[0-9a-fA-F]{40}", revision):
        raise PropcError(f"`revision` must be a full commit of 40 hexadecimal digits, not {revision!r}")
    if folder.exists() or not source.startswith(("https://", "http://")):
        raise PropcError(f"{folder} already exists" if folder.exists() else f"{source} is not a web address")
    files = {}
    try:
        for name in (name for pair in _FILES.values() for name in pair):
            with urlopen(f"{source}/{revision}/benchmarks/acasxu/{name}", timeout=60) as response:
                files[folder / name] = response.read(_MOST_BYTES)
                if response.read(1) or response.length:
                    raise PropcError(f"{name} is cut off, or far larger than an ACAS Xu file")
        folder.mkdir(parents=True)
    except (OSError, HTTPException) as error:
        raise PropcError(f"cannot download {name} to {folder}: {error}") from error
    write_atomically(files)
    manifest = {"source": source, "revision": revision, "sha256": {path.name: sha256(path) for path in files}}
    write_atomically({folder / "manifest.json": json.dumps(manifest, indent=1).encode()})
    return manifest


@checks_arguments()
def load_acasxu(directory: StrPath, case: str = "7") -> tuple[nn.Module, PropertySpec, dict[str, Any]]:
    """From local files that match their manifest. It never downloads."""
    names, path = _FILES[_case(case)], Path(directory, "manifest.json")
    try:
        manifest = json.loads(read_source(path).text)
        hashes = {
            key: str(manifest["sha256"][name]) for key, name in zip(("model", "specification"), names, strict=True)
        }
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise PropcError(f"{path} is not a manifest of these files: {error!r}") from error
    network, query = (Path(directory, name) for name in names)
    model, written, _ = load_vnnlib_problem(network, query, input_shape=(5,), expected_sha256=hashes)
    preset, random = acasxu_property(case, written.domains), np.random.default_rng(0)
    scores = np.concatenate([random.normal(size=(64, 5)), random.integers(3, size=(256, 5))])
    if not np.array_equal(preset.formula.holds(scores), written.formula.holds(scores)):
        raise PropcError(f"{query} does not state ACAS Xu property {case}")
    preset.files = written.files | {InputFile.at(path)}
    return model, preset, manifest
