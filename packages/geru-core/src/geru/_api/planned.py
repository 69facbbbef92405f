"""The calls of one plan: they keep its backend and config, and must have its layouts."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from geru._base.positions import OUT, A
from geru._base.symbolic import Trace, example
from geru._ops.operation import Fresh
from geru._ops.problem import Device, Operand, Problem, with_each_size
from geru._ops.recipe import parse
from geru._protocol.adapter import Adapter
from geru._protocol.backend import Config
from geru._runtime.choice import Choice, build_if_offered
from geru._runtime.dispatch import adapter_of, add_and_run, run_first
from geru._runtime.entry import Entry, Tracer
from geru._runtime.registry import adapter_named, adapters, library_of, named
from geru._runtime.traced import Recipe, route_to, trace


class NotKept:
    """The default of a scalar that was an array when it was planned."""


def layout_in_words(operand: Operand | None) -> str:
    """Alignment is left out: it changes as a loop walks a buffer."""
    if operand is None:
        return "a number"
    return (
        f"{operand.dtype}{' conj' * operand.conj}{' neg' * operand.neg} {operand.shape} with strides {operand.strides}"
    )


def _layouts(problem: Problem) -> list[tuple[str, str]]:
    """What a plan is tied to, in words."""
    found = [
        (role.name, layout_in_words(operand) + f" on {problem.library} {problem.device}" * bool(operand))
        for role, operand in zip(problem.roles, problem.operands, strict=True)
    ]
    if "out" not in problem.features:
        found[OUT] = ("out", "absent")
    return [("the call", repr(problem.recipe)), *found]


class _Layout(NamedTuple):
    """As `Adapter.traced_layout` gives it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: Device

    def fits(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device: Device) -> bool:
        if (shape, dtype, device) != (self.shape, self.dtype, self.device):
            return False
        return 0 in shape or all(s == t or n == 1 for n, s, t in zip(shape, strides, self.strides, strict=True))


class PlannedCalls:
    def __init__(self, op: str, problem: Problem, backend: str, config: Config, choice: Choice | None = None) -> None:
        self.problem, self.backend, self.config, self._choice = problem, backend, config, choice
        #: By recipe. There are several if the arrays' alignments or overlaps change.
        self.entries: dict[str, list[Entry]] = {}
        # torch.compile reads the rest.
        self.tracing = adapter_named(problem.library).tracing
        self._requested, self._route = " ".join([op, *parse(problem.recipe).words]), route_to(backend, config)
        self._layouts = [
            _Layout(o.shape, o.strides, o.dtype, problem.device)
            if o and (k != OUT or "out" in problem.features)
            else None
            for k, o in enumerate(problem.operands)
        ]

    @property
    def choice(self) -> Choice:
        """A plan from a pickle compiles when it is first used, so that it can be loaded on any machine."""
        self._choice = self._choice or self._build(self.problem)
        return self._choice

    def _build(self, problem: Problem) -> Choice:
        return build_if_offered(named(self.backend, problem.device.kind), problem, self.config)

    def _check(self, problem: Problem) -> None:
        layouts = _layouts(with_each_size(problem, example))
        for (name, got), (_, planned) in zip(layouts, _layouts(self.problem), strict=False):
            if got != planned:
                raise ValueError(f"{name} is {got}, but in the plan it is {planned}; make another plan")

    def _choose(self, problem: Problem) -> Choice:
        return self.choice if problem == self.problem else self._build(problem)

    def call(self, recipe: str, operands: Sequence[Any]) -> Any:
        """Returns the last output."""
        is_traced = self.tracing()
        if not is_traced and (result := run_first(self.entries.get(recipe, []), operands)) is not None:
            return result
        for k, value in enumerate(operands):
            if isinstance(value, NotKept):
                name = Recipe(recipe).roles[k].name
                raise ValueError(f"{name} is an array in the plan, and a plan keeps no arrays; pass it on every call")
        library = library_of(type(operands[A]))
        adapter = adapters.get(library) or adapter_of(recipe, operands)
        if is_traced or adapter.intercepts(operands):
            return trace(adapter, recipe, list(operands), self._route, self._misfit(adapter, recipe, operands))
        with closing(Trace()) as own:
            tracer = Tracer(
                trace=own, adapter=adapter, recipe=recipe, choose=self._choose, is_exact=True, check=self._check
            )
            entry = tracer.entry(operands)
        return add_and_run(self.entries.setdefault(recipe, []), entry, operands)

    def _misfit(self, adapter: Adapter, recipe: str, operands: Sequence[Any]) -> str:
        """How arguments that cannot be validated yet differ from the plan's, if they do."""
        if recipe != self._requested:
            return f"the call is {recipe!r}, but in the plan it is {self._requested!r}; make another plan"
        for role, planned, value in zip(Recipe(recipe).roles, self._layouts, operands, strict=True):
            if isinstance(value, adapter.array_type):
                shape, strides, dtype, device = adapter.traced_layout(value)
                is_number = role.may_be_number and len(shape) == 0 and device.kind == "cpu"
                fits = is_number if planned is None else planned.fits(shape, strides, dtype, device)
            else:
                fits = planned is None or isinstance(value, Fresh)
            if not fits:
                return f"{role.name} has another shape, strides, type or device than in the plan; make another plan"
        return ""
