"""Plans: a choice of backend and config, made once and kept."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from geru._api.calls import Array, ger, gerc, geru, step
from geru._api.epilogue import Epilogue
from geru._ops.arguments import step_call, update_call
from geru._ops.problem import Device, Operand, Problem
from geru._ops.recipe import ALPHA, BETA, OUT, A, roles_of
from geru._ops.rules import warn_of_ambiguous_shapes
from geru._protocol.backend import Adapter, Config
from geru._runtime.choice import Choice, ambient_backend, build_if_offered, choose, configs_of
from geru._runtime.dispatch import Calls, run
from geru._runtime.registry import adapter_named, adapters, library_of, named
from geru._runtime.shortcut import Shortcut, missing
from geru._runtime.traced import route_to, trace
from geru._runtime.validate import Fresh, as_number, validate

_PLANNED: Any = type("Planned", (), {"__repr__": lambda self: "<as planned>"})()


def _layouts(problem: Problem) -> list[tuple[str, str]]:
    """What a plan is tied to, in words. Alignment is left out: it changes as a loop walks a buffer."""

    def words(operand: Operand | None) -> str:
        if operand is None:
            return "a number"
        bits = " conj" * operand.conj + " neg" * operand.neg
        where = f"{problem.library} {problem.device}"
        return f"{operand.dtype}{bits} {operand.shape} with strides {operand.strides} on {where}"

    found = [(role.name, words(operand)) for role, operand in zip(problem.roles, problem.operands, strict=True)]
    if "out" not in problem.features:
        found[OUT] = ("out", "absent")
    return [("the call", repr(problem.recipe)), *found]


class _PlannedCalls(Calls):
    def __init__(self, op: str, problem: Problem, backend: str, config: Config) -> None:
        super().__init__(256)
        self.requested, self.route = " ".join([op, *problem.recipe.split()[1:]]), route_to(backend, config)
        self.layouts: list[Any] = [o and (o.shape, o.strides, o.dtype, problem.device) for o in problem.operands]
        if "out" not in problem.features:
            self.layouts[OUT] = None
        self.tracing = adapter_named(problem.library).tracing
        self.problem, self.backend, self.config = problem, backend, config
        self.compiled: Choice | None = None
        self.recipe = ""
        self.shortcut: Shortcut = missing

    @property
    def choice(self) -> Choice:
        """A plan from a pickle compiles when it is first used, so that it can be loaded on any machine."""
        self.compiled = self.compiled or self._build(self.problem)
        return self.compiled

    def _build(self, problem: Problem) -> Choice:
        return build_if_offered(named(self.backend, problem.device.kind), problem, self.config)

    def remember(self, recipe: str, backend: str | None, problem: Problem, shortcut: Shortcut) -> None:
        self.recipe, self.shortcut = recipe, shortcut

    def call(self, recipe: str, operands: list[Any]) -> Any:
        library = library_of(type(operands[A]))
        adapter = adapters.get(library)
        if not (adapter and adapter.tracing()):
            if recipe == self.recipe and (result := self.shortcut(*operands)) is not None:
                return result
            if not (adapter and adapter.intercepts(operands)):
                return run(self, recipe, operands, None)
        return trace(adapter, recipe, operands, self.route, ValueError, self._traced_misfit(adapter, recipe, operands))

    def _traced_misfit(self, adapter: Adapter, recipe: str, operands: list[Any]) -> str:
        """How the arguments differ from the plan's, if they do. torch.compile traces this."""
        remedy = "make another plan"
        if recipe != self.requested:
            return f"the call is {recipe!r}, but in the plan it is {self.requested!r}; {remedy}"
        for k, (role, planned) in enumerate(zip(roles_of(recipe), self.layouts, strict=True)):
            value = operands[k]
            if not isinstance(value, adapter.array_type):
                fits = planned is None or isinstance(value, Fresh)
            else:
                shape, strides, dtype, device = adapter.traced_layout(value)
                if planned is None:
                    fits = role.may_be_number and len(shape) == 0 and device.kind == "cpu"
                else:
                    fits = (shape, dtype, device) == (planned[0], planned[2], planned[3])
                    fits = fits and all(
                        s == t or n == 1 or 0 in shape for n, s, t in zip(shape, strides, planned[1], strict=True)
                    )
            if not fits:
                return f"{role.name} has another shape, strides, type or device than in the plan; {remedy}"
        return ""

    def choose(self, problem: Problem, backend: str | None) -> Choice:
        if problem == self.problem:
            return self.choice
        for (name, got), (_, planned) in zip(_layouts(problem), _layouts(self.problem), strict=True):
            if got != planned:
                raise ValueError(f"{name} is {got}, but in the plan it is {planned}; make another plan")
        return self._build(problem)


