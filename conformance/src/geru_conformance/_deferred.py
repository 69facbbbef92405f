"""A `geru.Deferred` beside the plain matrix that it stands for, with calls that are checked as they are made."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import geru
from geru_conformance._arrays import Array, native, wide
from geru_conformance._bounds import Arithmetic, Bounded, size_of
from geru_conformance._places import declared
from geru_conformance._rig import Rig

ALL = slice(None)


def deferred(rig: Rig, A: Array, capacity: int | None = None, buffer_dtype: str | None = None) -> geru.Deferred:
    """Core passes over a backend that cannot defer, which would then seem to conform. So this refuses for it."""
    if "deferred" not in declared(rig.backend).features:
        raise geru.Unsupported(f"backend {rig.backend!r} does not support deferred updates")
    rig.only(buffer_dtype is None or rig.place.has(buffer_dtype), f"a library with {buffer_dtype}")
    return geru.Deferred(A.native, capacity, buffer_dtype=buffer_dtype)


class Followed:
    """Use it under `geru.use`. After each call, the bytes of `A` may have changed only where a fold was due.

    A matrix that was folded is checked, and then followed from what it holds. So the bounds never grow past those of
    `capacity` updates.

    Attributes:
        value: That of `D`, in float64 or complex128.
        pending: For each matrix, how many updates it has had since its last fold.
    """

    def __init__(self, rig: Rig, A: Array, capacity: int | None = None, buffer_dtype: str | None = None) -> None:
        self.rig, self.A, self.D = rig, A, deferred(rig, A, capacity, buffer_dtype)
        self.value, self.pending = wide(A), np.zeros(A.host.shape[:-2], int)
        self._size, self._bounds, self._buffer_dtype = size_of(self.value), Arithmetic(A.host.dtype), buffer_dtype

    def update(self, x: Array, y: Array, alpha: Any = 1.0, *, beta: Any = 1.0, op: str = "geru") -> None:
        x_now, y_now = wide(x), wide(y)
        alpha_now, beta_now = (self._bounds.judged(np.asarray(wide(scalar))) for scalar in (alpha, beta))
        assert getattr(geru, op)(self.D, x.native, y.native, native(alpha), beta=native(beta)) is self.D
        self.value = getattr(geru.reference, op)(self.value, x_now, y_now, alpha_now, beta=beta_now)
        self._size = geru.reference.geru(self._size, *map(size_of, (x_now, y_now, alpha_now)), beta=size_of(beta_now))
        self.pending += 1
        self._check_memory(self.pending == self.D.capacity, [x, y, alpha, beta])

    def update_at_random(self, count: int = 1, alpha: Any = 0.75, *, beta: Any = 0.875, op: str = "geru") -> None:
        (*batch, m, n), dtype = self.A.host.shape, self.A.host.dtype
        for _ in range(count):
            x, y = (self.rig.random((*batch, size), dtype) for size in (m, n))
            self.update(x, y, alpha, beta=beta, op=op)

    def read(self, key: Any, may_flush: bool = False) -> Any:
        """`key` may hold an `Array` only if it is one."""
        result, on_host = self.D[native(key)], key.host if isinstance(key, Array) else key
        got = self._downloaded(result)
        assert got.dtype == self.A.host.dtype
        self._bounded(on_host).check(got, f"D[{on_host}]")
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
        with np.errstate(all="ignore"):
            value, size = product(self.value, wide(v)), product(self._size, size_of(wide(v)))
        updates = self.pending[..., None]
        self._bounds.deferred(value, size, updates, self._buffer_dtype, v.host.size).check(got, "the product")
        self._check_memory(False, [v])
        return result

    def multiply_on_both_sides(self) -> None:
        (m, n), dtype = self.A.host.shape[-2:], self.A.host.dtype
        self.multiply(self.rig.random(n, dtype))
        self.multiply(self.rig.random(m, dtype), is_on_the_right=False)

    def assign(self, key: Any, values: Any, may_flush: bool = False) -> None:
        """Unless it may flush, the key picks whole matrices, and no other may be touched."""
        on_host, is_picked = key.host if isinstance(key, Array) else key, np.zeros(self.value.shape, bool)
        self.value[on_host], self._size[on_host], is_picked[on_host] = wide(values), size_of(wide(values)), True
        self.D[native(key)] = native(values)
        if may_flush:
            self.flush()
        else:
            self.pending[is_picked.all((-2, -1))] = 0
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

    def _downloaded(self, result: Any) -> NDArray[Any]:
        return np.asarray(self.rig.place.download(result))

    def _bounded(self, key: Any) -> Bounded:
        updates = np.broadcast_to(self.pending[..., None, None], self.value.shape)
        return self._bounds.deferred(self.value[key], self._size[key], updates[key], self._buffer_dtype)

    def _check_memory(self, is_written: Any, operands: Iterable[Any] = ()) -> None:
        is_written = np.broadcast_to(is_written, self.pending.shape)
        written = [(*at, ...) for at in np.ndindex(self.pending.shape) if is_written[at]]
        outputs = [(f"matrix {at[:-1]} of A", self.A[at], self._bounded(at)) for at in written]
        with self.rig.checking([self.A, *operands], outputs):
            pass
        for at, (_, matrix, _) in zip(written, outputs, strict=True):
            self.value[at], self._size[at], self.pending[at] = wide(matrix), size_of(wide(matrix)), 0
