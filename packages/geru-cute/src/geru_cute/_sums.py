"""The scan of a window, on a few sums in place of the state. Each is indexed `(half, turn)`, as the cells are."""

import itertools
from collections.abc import Callable
from typing import Any

from cutlass import Float32, cute

from geru_cute._planes import Gram
from geru_cute._primitives import TABLE
from geru_cute._shares import Shares

fma, where = TABLE["fma"], TABLE["where"]
HALVES = range(2)


class Sums:
    def __init__(self, shares: Shares, starts: dict[str, Any], grams: dict[str, Gram]) -> None:
        """By "probe" and "query", `starts` has their products with the state, and `grams` those with the keys."""
        self._shares, self._grams, self._turns = shares, grams, range(shares.window.length // 4)
        #: Their products with the state so far. That of a query is final once its own token is taken.
        self.of = {name: cute.make_rmem_tensor((2, len(self._turns)), Float32) for name in starts}
        for name, half, turn in itertools.product(starts, HALVES, self._turns):
            self.of[name][half, turn] = starts[name][turn // 2][2 * half + turn % 2]
        #: How much of each key the state has gained.
        self.weights = cute.make_rmem_tensor((2, len(self._turns)), Float32)
        self.weights.fill(0)
        #: What the decays have left of the old state.
        self.fade = cute.make_rmem_tensor(1, Float32)
        self.fade.fill(1)

    def take(self, token: int, decay: Float32, weight_of: Callable[[int, int], Float32]) -> None:
        """`weight_of(half, turn)` counts only in the lane that has this token's cells. It may read `of["probe"]`."""
        shares, eight, own, owner = self._shares, token // 8, token // 8 * 2 + token % 2, token % 8 // 2
        so_far, coming = self._turns[: 2 * eight + 2], self._turns[2 * eight :]
        self.fade[0] *= decay
        for cell in itertools.product(HALVES, so_far):
            self.weights[cell] *= decay
        for cell in itertools.product(HALVES, coming) if "probe" in self.of else ():
            self.of["probe"][cell] *= decay

        weights = [cute.arch.shuffle_sync(weight_of(half, own), shares.lane & ~3 | owner) for half in HALVES]
        for half in HALVES:
            self.weights[half, own] = where(shares.c == owner, weights[half], self.weights[half, own])
        for name, sums in self.of.items():
            with_key = {turn // 2: self._grams[name].row(token, turn // 2) for turn in coming[::2]}
            for half, turn in itertools.product(HALVES, coming):
                old = sums[half, turn]
                new = fma(weights[half], with_key[turn // 2][turn % 2], old if name == "probe" else decay * old)
                # A select, and not a factor of 0, keeps this token's NaN from the outputs before it.
                may_be_earlier = name == "query" and turn // 2 == eight
                sums[half, turn] = where(shares.token(turn) < token, old, new) if may_be_earlier else new