class Plan:
    """A call prepared for arrays of one layout. `geru.plan` makes it; it keeps no arrays.

    It takes the arguments of its `op`, less `backend`. An omitted number keeps its planned value.
    It can be copied and pickled, and so can a module that holds it.
    """

    __module__ = "geru"
    __slots__ = ("_alpha", "_beta", "_calls", "_op")
    __call__: Callable[..., Any]

    def __init__(self, op: str, numbers: Sequence[Any], calls: _PlannedCalls) -> None:
        self._op, (self._alpha, self._beta), self._calls = op, numbers, calls

    def __reduce__(self) -> tuple[Any, ...]:
        calls = self._calls
        saved = {"format": 1, "op": self._op, "numbers": (self._alpha, self._beta), "backend": calls.backend}
        saved |= {"config": dict(calls.config), "problem": asdict(calls.problem) | {"device": (*calls.problem.device,)}}
        return Plan._from_pickle, (saved,)

    @classmethod
    def _from_pickle(cls, saved: dict[str, Any]) -> "Plan":
        """Pickles name this method, and hold only built-in types. Every later release must read them."""
        if saved["format"] != 1:
            raise ValueError(f"this plan was pickled in format {saved['format']}; a later geru reads it")

        def operand(fields: dict[str, Any] | None) -> Operand | None:
            return Operand(**fields) if fields else None

        fields = dict(saved["problem"])
        fields |= {name: operand(fields[name]) for name in ("a", "x", "y", "alpha", "beta", "out")}
        fields |= {"device": Device(*fields["device"]), "extras": tuple(map(operand, fields["extras"]))}
        calls = _PlannedCalls(saved["op"], Problem(**fields), saved["backend"], saved["config"])
        return (_StepPlan if saved["op"] == "step" else _UpdatePlan)(saved["op"], saved["numbers"], calls)

    @property
    def backend(self) -> str:
        """The name of the backend that runs it."""
        return self._calls.backend

    @property
    def config(self) -> Config:
        """The backend's settings. Their names and values may change between releases."""
        return dict(self._calls.config)

    @property
    def configs(self) -> list[Config]:
        """Every config that the backend offers for this call: those that `tune` tries."""
        return [dict(config) for config in configs_of(self._calls.choice.installed, self._calls.problem)]

    def source(self) -> str:
        """The code that runs: PTX, CUDA C++ or Python, depending on the backend."""
        return self._calls.choice.compiled.source()

    def __repr__(self) -> str:
        return f"<geru.Plan of {self._calls.problem}: {self.backend} {self.config}>"


def _not_kept(name: str) -> ValueError:
    return ValueError(f"{name} is an array in the plan, and a plan keeps no arrays; pass it on every call")


class _UpdatePlan(Plan):
    __slots__ = ()

    def __call__(
        self,
        A: Array,
        x: Array,
        y: Array,
        alpha: Any = _PLANNED,
        *,
        beta: Any = _PLANNED,
        out: Array | None = None,
        epilogue: Epilogue | None = None,
    ) -> Array:
        if alpha is _PLANNED and (alpha := self._alpha) is None:
            raise _not_kept("alpha")
        if beta is _PLANNED and (beta := self._beta) is None:
            raise _not_kept("beta")
        calls = self._calls
        is_plain = epilogue is None and not calls.tracing() and calls.recipe == self._op
        if not is_plain or calls.shortcut(A, x, y, alpha, beta, out) is None:
            calls.call(*update_call(self._op, A, x, y, alpha, beta, out, epilogue))
        return A if out is None else out


class _StepPlan(Plan):
    __slots__ = ()

    def __call__(
        self,
        S: Array,
        x: Array,
        y: Array,
        alpha: Any = _PLANNED,
        *,
        decay: Any = _PLANNED,
        probe: Array | None = None,
        query: Array | None = None,
        index: Array | None = None,
        out: Array | None = None,
    ) -> Array | None:
        if alpha is _PLANNED and (alpha := self._alpha) is None:
            raise _not_kept("alpha")
        if decay is _PLANNED and (decay := self._beta) is None:
            raise _not_kept("decay")
        result = self._calls.call(*step_call(S, x, y, alpha, decay, probe, query, index, out))
        return None if query is None else result


class Request:
    """The arguments of `plan` or `tune`, validated and stripped of their arrays."""

    def __init__(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not any(op is known for known in (geru, gerc, ger, step)):
            raise TypeError(f"op must be geru.geru, geru.gerc, geru.ger or geru.step, not {op!r}")
        self.op = op.__name__
        try:
            bound = inspect.signature(op).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"the arguments must be those of geru.{self.op}: {error}") from None
        bound.apply_defaults()
        backend = bound.arguments.pop("backend")
        recipe, operands = step_call(**bound.arguments) if op is step else update_call(self.op, **bound.arguments)
        self.problem = validate(recipe, operands)
        warn_of_ambiguous_shapes(self.problem)
        self.backend: str | None = ambient_backend() if backend is None else backend
        described = zip(self.problem.roles, self.problem.operands, operands, strict=True)
        #: For each operand its value, if it is a number.
        self.numbers = [None if operand else as_number(role.name, value) for role, operand, value in described]

    def plan(self, config: Config | None = None) -> Plan:
        choice = choose(self.problem, self.backend, config)
        calls = _PlannedCalls(self.op, self.problem, choice.installed.name, choice.config)
        calls.compiled = choice
        return (_StepPlan if self.op == "step" else _UpdatePlan)(self.op, self.numbers[ALPHA : BETA + 1], calls)


def plan(*args: Any, op: Callable[..., Any] = geru, config: Config | None = None, **kwargs: Any) -> Plan:
    """Validate, choose and compile `op(*args, **kwargs)`, without changing any array.

    `config` forces one of the `configs` of an earlier plan, and needs that plan's `backend` too.
    """
    return Request(op, args, kwargs).plan(config)
