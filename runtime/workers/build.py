"""Tells one build of propc from another, which the version alone does not for an install from git."""

import hashlib
import os
from functools import cache
from pathlib import Path


@cache
def build_digest() -> str:
    walk = os.walk(Path(__file__).parents[2], followlinks=True)
    files = (Path(folder, name) for folder, _, names in walk for name in names if name.endswith((".py", ".lark")))
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(file.read_bytes()).digest() for file in files))).hexdigest()
