"""Plans: a choice of backend and config, made once and kept."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from types import FunctionType
from typing import Any

from geru._api.calls import OPERATION_OF, Array, geru
from geru._api.epilogue import Epilogue
from geru._api.planned import NotKept, PlannedCalls, layout_in_words
from geru._base.positions import ALPHA, BETA, OUT, A
from geru._ops.operation import OPERATIONS, Call, Operation
from geru._ops.problem import Device, Operand, Problem
from geru._ops.recipe import parse
from geru._ops.update import Update
from geru._protocol.backend import Config
from geru._runtime.choice import ambient_backend, choose, configs_of
from geru._runtime.validate import as_number, validate

_PLANNED: Any = type("Planned", (), {"__repr__": lambda self: "<as planned>"})()


def _with_defaults(function: Any, defaults: dict[str, Any]) -> Callable[..., Call]:
    """A copy of the function, in which those parameters have other defaults."""
    parameters = inspect.signature(function).parameters.values()
    own = {p: defaults.get(p.name, p.default) for p in parameters if p.default is not p.empty}
    positional = tuple(value for p, value in own.items() if p.kind != p.KEYWORD_ONLY)
    copy = FunctionType(function.__code__, function.__globals__, None, positional, function.__closure__)
    copy.__kwdefaults__ = {p.name: value for p, value in own.items() if p.kind == p.KEYWORD_ONLY}
    return copy


class Plan:
    """A call prepared for arrays of one layout. `geru.plan` makes it; it keeps no arrays.

    It takes the arguments of its `op`, less `backend`. An omitted number keeps its planned value, as do
    `conjugate=True` and `store=False`.
    `print(plan)` shows the formula, what runs it, and why. It can be copied and pickled.
    """

    __module__ = "geru"
    __slots__ = ("_alpha", "_arguments", "_beta", "_calls", "_numbers", "_op", "_returns_matrix", "_returns_result")

    def __init__(self, operation: Operation, numbers: Sequence[Any], calls: PlannedCalls) -> None:
        """`numbers` has the planned value of each operand from `alpha` on, or None for one that was no number."""
        self._op, self._calls, parsed = operation.name, calls, parse(calls.problem.recipe)
        self._numbers = tuple(numbers)
        kept = {
            k: NotKept() if number is None or k in parsed.lazy.leaves else number
            for k, number in enumerate(numbers, ALPHA)
            if k < len(parsed.declared) and parsed.declared[k].may_be_number
        }
        self._alpha, self._beta = kept[ALPHA], kept[BETA]
        defaults = {parsed.declared[k].name: value for k, value in kept.items()}
        self._arguments = _with_defaults(operation.arguments, defaults | operation.kept_by_plans(parsed.parts))
        self._returns_matrix, self._returns_result = operation.returns_matrix(parsed.parts), bool(parsed.row_outputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            raise TypeError(f"a plan takes no backend; this one's is {self.backend!r}")
        recipe, _, operands = self._arguments(*args, **kwargs)
        result = self._calls.call(recipe, operands)
        if self._returns_matrix:
            return operands[A] if operands[OUT] is None else operands[OUT]
        return result if self._returns_result else None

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

    def __str__(self) -> str:
        problem, choice = self._calls.problem, self._calls.choice
        parsed, planned = parse(problem.recipe), dict(enumerate(self._numbers, ALPHA))
        rows = {}
        for k, (role, operand) in enumerate(zip(parsed.roles, problem.operands, strict=True)):
            if k in parsed.lazy.leaves and not operand:
                rows[k] = role.name, "lazy, and made of the arrays above"
            elif k != OUT or "out" in problem.features:
                rows[k] = role.name, str(planned[k]) if k in planned and not operand else layout_in_words(operand)
        settings = ", ".join(f"{name}={value}" for name, value in choice.config.items()) or "none"
        lines = [*dict.fromkeys(rows.values()), ("backend", f"{self.backend}, as {choice.reason}")]
        lines.append(("config", f"{settings} ({choice.origin})"))
        lines += [("kernel", choice.compiled.summary())] if choice.compiled.summary else []
        width = max(len(name) for name, _ in lines) + 4
        body = (f"  {name:<{width - 2}}{textwrap.indent(text, ' ' * width).lstrip()}" for name, text in lines)
        where = f"in {problem.arithmetic}, for {problem.library} arrays on {problem.device}"
        return "\n".join([f"{self._op}: {parsed.operation.formula(parsed.parts)}, {where}", *body])

    def __reduce__(self) -> tuple[Any, ...]:
        calls = self._calls
        saved = {
            "format": 1,
            "op": self._op,
            "numbers": self._numbers,
            "backend": calls.backend,
            "config": dict(calls.config),
        }
        return Plan._from_pickle, (saved | {"problem": asdict(calls.problem) | {"device": (*calls.problem.device,)}},)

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
        calls = PlannedCalls(saved["op"], Problem(**fields), saved["backend"], saved["config"])
        return _plan_of(OPERATIONS[saved["op"]], saved["numbers"], calls)


class _UpdatePlan(Plan):
    """Written out, which spares a warm call a twentieth of its time."""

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
        calls = self._calls
        alpha, beta = self._alpha if alpha is _PLANNED else alpha, self._beta if beta is _PLANNED else beta
        entries = epilogue is None and not calls.tracing() and calls.entries.get(self._op)
        if not entries or entries[0](A, x, y, alpha, beta, out) is None:
            recipe, _, operands = self._arguments(A, x, y, alpha, beta=beta, out=out, epilogue=epilogue)
            calls.call(recipe, operands)
        return A if out is None else out


def _plan_of(operation: Operation, numbers: Sequence[Any], calls: PlannedCalls) -> Plan:
    return (_UpdatePlan if isinstance(operation, Update) else Plan)(operation, numbers, calls)


class Request:
    """The arguments of `plan` or `tune`, validated and stripped of their arrays."""

    def __init__(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not any(op is known for known in OPERATION_OF):
            names = ", ".join(f"geru.{operation.name}" for operation in OPERATION_OF.values())
            raise TypeError(f"op must be one of {names}, not {op!r}")
        try:
            inspect.signature(op).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"the arguments must be those of geru.{OPERATION_OF[op].name}: {error}") from None
        recipe, backend, operands = OPERATION_OF[op].arguments(*args, **kwargs)
        self.operation, self.problem = parse(recipe).operation, validate(recipe, operands)
        self.backend = ambient_backend() if backend is None else backend
        described = zip(self.problem.roles, self.problem.operands, operands, strict=True)
        #: For each operand its value, if it is a number.
        self.numbers = [None if operand else as_number(role.name, value) for role, operand, value in described]

    def plan(self, config: Config | None = None) -> Plan:
        choice = choose(self.problem, self.backend, config)
        calls = PlannedCalls(self.operation.name, self.problem, choice.installed.name, choice.config, choice)
        return _plan_of(self.operation, self.numbers[ALPHA:], calls)


def plan(*args: Any, op: Callable[..., Any] = geru, config: Config | None = None, **kwargs: Any) -> Plan:
    """Validate, choose and compile `op(*args, **kwargs)`, without changing any array.

    `config` forces one of the `configs` of an earlier plan, and needs that plan's `backend` too.
    """
    return Request(op, args, kwargs).plan(config)
