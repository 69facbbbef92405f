"""Random programs on a deferred matrix."""

import random
from collections.abc import Callable
from typing import Any

import geru
from geru_conformance._arrays import Array
from geru_conformance._deferred import ALL, Followed
from geru_conformance._tokens import Tokens


class Program:
    """Its operands have the type of `A` and few shapes, so that a long program needs few kernels."""

    def __init__(self, d: Followed, generator: random.Random) -> None:
        self.d, self.rig = d, d.rig
        self.choice: Callable[[Any], Any] = generator.choice
        self.shape, self.dtype = d.A.host.shape, d.A.host.dtype
        self.batch, (self.m, self.n) = self.shape[:-2], self.shape[-2:]

    def actions(self) -> list[Callable[[], None]]:
        return [self.update] * 8 + [self.read] * 3 + [self.multiply, self.assign, self.flush, self.bad_call]

    def run(self, length: int) -> None:
        for _ in range(length):
            self.choice(self.actions())()
        self.d.flush()

    def random(self, *shape: int) -> Array:
        return self.rig.random(shape, self.dtype)

    def position(self, size: int) -> int:
        return self.choice(range(-size, size))

    def update(self) -> None:
        x, y = self.random(*self.batch, self.m), self.random(*self.batch, self.n)
        numbers = [1.0, 1.0, 0.75, -0.5, 0.0]
        alpha, beta = self.choice(numbers), self.choice(numbers)
        if self.choice([False, False, True]):
            alpha, beta = (self.rig.array(self.rig.generator.choice(numbers, self.batch), self.dtype) for _ in range(2))
        self.d.update(x, y, alpha, beta=beta, op=self.choice(["geru", "gerc"]) if self.dtype.kind == "c" else "geru")

    def read(self) -> None:
        i, j = self.position(self.m), self.position(self.n)
        batch = self.choice([[...], [self.position(size) for size in self.batch]])
        self.d.read((*batch, *self.choice([(i, ALL), (ALL, j), (i, j), (i, slice(1, None, 2))])))

    def multiply(self) -> None:
        is_on_the_right = self.choice([True, False])
        self.d.multiply(self.random(self.n if is_on_the_right else self.m), is_on_the_right)

    def assign(self) -> None:
        if self.batch and self.choice([True, True, False]):
            self.d.assign(self.position(self.batch[0]), self.random(*self.shape[1:]))
        else:
            self.d.assign((..., self.position(self.m), ALL), self.random(self.n), may_flush=True)

    def flush(self) -> None:
        self.d.flush(self.choice([None, *([slot] for slot in range(self.batch[0]))]) if self.batch else None)

    def bad_call(self) -> None:
        D, x, long = self.d.D, self.random(self.m).native, self.random(self.m + self.n + 1).native
        error, call = self.choice(
            [
                (ValueError, lambda: geru.geru(D, x, long)),
                (ValueError, lambda: geru.step(D, x, long)),
                (IndexError, lambda: D[..., self.n]),
            ]
        )
        with self.d.refuses(error, "."):
            call()


class Decoding(Program):
    """It has steps, scans, drafts and accepts too. On a pool, each of them has an index."""

    def __init__(self, d: Followed, generator: random.Random, tokens: Tokens, is_packed: bool) -> None:
        super().__init__(d, generator)
        self.sample, self.tokens, self.is_packed = generator.sample, tokens, is_packed

    def actions(self) -> list[Callable[[], None]]:
        own = [self.step] * 3 + [self.scan] * 2 + [self.draft] * 5 + [self.accept] * 5 + [self.on_the_matrix]
        return [*own, self.update, self.read, self.read, self.multiply, self.assign, self.flush, self.bad_call]

    def slots(self) -> list[int] | None:
        """As many entries as the pool has slots, of which up to two are padding."""
        return self.sample(range(-1, self.batch[0] + 1), self.batch[0]) if self.batch else None

    def several(self, most: int) -> dict[str, Any]:
        slots, counts = self.slots(), [0, 1, 1, min(2, most), min(3, most), most]
        if slots and self.is_packed:
            return self.tokens.packed([self.choice(counts) for _ in slots], slots)
        return self.tokens.scan(self.choice(counts), slots)

    def step(self) -> None:
        self.d.step(**self.tokens.step(self.slots()), store=self.choice([None, None, False]))

    def scan(self) -> None:
        self.d.scan(**self.several(self.d.D.capacity + 1))

    def draft(self) -> None:
        self.d.scan(**self.several(self.d.D.capacity), store=False)

    def accept(self) -> None:
        slots, counts = self.slots(), [-1, 0, 1, 1, 2, 3, 99]
        if slots is None or self.choice([False, False, True]):
            self.d.accept(self.choice(counts))
        else:
            each = [self.choice(counts) for _ in slots]
            self.d.accept(self.rig.array(each, "int32"), self.rig.array(slots, "int32"))

    def on_the_matrix(self) -> None:
        """A step that cannot be deferred."""
        if slots := self.slots():
            store = [slot if self.choice([True, False]) else -1 for slot in slots]
            self.d.step(**self.tokens.step(slots), store=self.rig.array(store, "int32"))
