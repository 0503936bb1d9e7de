"""The back end for spec matrices, and their `.npz` file."""

import io
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from propc.compiler.circuit import Gates
from propc.compiler.compiled import CompiledSpec
from propc.compiler.storage import FORMAT_VERSION, dump_spec, load_spec
from propc.speclang.errors import PropcError
from propc.speclang.limits import MAX_TEXT_BYTES
from propc.speclang.numbers import Array


def spec_matrices(spec: CompiledSpec) -> dict[str, Array]:
    """The arrays that `docs/formats.md` describes."""
    circuit, gates = spec.circuit, spec.circuit.gates
    on_inputs, on_outputs = circuit.matrices()
    boxes = [box.for_model(spec.signature) for prop in spec.properties for box in prop.boxes]
    numbers = np.arange(len(spec.properties))
    shape = len(boxes), circuit.input_size
    return {
        "format_version": np.array(FORMAT_VERSION),
        "C_y": on_outputs,
        **({} if on_inputs is None else {"C_x": on_inputs}),
        "d": circuit.offsets.nearest,
        "strict": circuit.strict,
        "gate_is_or": np.array(gates.is_or, np.bool_),
        "gate_starts": np.cumsum([0, *map(len, gates.children)]),
        "gate_children": np.array([child for children in gates.children for child in children], np.int64),
        "requirement_node": np.array(gates.roots, np.int64),
        "requirement_property": np.repeat(numbers, [len(prop.requirements) for prop in spec.properties]),
        "property_names": np.array([prop.name for prop in spec.properties]),
        "lower": np.array([box.lower.round(np.float64, up=False) for box in boxes]).reshape(shape),
        "upper": np.array([box.upper.round(np.float64, up=True) for box in boxes]).reshape(shape),
        "box_property": np.repeat(numbers, [len(prop.boxes) for prop in spec.properties]),
    }


def matrix_margins(arrays: Mapping[str, Array], x: Array, y: Array) -> Array:
    """Points by requirements, from the arrays alone."""
    rows = arrays["C_y"] @ y.T + arrays["d"][:, None]
    if "C_x" in arrays:
        rows += arrays["C_x"] @ x.T
    groups = np.split(arrays["gate_children"], arrays["gate_starts"][1:])[:-1]
    children = tuple(tuple(group.tolist()) for group in groups)
    gates = Gates(len(rows), tuple(arrays["gate_is_or"]), children, tuple(arrays["requirement_node"]))
    return gates.evaluate(rows).T


def dump_npz(spec: CompiledSpec, arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    text = np.frombuffer(dump_spec(spec).encode(), np.uint8)
    np.savez_compressed(buffer, allow_pickle=False, spec=text, **arrays)
    return buffer.getvalue()


def load_npz(content: bytes, origin: str) -> CompiledSpec:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open("spec.npy") as member:
            np.lib.format.read_magic(member)
            np.lib.format.read_array_header_1_0(member)
            text = member.read(MAX_TEXT_BYTES).decode()
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise PropcError(f"{origin} is not a matrix file that `propc compile` wrote") from error
    return load_spec(text, origin)
