"""Turns a loop into machine code that needs nothing from numba's runtime."""

import pickle
import sys
from collections.abc import Callable
from itertools import count
from typing import Any, cast

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from propc.runtime.children import open_answers
from propc.runtime.native.machine import host
from propc.speclang.cache import keep

# Nothing allocates, so reference counting is off: it would cost more than the arithmetic.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": True}


def compiled[F: Callable[..., Any]](function: F) -> F:
    """For a loop, and for whatever it calls."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def _llvm_code(loop: Any, arguments: tuple[Any, ...]) -> tuple[str, str]:
    """The code, and the name of its function that reads arguments like these from a frame, as `Loop` writes it."""
    kinds = numba.typeof(arguments)

    def unpack(typing: Any, frame: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            words = (builder.load(builder.gep(given[0], [ir.IntType(64)(place)])) for place in count())

            def value(kind: Any) -> Any:
                if isinstance(kind, types.BaseTuple):
                    return context.make_tuple(builder, kind, list(map(value, kind)))
                if not isinstance(kind, types.Array):
                    return builder.bitcast(next(words), context.get_value_type(kind))
                array = context.make_array(kind)(context, builder)
                data = builder.inttoptr(next(words), array.data.type)
                shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
                size = context.get_abi_sizeof(context.get_data_type(kind.dtype))
                context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
                return array._getvalue()

            return value(kinds)

        return kinds(frame), generate

    unpacked, signature = intrinsic(unpack), (types.CPointer(types.int64),)
    entry: Any = compiled(lambda frame: loop(*unpacked(frame)))
    entry.compile(signature)
    return entry.inspect_llvm(signature), entry.overloads[signature].fndesc.mangled_name


def main() -> None:
    """For `Loop`, which gets the function's name and its object code."""
    source, arguments, cached = pickle.load(sys.stdin.buffer)
    text, name = _llvm_code(source(), arguments)
    keep(cached, content := name.encode() + b"\n" + host()[0].emit_object(binding.parse_assembly(text)))
    with open_answers() as answers:
        answers.write(content)


if __name__ == "__main__":
    main()
