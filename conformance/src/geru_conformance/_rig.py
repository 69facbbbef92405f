"""What a test works with: arrays in one place, and calls on one backend that are checked as they are made."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytest

import geru
from geru_conformance._arrays import LAYOUTS, Array, Layout, native, wide
from geru_conformance._bounds import Arithmetic, Bounded, Steps
from geru_conformance._lazy import Lazy, arrays_in, as_passed
from geru_conformance._place import Place
from geru_conformance._places import declared

TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
REAL_TYPES, COMPLEX_TYPES = TYPES[:4], TYPES[4:]
#: The types that `quantize` writes.
QUANTIZED = ("int8", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16")
#: The updates that take one vector, and all those that keep a matrix symmetric or Hermitian.
OF_ONE_VECTOR = ("syr", "her")
SYMMETRIC = (*OF_ONE_VECTOR, "syr2", "her2")
#: How a skip begins when the place cannot express the case. The report leaves those out.
NOT_APPLICABLE = "not applicable"
#: The environment variable that carries the command line to the tests.
SETTINGS = "GERU_CONFORMANCE_SETTINGS"


def chain(steps: Steps) -> geru.Epilogue:
    epilogue = geru.Epilogue()
    for method, *arguments in steps:
        epilogue = getattr(epilogue, method)(*map(native, arguments))
    return epilogue


def exact_arguments(bounds: Arithmetic, arguments: dict[str, Any]) -> dict[str, Any]:
    """What those of a step hold now. Slots and offsets stay integers."""

    def exactly(value: Any) -> Any:
        is_slots = isinstance(value, Array) and value.host.dtype.kind == "i"
        return value.bounded(bounds) if isinstance(value, Lazy) else value.host.copy() if is_slots else wide(value)

    return {name: exactly(value) for name, value in arguments.items()}


def suits_tensor_cores(bounds: Arithmetic, arguments: dict[str, Any]) -> bool:
    along_rows = [array for name in ("y", "probe", "query") for array in arrays_in(arguments.get(name))]
    return bounds.real is np.float32 and all(array.host.itemsize == 2 for array in along_rows)


class Rig:
    def __init__(
        self, backend: str, place: Place, may_refuse: bool, config_number: int = 0, guard_bytes: int = 256
    ) -> None:
        """`update` takes that one of the backend's configs, of which the first is the default."""
        self.config_number, self.guard_bytes = config_number, guard_bytes
        self.backend, self.place, self.may_refuse = backend, place, may_refuse
        self.generator = np.random.default_rng(0)
        self.refusals: list[str] = []

    def only(self, condition: bool, what: str) -> None:
        if not condition:
            pytest.skip(f"{NOT_APPLICABLE}: needs {what}")

    def needs(self, capability: str) -> None:
        self.only(capability in self.place.capabilities, f"a place with {capability}")

    def needs_promise(self, clause: str) -> None:
        self.only(clause in declared(self.backend).promises, "a backend that promises it")

    def share(self, configs: list[Any], number: int) -> list[Any]:
        """A third of the configs, so that several workers can compile them."""
        self.only(number < len(configs), "more configs")
        return configs[number::3]

    def array(
        self, values: Any, dtype: Any = "float32", layout: str | Layout = "row", guard: float | None = None
    ) -> Array:
        """Around a vector lies NaN, which spoils whatever reads it; around the rest a number, which a write changes."""
        self.only(self.place.has(dtype), f"a library with {dtype}")
        with np.errstate(all="ignore"):
            typed = np.asarray(values).astype(dtype)
        if guard is None:
            guard = np.nan if typed.ndim == 1 and typed.dtype.kind != "i" else 24
        return Array.of(
            self.place, typed, LAYOUTS[layout] if isinstance(layout, str) else layout, guard, self.guard_bytes
        )

    def random(
        self,
        shape: Any,
        dtype: Any = "float32",
        layout: str | Layout = "row",
        scale: float = 1,
        guard: float | None = None,
    ) -> Array:
        re, im = scale * self.generator.standard_normal((2, *np.atleast_1d(shape).astype(int)))
        return self.array(re + 1j * im if np.dtype(dtype).kind == "c" else re, dtype, layout, guard)

    def output(self, shape: Any, dtype: Any = "float32", layout: str | Layout = "row") -> Array:
        """Filled with what no test expects, so that an element left unwritten shows."""
        return self.array(np.full(shape, -96), dtype, layout, guard=24)

    def operands(self, shape: tuple[int, ...], dtype: Any = "float32", layout: str | Layout = "row") -> list[Array]:
        """`A`, `x` and `y`."""
        vectors = self.random(shape[:-1], dtype), self.random((*shape[:-2], shape[-1]), dtype)
        return [self.random(shape, dtype, layout), *vectors]

    def factors(
        self, shape: tuple[int, ...], k: int, dtype: Any = "float32", layouts: Any = ("row", "row")
    ) -> list[Array]:
        """`X` and `Y` for a matrix of that shape, with NaN around them."""
        *batch, m, n = shape
        each = zip((m, n), layouts, strict=True)
        return [self.random((*batch, size, k), dtype, layout, guard=np.nan) for size, layout in each]

    def call(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call without checking it. `op` is one of geru's operations, or `geru.plan` or `geru.tune`."""
        keywords = {name: as_passed(value) for name, value in kwargs.items()}
        return op(*map(as_passed, args), **keywords, backend=self.backend)

    def _on_backend(self, op: str) -> Callable[..., Any]:
        return functools.partial(getattr(geru, op), backend=self.backend)

    def _in_another_config(self, op: str) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            plan = functools.partial(geru.plan, *args, **kwargs, op=getattr(geru, op), backend=self.backend)
            configs = plan().configs
            self.only(self.config_number < len(configs), "more configs")
            return plan(config=configs[self.config_number])(*args, **kwargs)

        return run

    def update(
        self,
        A: Array,
        x: Array,
        y: Array,
        alpha: Any = 1.0,
        *,
        beta: Any = 1.0,
        out: Array | None = None,
        steps: Steps | None = None,
        op: str = "geru",
        conjugate: bool = False,
        query: Array | None = None,
        via: Callable[..., Any] | None = None,
    ) -> None:
        """Make the call, or have `via` make it, and check every byte of every argument's memory.

        For "syr" and "her", which alone take `query`, `y` is `x` again. For "rank_k", which alone takes `conjugate`,
        they are the factors.
        """
        target, bounds, operands = (out or A, Arithmetic(A.host.dtype), [v for step in steps or () for v in step])
        exact: dict[str, Any] = {"A": wide(A), "alpha": wide(alpha), "beta": wide(beta)}
        if op == "rank_k":
            matrix = bounds.rank_k(X=wide(x), Y=wide(y), conjugate=conjugate, **exact)
        else:
            matrix = bounds.update(op, x=wide(x), y=wide(y), **exact)
        matrix, reductions = bounds.epilogue(matrix, [tuple(map(wide, s)) for s in steps or ()], target.host.dtype)
        outputs = [("the matrix", target, matrix)]
        reduced = [step for step in steps or () if step[0] == "reduce"]
        outputs += [(f"the {s[1]}", s[2], bounded) for s, bounded in zip(reduced, reductions, strict=True)]
        args = (A, x, alpha) if op in OF_ONE_VECTOR else (A, x, y, alpha)
        kwargs = {"beta": native(beta), "out": native(out)} | ({"conjugate": True} if conjugate else {})
        if op not in SYMMETRIC:
            kwargs["epilogue"] = None if steps is None else chain(steps)
        with self.checking([A, x, y, alpha, beta, out, query, *operands], outputs):
            run = via or (self._in_another_config(op) if self.config_number else self._on_backend(op))
            if query is None:
                assert run(*map(native, args), **kwargs) is target.native, "another array was returned"
            else:
                result = bounds.query(op, x=wide(x), query=wide(query), **exact)
                self.check_new_result(run(*map(native, args), **kwargs, query=query.native), result, A, x)

    def step(
        self,
        S: Array,
        x: Array | Lazy,
        y: Array | Lazy,
        alpha: Any = 1.0,
        *,
        out: Array | None = None,
        via: Callable[..., Any] | None = None,
        op: str = "step",
        **others: Any,
    ) -> None:
        """As `update`, for the recurrent step or for a "scan"."""
        others, bounds = {name: value for name, value in others.items() if value is not None}, Arithmetic(S.host.dtype)
        values = exact_arguments(bounds, {"x": x, "y": y, "alpha": alpha, **others})
        is_narrow = suits_tensor_cores(bounds, {"y": y, **others})
        state, o, tokens = bounds.step(op, wide(S), on_tensor_cores=op == "scan" and is_narrow, **values)
        is_stored, before = others.get("store") is not False, S.host.copy()
        outputs = [("the state", S, state)] * is_stored + ([("out", out, o)] if out and o else [])
        with self.checking([S, x, y, alpha, out, *others.values()], outputs):
            run = via or self._on_backend(op)
            keywords = {name: as_passed(value) for name, value in others.items()}
            got = run(*map(as_passed, (S, x, y, alpha)), out=native(out), **keywords)
            if o is None or out:
                assert got is native(out)
            else:
                self.check_new_result(got, o, S, x)
        idle = tokens == 0
        assert S.host[idle].tobytes() == before[idle].tobytes(), "a slot changed that was not to be written"

    def check_new_result(self, result: Any, expected: Bounded, matrix: Array, x: Array | Lazy) -> None:
        got, lender = self.place.download(result), matrix if matrix.host.dtype.kind == "c" else x
        assert got.dtype == (Arithmetic(matrix.host.dtype).real if isinstance(lender, Lazy) else lender.host.dtype)
        expected.check(got, "the output")

    def scan(self, *args: Any, **kwargs: Any) -> None:
        self.step(*args, **kwargs, op="scan")

    @contextmanager
    def checking(self, arguments: Iterable[Any], outputs: Iterable[tuple[str, Array, Bounded]] = ()) -> Iterator[None]:
        """The outputs must come within their bounds, and nothing else may change. After a refusal, nothing at all."""
        memories = {array.memory for value in arguments for array in arrays_in(value)}
        try:
            yield
        except geru.Unsupported as refusal:
            if not self.may_refuse:
                raise
            self.refusals.append(str(refusal))
            outputs = ()
        actual = {memory: self.place.download(memory.device) for memory in memories}
        for name, array, bounded in outputs:
            got = array.within(actual[array.memory])
            bounded.check(array.meaning(got), name)
            array.host[...] = got
        for memory, data in actual.items():
            changed = np.flatnonzero(data != memory.expected)
            assert not changed.size, f"{changed.size} bytes outside the outputs changed, first at {changed[0]}"

    @contextmanager
    def raises(self, error: Any, match: str, *arguments: Any) -> Iterator[None]:
        with self.checking(arguments), pytest.raises(error, match=match):
            yield
