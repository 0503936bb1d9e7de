"""This machine as LLVM sees it, and the files of code for it."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from propc.speclang.errors import PropcError
from propc.speclang.files import write_atomically


def host() -> tuple[Any, str]:
    """The target machine, and all that code for it depends on."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(opt=3, jit=True, **cpu), repr((cpu, target.triple, llvmlite.__version__))


def keep(path: Path, content: bytes) -> None:
    """Without a cache, each process compiles for itself."""
    with suppress(OSError, PropcError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically({path: hashlib.sha256(content).digest() + content})


def kept(path: Path) -> bytes | None:
    """None unless it is there and whole."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    return None
