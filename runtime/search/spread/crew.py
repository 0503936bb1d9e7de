"""A pool whose workers all hold one spec and its models."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import cloudpickle

from propc.compiler.compiled import CompiledSpec
from propc.compiler.system import Models, ModelSources
from propc.runtime.clock import Deadline
from propc.runtime.search.options import Options
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Progress
from propc.runtime.workers import Context, Failure, Job, Pool
from propc.speclang.errors import PropcError
from propc.speclang.formula import FALSE, TRUE, Formula, nodes

if TYPE_CHECKING:
    from propc.runtime.search.spread.subtrees import Lender

_SPARE_SECONDS = 60.0  # For opening the context, and for steps that cannot be interrupted.


@dataclass(frozen=True)
class Crew:
    pool: Pool
    judge: Judge
    deadline: Deadline
    options: Options

    def submit(self, call: Callable[[Judge], Any], seconds: float, receive: Callable[[Any], None]) -> None:
        """`call` means to take `seconds`. Bad input is raised here, and `receive` gets any other `Failure`."""

        def checked(result: Any) -> None:
            if isinstance(result, Failure) and result.kind == "refused":
                raise PropcError(result.message)
            receive(result)

        self.pool.submit(Job(call, 4 * seconds + _SPARE_SECONDS, self._context), checked)

    def lender(self, entry: Progress) -> Callable[..., Lender]:
        from propc.runtime.search.spread.subtrees import Lender

        return partial(Lender, self, entry.key, entry.member)

    @cached_property
    def _context(self) -> Context:
        spec, models = self.judge.spec, self.judge.models
        # With each node before those that hold it, pickling a deep formula does not recurse.
        opener = partial(
            _opened, list(nodes(_formulas(spec))), spec, models.carried(), models.input_shape, self.judge.is_query
        )
        try:
            _Pickler(stream := io.BytesIO()).dump(opener)
        except (AttributeError, pickle.PicklingError, RuntimeError, TypeError) as error:
            raise PropcError(f"cannot send the model to workers: {error}", hint="export it to ONNX") from error
        return Context(stream.getvalue())


def _formulas(spec: CompiledSpec) -> list[Formula]:
    cases = [case for prop in spec.properties for case in prop.cases]
    variants = [variant for prop in spec.properties if prop.source for variant in prop.source.variants]
    return [
        *(case.region.condition for case in cases),
        *(requirement.formula for case in cases for requirement in case.requirements),
        *(formula for variant in variants for formula in (variant.assumption, variant.requirement)),
    ]


def _opened(_: list[Formula], spec: CompiledSpec, sources: ModelSources, input_shape: Any, is_query: bool) -> Judge:
    return Judge(spec, Models(spec, sources, input_shape), is_query)


def _truth(holds: bool) -> Formula:
    return TRUE if holds else FALSE


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The two truths are known by their identity."""

    def reducer_override(self, value: object) -> Any:
        return (_truth, (value is TRUE,)) if value is TRUE or value is FALSE else super().reducer_override(value)
