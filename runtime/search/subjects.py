"""The checker's subjects for one spec on its models, each made once."""

from propc.compiler.compiled import CompiledSpec
from propc.compiler.system import Models, System
from propc.runtime.checker.claims import Claim
from propc.runtime.checker.network import Network
from propc.runtime.checker.subject import Subject
from propc.runtime.search.outcomes import Progress


class Subjects:
    def __init__(self, spec: CompiledSpec, models: Models) -> None:
        self.spec, self.models = spec, models
        self._places = {id(prop): place for place, prop in enumerate(spec.properties)}
        self._made, self._networks = dict[tuple[int, int], Subject](), dict[System, Network]()

    def key_of(self, entry: Progress) -> tuple[int, int]:
        """The place of its property in the spec, and its variant."""
        family = entry.property.family
        return self._places[id(entry.property)], int(family.variant_of[entry.member]) if family else 0

    def __getitem__(self, key: tuple[int, int]) -> Subject:
        if key not in self._made:
            claim = Claim(self.spec.properties[key[0]].statement, key[1])
            self._made[key] = Subject(claim, self.models, self.spec.arithmetic, self._networks)
        return self._made[key]
