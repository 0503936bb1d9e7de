"""Matches the inputs and outputs that a spec declares with a model's own tensors.

A declaration that has the name of one of the model's tensors is that tensor. The others follow the model's order.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from propc.speclang.errors import PropcError
from propc.speclang.numbers import Ints
from propc.speclang.spec import Tensor

Shape = tuple[int, ...]


class Port(NamedTuple):
    """One input or output, of a model or of a spec. The name is empty if it has none."""

    name: str
    shape: Shape
    groups: tuple[str, ...] = ()  # The keys of the dictionaries in which a module returns it.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"`{self.name}` with the shape {list(self.shape)}" if self.name else f"the shape {list(self.shape)}"


def declared_ports(tensors: Sequence[Tensor], names: Collection[str], sizes: Sequence[int] = ()) -> list[Port]:
    """If a vector has a label that is among the model's `names`, each of its elements counts as a declaration.

    It stays whole if it has the name of one of the model's tensors, and that tensor's size among `sizes`.
    """
    keys = set(map(_key, names))
    wholes = set(zip(map(_key, names), sizes, strict=False))
    ports = list[Port]()
    for tensor in tensors:
        has_named_label = len(names) > 1 and keys.intersection(map(_key, tensor.labels))
        if has_named_label and (_key(tensor.name), tensor.size) not in wholes:
            ports += [Port(label, ()) for label in tensor.labels]
        else:
            ports.append(Port(tensor.name, tensor.shape))
    return ports


def _key(name: str) -> str:
    """Without case, and without what exporters add: `serving_default_speed:0` and `speed.1` are both `speed`."""
    return re.sub(r"^serving_default_|[:.][0-9]+$", "", name).casefold()


def namesakes(declared: Sequence[Port], names: Sequence[str]) -> dict[int, int]:
    """For each place among the model's `names`, the place of the declaration that has that name, if there is one."""
    found: dict[int, int] = {}
    for spelling in (str, _key):
        theirs = {place: spelling(name) for place, name in enumerate(names) if name and place not in found}
        ours = {place: spelling(port.name) for place, port in enumerate(declared) if place not in found.values()}
        their_counts, our_counts = Counter(theirs.values()), Counter(ours.values())
        places = {name: place for place, name in ours.items()}
        found |= {place: places[name] for place, name in theirs.items() if their_counts[name] == our_counts[name] == 1}
    return found


def element_order(side: str, tensors: Sequence[Tensor], ports: Sequence[Port], origin: str, by_position: bool) -> Ints:
    """For each flat element of the model's `ports`, its place among those of the declared `tensors`.

    `side` is "input" or "output". Raises unless they fit, in one way only.
    """
    names = [port.name for port in ports]
    declared = declared_ports(tensors, names, [port.size for port in ports])
    if _total(declared) != _total(ports):
        raise _size_error(side, declared, ports, origin)
    named = namesakes(declared, names)
    order = _port_order(declared, ports, named)
    if order != sorted(order):
        hint = f"declare the {side}s in the model's order: {', '.join(names)}"
        if by_position:
            message = f"the query has the names of the {side}s of {origin} in another order"
            raise PropcError(f"{message}, and VNN-LIB matches them by position", hint=hint)
        if len(ports) - len(named) > 1:
            message = f"the spec has some names of the {side}s of {origin} in another order, so the rest are ambiguous"
            raise PropcError(message, hint=f"{hint}; or give each the model's own name")
    ordered = [ports[place] for place in order]
    overlaps = _overlaps(declared, ordered)
    for own, places in _claimed_places(declared, ports, named).items():
        if not any((own, order.index(port)) in overlaps for port in places):
            message = f"the spec declares {declared[own]} in another place than {origin} has that name"
            raise PropcError(message, hint="give it the model's size and place, or another name")
    for (own, place), common in overlaps.items():
        if common < min(declared[own].size, ordered[place].size):
            raise _size_error(side, declared, ordered, origin)
        if not have_same_layout(declared[own], ordered[place]):
            hint = "declare the model's own axes, in its order; "
            hint += "you may join neighbouring axes and leave out those of size 1"
            raise PropcError(f"the spec declares {declared[own]}, but {origin} has {ordered[place]}", hint=hint)
    starts = dict(zip(order, _starts(ordered), strict=False))
    return np.concatenate([np.zeros(0, np.int64), *(starts[k] + np.arange(port.size) for k, port in enumerate(ports))])


def _claimed_places(declared: Sequence[Port], ports: Sequence[Port], named: dict[int, int]) -> dict[int, list[int]]:
    """For each declaration that has a name of the model's, the tensors that go by it, alone or as a group."""
    by_key = defaultdict(list)
    for place, port in enumerate(ports):
        for name in filter(None, (port.name, *port.groups)):
            by_key[_key(name)].append(place)
    claimed = {own: by_key[_key(port.name)] for own, port in enumerate(declared) if _key(port.name) in by_key}
    return claimed | {own: [place] for place, own in named.items()}


def _total(ports: Sequence[Port]) -> int:
    return sum(port.size for port in ports)


def _starts(ports: Sequence[Port]) -> list[int]:
    """Where each begins once they are flattened and joined, and then where the last ends."""
    return list(accumulate((port.size for port in ports), initial=0))


def _size_error(side: str, declared: Sequence[Port], ports: Sequence[Port], origin: str) -> PropcError:
    ours, theirs = (" + ".join(str(port.size) for port in group) for group in (declared, ports))
    hint = "declare every input and output, in the model's order or with its names"
    return PropcError(f"the spec declares {ours} {side} value(s), but {origin} has {theirs}", hint=hint)


def _port_order(declared: Sequence[Port], ports: Sequence[Port], named: dict[int, int]) -> list[int]:
    """The places of the model's tensors, in the order of the declarations. Those without a namesake fill the gaps."""
    port_of = {own: port for port, own in named.items() if declared[own].size == ports[port].size}
    others = [place for place in range(len(ports)) if place not in port_of.values()]
    order, filled = list[int](), 0
    for own, end in enumerate(_starts(declared)[1:]):
        if own in port_of:
            order.append(port_of[own])
            filled += declared[own].size
        while others and filled < end:
            order.append(others.pop(0))
            filled += ports[order[-1]].size
    return order + others


def _overlaps(declared: Sequence[Port], ports: Sequence[Port]) -> dict[tuple[int, int], int]:
    """For each declaration and tensor that have elements in common, how many."""
    ours, theirs = _starts(declared), _starts(ports)
    cuts = np.union1d(ours, theirs)
    owners = (np.searchsorted(starts, cuts[:-1], side="right") - 1 for starts in (ours, theirs))
    return dict(zip(zip(*(own.tolist() for own in owners), strict=True), np.diff(cuts).tolist(), strict=True))


def have_same_layout(declared: Port, port: Port) -> bool:
    """Whether one shape is the other with some axes joined, apart from axes of size 1.

    If one of the two is only a part of the other, that part must be a slice along the first axes.
    """
    common = min(declared.size, port.size)

    def strides(shape: Shape) -> set[int]:
        return {math.prod(shape[axis:]) for axis in range(1, len(shape))} - {1, math.prod(shape)}

    ours, theirs = strides(declared.shape), strides(port.shape)
    small_ours, small_theirs = ({stride for stride in own if stride < common} for own in (ours, theirs))
    cuts_rows = any(common % stride and stride % common for stride in ours | theirs) and bool(small_ours)
    return not cuts_rows and (small_ours <= small_theirs or small_theirs <= small_ours)
