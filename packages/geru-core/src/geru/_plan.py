"""Plans: a choice of backend and config, made once and kept."""

from collections.abc import Callable
from typing import Any

from geru._api import Array, geru, name_of
from geru._choice import Choice, ambient_backend, build, choose, configs_of
from geru._dispatch import Calls, update
from geru._problem import Operand, Problem
from geru._protocol import Config
from geru._validate import as_number, validate

_PLANNED: Any = type("Planned", (), {"__repr__": lambda self: "<as planned>"})()


def _layouts(problem: Problem) -> dict[str, str]:
    """What a plan is tied to, in words. Alignment is left out: it changes as a loop walks a buffer."""

    def words(operand: Operand | None) -> str:
        if operand is None:
            return "a number"
        bits = " conj" * operand.conj + " neg" * operand.neg
        where = f"{problem.library} {problem.device}"
        return f"{operand.dtype}{bits} {operand.shape} with strides {operand.strides} on {where}"

    found = dict(zip(("A", "x", "y", "alpha", "beta", "out"), map(words, problem.operands), strict=True))
    return found if "out" in problem.features else found | {"out": "absent"}


class _PlannedCalls(Calls):
    def __init__(self, problem: Problem, choice: Choice) -> None:
        super().__init__(256)
        self.problem, self.choice = problem, choice

    def choose(self, problem: Problem, backend: str | None) -> Choice:
        if problem == self.problem:
            return self.choice
        planned = _layouts(self.problem)
        for name, got in _layouts(problem).items():
            if got != planned[name]:
                raise ValueError(f"{name} is {got}, but in the plan it is {planned[name]}; make another plan")
        installed, config = self.choice.installed, self.choice.config
        return build(installed, problem, config if config in configs_of(installed, problem) else None)


class Plan:
    """An update prepared for arrays of one layout. `geru.plan` makes it; it keeps no arrays."""

    __module__ = "geru"
    __slots__ = ("_alpha", "_backend", "_beta", "_calls", "_op")

    def __init__(self, op: str, problem: Problem, choice: Choice, alpha: Any, beta: Any) -> None:
        self._op, self._backend, self._calls = op, choice.installed.name, _PlannedCalls(problem, choice)
        self._alpha, self._beta = as_number("alpha", alpha), as_number("beta", beta)

    def __call__(
        self,
        A: Array,
        x: Array,
        y: Array,
        alpha: Any = _PLANNED,
        *,
        beta: Any = _PLANNED,
        out: Array | None = None,
    ) -> Array:
        """Run the update. An omitted number keeps its planned value."""
        if alpha is _PLANNED and (alpha := self._alpha) is None:
            raise ValueError("alpha is an array in the plan, and a plan keeps no arrays; pass it on every call")
        if beta is _PLANNED and (beta := self._beta) is None:
            raise ValueError("beta is an array in the plan, and a plan keeps no arrays; pass it on every call")
        return update(self._calls, self._op, A, x, y, alpha, beta, out, self._backend)

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def config(self) -> Config:
        """The backend's settings. Their names and values may change between releases."""
        return dict(self._calls.choice.config)

    @property
    def configs(self) -> list[Config]:
        """Every config that the backend offers for this call: those that `tune` tries."""
        return [dict(config) for config in configs_of(self._calls.choice.installed, self._calls.problem)]

    def source(self) -> str:
        """The code that runs: PTX, CUDA C++ or Python, depending on the backend."""
        return self._calls.choice.compiled.source()

    def __repr__(self) -> str:
        return f"<geru.Plan of {self._op} for {self._calls.problem}: {self._backend} {self.config}>"


def plan(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
    backend: str | None = None,
    op: Callable[..., Any] = geru,
    config: Config | None = None,
) -> Plan:
    """Validate, choose and compile `op` for these arguments, without changing any array.

    `config` forces one of the `configs` of an earlier plan, and needs that plan's `backend` too.
    """
    name = name_of(op)
    problem = validate(name, A, x, y, alpha, beta, out)
    choice = choose(problem, ambient_backend() if backend is None else backend, config)
    return Plan(name, problem, choice, alpha, beta)
