"""The back end for spec matrices, and their `.npz` file."""

import io
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from propc.compiler.circuit import Circuit, check_entries
from propc.compiler.compiled import CompiledSpec
from propc.compiler.gates import Gates
from propc.compiler.regions import Region
from propc.compiler.storage import FORMAT_VERSION, dump_spec, load_spec
from propc.speclang.errors import PropcError
from propc.speclang.limits import MAX_MODEL_BYTES
from propc.speclang.numbers import Array, Floats, Ints, Rationals


def spec_matrices(spec: CompiledSpec, circuit: Circuit) -> dict[str, Array]:
    """The arrays that `docs/formats.md` describes."""
    gates, members = circuit.gates, circuit.members
    on_inputs, on_outputs = circuit.matrices()
    arrays = {
        "format_version": np.array(FORMAT_VERSION),
        "C_y": on_outputs,
        "d": circuit.offsets.nearest,
        "strict": circuit.strict,
        "gate_is_or": np.array(gates.is_or, np.bool_),
        "gate_starts": np.cumsum([0, *map(len, gates.children)]),
        "gate_children": np.array([child for children in gates.children for child in children], np.int64),
        "requirement_node": np.array(gates.roots)[members.roots if members else ...],
        "requirement_property": np.repeat(np.arange(len(spec.properties)), [p.width for p in spec.properties]),
        "property_names": np.array([prop.name for prop in spec.properties]),
    }
    if on_inputs is not None:
        arrays["C_x"] = on_inputs
    if members:
        arrays |= {"member_rows": members.rows, "member_offsets": members.offsets()}
    return arrays | region_arrays(spec)


def region_arrays(spec: CompiledSpec) -> dict[str, Array]:
    """Every box of every property and member, in the model's numbers and rounded outward."""
    regions = [(number, prop, case) for number, prop in enumerate(spec.properties) for case in range(len(prop.cases))]
    boxes = [box.for_model(prop.signature) for _, prop, case in regions for box in prop.cases[case].region.boxes]
    size, start, total = spec.input_size, 0, 0
    ends = np.zeros((2, len(boxes), size))
    if boxes:
        used = np.arange(size) < np.array([len(box.lower) for box in boxes])[:, None]
        ends[0, used] = Rationals.join([box.lower for box in boxes]).round(np.float64, up=False)
        ends[1, used] = Rationals.join([box.upper for box in boxes]).round(np.float64, up=True)
    owners = [np.zeros((3, 0), np.int64)]  # The property, the member and the box of each row.
    enclosures: dict[Region, Floats] = {}
    for number, prop, case in regions:
        count = len(prop.cases[case].region.boxes)
        chosen = np.flatnonzero(prop.family.variant_of == case) if prop.family else np.zeros(1, np.int64)
        check_entries(total := total + len(chosen) * count, size, "the table of boxes")
        owners.append(np.stack(np.broadcast_arrays(number, chosen[:, None], start + np.arange(count))).reshape(3, -1))
        start += count
    table = np.hstack(owners)
    properties, members, places = table[:, np.lexsort(table[1::-1])]
    ends = ends[:, places]
    shared = None
    for number, prop, case in regions:
        region, width = prop.cases[case].region, prop.signature.input_size
        if region.moving is None and region.shared is None:
            continue
        rows = np.flatnonzero(properties == number)
        rows = rows[prop.family.variant_of[members[rows]] == case] if prop.family else rows
        if region.moving and prop.family:
            if region not in enclosures:
                enclosures = {region: region.moving.enclosure(prop.family.table, prop.signature).transpose(0, 2, 1)}
            lower, upper = enclosures[region][:, members[rows]]
            ends[0, rows, :width] = np.maximum(ends[0, rows, :width], lower)
            ends[1, rows, :width] = np.minimum(ends[1, rows, :width], upper)
        if region.shared is not None:
            shared = np.tile(np.arange(size), (len(places), 1)) if shared is None else shared
            shared[rows, :width] = region.shared
            ends[:, rows, :width] = ends[:, rows][:, :, region.shared]
    arrays = {"lower": ends[0], "upper": ends[1], "box_property": properties, "box_member": members}
    return arrays if shared is None else arrays | {"box_shared": shared}


def matrix_margins(arrays: Mapping[str, Array], x: Array, y: Array, member: Ints) -> Array:
    """Points by requirements, from the arrays alone."""
    rows = arrays["C_y"] @ y.T + arrays["d"][:, None]
    if "C_x" in arrays:
        rows += arrays["C_x"] @ x.T
    roots = arrays["requirement_node"]
    if "member_rows" in arrays:
        rows[arrays["member_rows"]] += arrays["member_offsets"][member].T
        roots = roots[member]
    groups = np.split(arrays["gate_children"], arrays["gate_starts"][1:])[:-1]
    children = tuple(tuple(group.tolist()) for group in groups)
    every = Gates(len(rows), tuple(arrays["gate_is_or"]), children, tuple(range(len(rows) + len(children))))
    return np.take_along_axis(every.evaluate(rows).T, np.atleast_2d(roots), axis=1)


def dump_npz(spec: CompiledSpec, arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    text = np.frombuffer(dump_spec(spec).encode(), np.uint8)
    np.savez(buffer, allow_pickle=False, spec=text, **arrays)
    return buffer.getvalue()


def load_npz(content: bytes, origin: str) -> CompiledSpec:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open("spec.npy") as member:
            np.lib.format.read_magic(member)
            np.lib.format.read_array_header_1_0(member)
            text = member.read(MAX_MODEL_BYTES).decode()
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise PropcError(f"{origin} is not a matrix file that `propc compile` wrote") from error
    return load_spec(text, origin)
