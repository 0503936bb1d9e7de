"""Calls a compiled loop, whose machine code is kept in the user's cache folder."""

import ctypes
import pickle
import struct
import subprocess
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding

from propc.runtime.children import OPENING, start_module
from propc.runtime.native.machine import host
from propc.speclang.cache import cache_name, kept
from propc.speclang.errors import PropcError

# In numba's calling convention, places for the result and for an exception come first, and a status is returned.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_LOCK = threading.Lock()


class Loop:
    """`source` imports the loop, which `files` define. It takes ints, floats, C-ordered arrays and tuples of those."""

    def __init__(self, source: Callable[[], Any], files: Iterable[Path]) -> None:
        self._source, self._files = source, sorted([*files, *Path(__file__).parent.glob("*.py")])
        self._loaded: dict[tuple[object, ...], tuple[Any, object]] = {}

    def __call__(self, *arguments: Any) -> None:
        """Other threads run meanwhile."""
        words, kinds = list[int](), list[object]()
        _flatten(arguments, words, kinds)
        if (key := tuple(kinds)) not in self._loaded:
            with _LOCK:
                self._loaded[key] = self._loaded.get(key) or self._load(key, arguments)
        places = (ctypes.c_void_p * 2)()
        if self._loaded[key][0](places, places, struct.pack(f"{len(words)}q", *words)) not in (0, -2):
            raise ArithmeticError("a compiled loop failed")

    def _load(self, kinds: tuple[object, ...], arguments: tuple[Any, ...]) -> tuple[Any, object]:
        """The function, and the engine that holds its code."""
        machine, facts = host()
        sources = [repr((kinds, facts)).encode(), *(file.read_bytes() for file in self._files)]
        name = cache_name(sources, ".loop")
        content = kept(name) or self._build(name, arguments)
        symbol, _, code = content.partition(b"\n")
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        if not (address := engine.get_function_address(symbol.decode())):
            raise PropcError(f"cannot load the compiled loop {name}, of the cache folder")
        return _ENTRY(address), (engine, code)

    def _build(self, name: str, arguments: tuple[Any, ...]) -> bytes:
        """In another process, which still fills the cache if this one runs out of time."""
        builder = start_module("propc.runtime.native.building", {"NUMBA_DISABLE_JIT": "0"}, subprocess.PIPE)
        content, errors = builder.communicate(pickle.dumps((self._source, arguments, name)))
        if builder.returncode:
            raise PropcError(f"cannot compile a loop: {errors.decode(errors='replace').strip()[-500:]}")
        return content.partition(OPENING)[2]


def _flatten(values: tuple[Any, ...], words: list[int], kinds: list[object]) -> None:
    for value in values:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            words += value.ctypes.data, *value.shape, *value.strides
            kinds += value.dtype.str, value.ndim
        elif isinstance(value, tuple):
            kinds.append(len(value))
            _flatten(value, words, kinds)
        else:
            words += struct.unpack("q", struct.pack("d", value)) if isinstance(value, float) else [value]
            kinds.append(isinstance(value, float))
