"""A `geru.Deferred` beside the plain matrix that it stands for, with calls that are checked as they are made."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import geru
from geru_conformance._arrays import Array, native, wide
from geru_conformance._bounds import TENSOR_CORE_EPS, Arithmetic, Bounded, Formulas, size_of, terms_of_output
from geru_conformance._lazy import as_passed
from geru_conformance._places import declared
from geru_conformance._rig import Rig, exact_arguments, suits_tensor_cores

ALL = slice(None)
#: The shapes that a decay may end in, by whether it varies down the rows and along the columns.
DECAYS = {"matrix": (False, False), "column": (False, True), "row": (True, False), "element": (True, True)}


def deferred(rig: Rig, A: Array, capacity: int | None = None, buffer_dtype: str | None = None) -> geru.Deferred:
    """Core passes over a backend that cannot defer, which would then seem to conform. So this refuses for it."""
    if "deferred" not in declared(rig.backend).features:
        raise geru.Unsupported(f"backend {rig.backend!r} does not support deferred updates")
    rig.only(buffer_dtype is None or rig.place.has(buffer_dtype), f"a library with {buffer_dtype}")
    return geru.Deferred(A.native, capacity, buffer_dtype=buffer_dtype)


class Drafts(NamedTuple):
    """A scan whose tokens some slots hold, and the state that it began from."""

    start: Formulas
    arguments: Formulas


class Followed:
    """Use it under `geru.use`. After each call, the bytes of `A` may have changed only where a fold was due.

    A matrix that was folded is checked, and then followed from what it holds. So the bounds never grow past those of
    the tokens since its last fold. With `is_exact`, the caller vouches that no operation needs to round.

    Attributes:
        pending: For each matrix, how many updates it has had since its last fold.
        refuses_to_accept: Whether the latest scan with `store=False` could not hold its drafts.
    """

    def __init__(
        self, rig: Rig, A: Array, capacity: int | None = None, buffer_dtype: str | None = None, is_exact: bool = False
    ) -> None:
        self.rig, self.A, self.D = rig, A, deferred(rig, A, capacity, buffer_dtype)
        self.pending, self.refuses_to_accept = np.zeros(A.host.shape[:-2], int), False
        self._formulas, self._bounds = Formulas.of(wide(A)).copy(), Arithmetic(A.host.dtype)
        self._eps, self._buffer_eps = self._bounds.eps, float(ml_dtypes.finfo(buffer_dtype or self._bounds.real).eps)
        self._is_exact, self._terms_of_probe = is_exact, 0
        self._decays = {DECAYS["matrix"]}
        self._drafts: dict[int, Drafts] = {}

    @property
    def value(self) -> NDArray[Any]:
        """That of `D`, in float64 or complex128."""
        return self._formulas.value

    def update(self, x: Array, y: Array, alpha: Any = 1.0, *, beta: Any = 1.0, op: str = "geru") -> None:
        now = wide(x), wide(y), self._bounds.judged(np.asarray(wide(alpha)))
        beta_now = self._bounds.judged(np.asarray(wide(beta)))
        assert getattr(geru, op)(self.D, x.native, y.native, native(alpha), beta=native(beta)) is self.D
        value, *sizes, tokens = self._formulas
        least, most = (geru.reference.geru(size, *map(size_of, now), beta=size_of(beta_now)) for size in sizes)
        self._formulas = Formulas(getattr(geru.reference, op)(value, *now, beta=beta_now), least, most, tokens + 1)
        self.pending += 1
        self._drafts.clear()
        self._check_memory(self.pending >= self.D.capacity, [x, y, alpha, beta])

    def update_at_random(self, count: int = 1, alpha: Any = 0.75, *, beta: Any = 0.875, op: str = "geru") -> None:
        (*batch, m, n), dtype = self.A.host.shape, self.A.host.dtype
        for _ in range(count):
            x, y = (self.rig.random((*batch, size), dtype) for size in (m, n))
            self.update(x, y, alpha, beta=beta, op=op)

    def step(self, op: str = "step", out: Array | None = None, **given: Any) -> None:
        """A step, or with `op` a "scan". All of its arguments go by name."""
        given = {"alpha": 1.0} | {name: value for name, value in given.items() if value is not None}
        arguments, store = self._bounds.for_each_formula(exact_arguments(self._bounds, given)), given.get("store")
        result = getattr(geru, op)(self.D, **{name: as_passed(v) for name, v in given.items()}, out=native(out))

        n, is_deferred = self.A.host.shape[-1], self._defers(arguments.value)
        self._eps = TENSOR_CORE_EPS if suits_tensor_cores(self._bounds, given) else self._eps
        self._terms_of_probe = n if "probe" in given else self._terms_of_probe
        makes_drafts = op == "scan" and store is False
        tokens = self._count(op, arguments.tokens | {"store": None} if makes_drafts else arguments.tokens)
        is_stored = (tokens > 0) & (store is not False)
        is_folded_first = makes_drafts & (self.pending + tokens > self.D.capacity) | (not is_deferred)
        start = self._formulas.copy()
        self._allow_for_rounding(start, is_folded_first)
        self._formulas, o = start.after(op, arguments)
        self.pending += tokens * is_stored
        self._drop_drafts(tokens > 0)
        if makes_drafts:
            self._fold_first(is_folded_first & is_deferred)
            self.refuses_to_accept = not is_deferred
            self._drafts |= dict.fromkeys(self._slots((tokens > 0) & is_deferred), Drafts(start, arguments))

        expected = None if o.value is None else self._bounded(o, terms_of_output(n, given))
        if expected and not out:
            self.rig.check_new_result(result, expected, self.A, given["x"])
        else:
            assert result is native(out)
        if not is_deferred:
            self.flush()
        is_full = is_stored & (self.pending >= self.D.capacity)
        self._check_memory(is_full, [*given.values(), out], [("out", out, expected)] if out else [])

    def scan(self, **given: Any) -> None:
        self.step("scan", **given)

    def accept(self, counts: Any, index: Array | None = None) -> None:
        if self.refuses_to_accept:
            with self.refuses(ValueError, "drafts"):
                self.D.accept(native(counts), native(index))
            return
        self.D.accept(native(counts), native(index))
        slots = self._slots(True) if index is None else index.host.tolist()
        on_host = np.broadcast_to(counts.host if isinstance(counts, Array) else counts, len(slots))
        for slot, count in zip(slots, on_host, strict=True):
            if (drafts := self._drafts.pop(slot, None)) and count > 0:
                self._apply(drafts, slot, count)
        self._check_memory(False, [counts, index])

    def _apply(self, drafts: Drafts, slot: int, count: int) -> None:
        at = slot if self.pending.ndim else ()
        for own, start, given in zip(self._formulas, *drafts, strict=True):
            arguments = {name: value for name, value in given.items() if name != "store"}
            own[at] = geru.reference.accept(start, count, **arguments)[at]
        self.pending[at] += (self._formulas.tokens - drafts.start.tokens)[..., 0, 0][at].astype(int)

    def read(self, key: Any, may_flush: bool = False) -> Any:
        """`key` may hold an `Array` only if it is one."""
        result, on_host = self.D[native(key)], key.host if isinstance(key, Array) else key
        got = self._downloaded(result)
        assert got.dtype == self.A.host.dtype
        self._part(on_host).check(got, f"D[{on_host}]")
        if may_flush:
            self.flush()
        self._check_memory(False)
        return result

    def read_lines(self) -> None:
        """The last row, the first column and an element of each matrix."""
        m, n = self.A.host.shape[-2:]
        for key in [(..., -1, ALL)] * bool(m) + [(..., 0)] * bool(n) + [(..., m // 2, n - 1)] * bool(m and n):
            self.read(key)

    def multiply(self, v: Array, is_on_the_right: bool = True) -> Any:
        """`D @ v`, or `v @ D`, for a vector."""

        def product(matrix: Any, vector: Any) -> Any:
            return matrix @ vector if is_on_the_right else vector @ matrix

        result = product(self.D, v.native)
        got = self._downloaded(result)
        assert got.dtype == self._downloaded(product(self.A.native, v.native)).dtype
        value, *sizes, tokens = self._formulas
        with np.errstate(all="ignore"):
            least, most = (product(size, size_of(wide(v))) for size in sizes)
            formulas = Formulas(product(value, wide(v)), least, most, tokens[..., 0])
        self._bounded(formulas, v.host.size).check(got, "the product")
        self._check_memory(False, [v])
        return result

    def multiply_on_both_sides(self) -> None:
        (m, n), dtype = self.A.host.shape[-2:], self.A.host.dtype
        self.multiply(self.rig.random(n, dtype))
        self.multiply(self.rig.random(m, dtype), is_on_the_right=False)

    def assign(self, key: Any, values: Any, may_flush: bool = False) -> None:
        """Unless it may flush, the key picks whole matrices, and no other may be touched."""
        on_host, is_picked = key.host if isinstance(key, Array) else key, np.zeros(self.value.shape, bool)
        self.value[on_host], is_picked[on_host] = wide(values), True
        self._formulas.least[on_host] = self._formulas.most[on_host] = size_of(wide(values))
        self.D[native(key)] = native(values)
        self._drop_drafts(is_picked.any((-2, -1)))
        if may_flush:
            self.flush()
        else:
            self._formulas.tokens[is_picked.all((-2, -1))] = 0
            self._check_memory(is_picked.all((-2, -1)), [values])

    def flush(self, index: Any = None) -> None:
        assert self.D.flush(native(index)) is self.A.native
        is_picked = np.full(self.pending.shape, index is None)
        if index is not None:
            is_picked[np.isin(np.arange(len(is_picked)), index.host if isinstance(index, Array) else index)] = True
        self._check_memory(is_picked, [index])

    def refuses(self, error: Any, match: str) -> Any:
        """A context in which a call must raise, and write nothing."""
        return self.rig.raises(error, match, self.A)

    def _defers(self, arguments: dict[str, Any]) -> bool:
        """The first decay for each row or for each column shuts the other kind out."""
        m, n = np.atleast_2d(arguments.get("decay", 1)).shape[-2:]
        if np.ndim(arguments.get("store", False)):
            return False
        if len(self._decays) == 1 and (m > 1) != (n > 1):
            self._decays.add((m > 1, n > 1))
        return (m > 1, n > 1) in self._decays

    def _count(self, op: str, counting: dict[str, Any]) -> NDArray[Any]:
        """How many tokens the call writes into each matrix."""
        counts, _ = getattr(geru.reference, op)(np.zeros_like(self._formulas.tokens), **counting)
        return counts[..., 0, 0].astype(int)

    def _slots(self, is_picked: Any) -> list[int]:
        """Those that hold a picked matrix. One matrix alone is slot 0."""
        is_picked = np.atleast_1d(np.broadcast_to(is_picked, self.pending.shape))
        return sorted(set(np.nonzero(is_picked)[0].tolist()))

    def _matrices(self, is_picked: Any) -> list[tuple[Any, ...]]:
        is_picked = np.broadcast_to(is_picked, self.pending.shape)
        return [(*at, ...) for at in np.ndindex(self.pending.shape) if is_picked[at]]

    def _drop_drafts(self, is_written: Any) -> None:
        for slot in self._slots(is_written):
            self._drafts.pop(slot, None)

    def _downloaded(self, result: Any) -> NDArray[Any]:
        return np.asarray(self.rig.place.download(result))

    def _bounded(self, formulas: Formulas, more_terms: int = 0) -> Bounded:
        of_token = 8 * max(self._eps, self._buffer_eps) + self._terms_of_probe * self._eps
        factor = 0 if self._is_exact else of_token * formulas.tokens + more_terms * self._eps
        return self._bounds.within(formulas, factor, is_vague=True)

    def _part(self, key: Any) -> Bounded:
        return self._bounded(Formulas(*(np.broadcast_to(own, self.value.shape)[key] for own in self._formulas)))

    def _fold_first(self, is_due: Any) -> None:
        """For a scan that folds before its first draft."""
        for at in self._matrices(is_due):
            matrix = self.A[at]
            matrix.host[...] = matrix.read()
            self._part(at).check(matrix.meaning(matrix.host), f"matrix {at[:-1]} of A")
            self._start_again(at)

    def _allow_for_rounding(self, formulas: Formulas, is_folded: Any) -> None:
        """For work that may begin from the value as it was before a fold, or as that fold rounded it."""
        limits = ml_dtypes.finfo(self.A.host.dtype)
        for at in self._matrices(is_folded & (self.pending > 0)):
            formulas.most[at] += float(limits.eps) / 2 * np.maximum(formulas.most[at], float(limits.smallest_normal))

    def _start_again(self, at: tuple[Any, ...]) -> None:
        is_folded = np.zeros(self.pending.shape, bool)
        is_folded[at] = True
        for slot in self._drafts.keys() & self._slots(is_folded):
            self._allow_for_rounding(self._drafts[slot].start, is_folded)
        for own, fresh in zip(self._formulas, Formulas.of(wide(self.A[at])), strict=True):
            own[at] = fresh
        self.pending[at] = 0

    def _check_memory(self, is_written: Any, operands: Iterable[Any] = (), outputs: Iterable[Any] = ()) -> None:
        written = self._matrices(is_written)
        matrices = [(f"matrix {at[:-1]} of A", self.A[at], self._part(at)) for at in written]
        with self.rig.checking([self.A, *operands], [*matrices, *outputs]):
            pass
        for at in written:
            self._start_again(at)
