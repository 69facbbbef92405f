"""From a value for each feature to a whole call, which is made three times and checked each time."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

import geru
from geru_conformance._arrays import LAYOUTS, Array
from geru_conformance._features import Choices
from geru_conformance._lazy import Lazy
from geru_conformance._rig import COMPLEX_TYPES, OF_ONE_VECTOR, QUANTIZED, REAL_TYPES, SYMMETRIC, TYPES, Rig

#: For each size, the ranges of m and of n.
_SIZES = {
    "tiny": (range(1, 5), range(2, 5)),
    "odd": (range(5, 70, 2), range(33, 300, 2)),
    "whole vectors": (range(8, 72, 8), range(32, 288, 32)),
    "long rows": (range(2, 6), range(1025, 2400)),
    "narrow": (range(130, 400), range(2, 10)),
    "one column": (range(2, 300), range(1, 2)),
}
_DEPTHS = {
    "0 or 1": range(2),
    "small": range(2, 5),
    "odd": range(5, 65, 2),
    "whole vectors": range(8, 72, 8),
    "long": range(129, 300),
}
_STAND_INS = {"float8_e4m3fn": "int8", "float8_e5m2": "int8", "bfloat16": "float16"}
_STAND_INS |= {"float64": "float32", "complex128": "complex64"}
_REAL_SCALARS = [("her", "alpha"), ("her", "beta"), ("her2", "beta")]
_ACTIVATIONS = [("relu",), ("silu",), ("tanh",), ("gelu", "none"), ("gelu", "tanh"), ("clamp", -1, 0.5)]


class Call:
    """What the choices leave open is drawn: the sizes from `size_seed`, and all else from `seed`."""

    def __init__(self, rig: Rig, choices: Choices, seed: int, size_seed: int = 0) -> None:
        self.rig, self.choices, self.draw = rig, choices, random.Random(seed)
        rig.generator, sizes = np.random.default_rng([seed, size_seed]), random.Random(f"{seed} {size_seed}")
        self.m, self.n = map(sizes.choice, _SIZES[choices["size"]])
        if choices.get("op") in SYMMETRIC:
            self.m = self.n
        axes = {"none": 0, "one axis": 1, "broadcast axes": 2}[choices["batch"]]
        self.batch = tuple(sizes.randint(2, 3) for _ in range(axes))
        self.dtype = self.available(choices["type"])
        self.arrays: list[Array] = []
        pool = (self.batch[0] + 1, *self.batch[1:]) if choices.get("index", "none") != "none" else self.batch
        self.matrix = self.new(rig.random((*pool, self.m, self.n), self.dtype, choices["layout"]))
        #: In a scan, how many tokens there are.
        self.tokens = sizes.randint(2, 4)

    def available(self, dtype: str) -> str:
        """A place may lack some types. A stand-in keeps every other pair of features."""
        return dtype if self.rig.place.has(dtype) else _STAND_INS.get(dtype, dtype)

    def new(self, array: Array) -> Array:
        bit = self.choices["lazy bit"]
        can = {"none": False, "conj": array.host.dtype.kind == "c", "neg": array.host.dtype.name in TYPES}[bit]
        if self.draw.random() < 0.6 and can and self.rig.place.library == "torch":
            array.set_lazy_bit(bit)
        self.arrays.append(array)
        return array

    def operand(
        self,
        *own: int,
        scale: float = 1,
        is_real: bool = False,
        guard: float | None = None,
        has_every_axis: bool = False,
    ) -> Array:
        """An input with these last axes."""
        mixed = TYPES if self.dtype.startswith("complex") else REAL_TYPES
        types = {"same": [self.dtype], "real": REAL_TYPES, "mixed": mixed}
        dtype = self.draw.choice(types["real" if is_real else self.choices["operand types"]])
        batch = self.batch
        if self.choices["batch"] == "broadcast axes":
            ways = [batch, (*batch[:-1], 1), (1, *batch[1:]), batch[1:]]
            batch = self.draw.choice(ways[:2] if has_every_axis else ways)
        layout = self.choices["operand layout"].replace("inside the matrix", "row")
        return self.new(self.rig.random((*batch, *own), self.available(dtype), layout, scale, guard))

    def vectors(self) -> tuple[Array, Array]:
        if self.choices["operand layout"] != "inside the matrix":
            return self.operand(self.m), self.operand(self.n)
        entries = self.matrix[: self.batch[0]] if self.batch else self.matrix
        return entries[..., -1], entries[..., 0, :]

    def factors(self) -> tuple[Array, Array]:
        k = self.draw.choice(_DEPTHS[self.choices["k"]])
        if self.choices["operand layout"] != "inside the matrix":
            return self.operand(self.m, k, guard=np.nan), self.operand(self.n, k, scale=1 / (k + 1), guard=np.nan)
        k = min(k, self.m, self.n)
        return self.matrix[..., :k], self.matrix[..., :k, :].view(lambda host: host.mT)

    def number(self, is_real: bool = False) -> complex:
        return self.draw.choice([0.75, -1.5, 2, *[0.5 - 1j] * (self.dtype.startswith("complex") and not is_real)])

    def scalar(self, name: str, *own: int) -> Any:
        kind, is_real = self.choices[name], (self.choices.get("op"), name) in _REAL_SCALARS
        if kind in ("none", "one", "zero"):
            return {"none": None, "one": 1.0, "zero": 0.0}[kind]
        if kind == "number":
            return self.number(is_real)
        if kind == "0-d":
            return self.new(self.rig.random((), "float32" if is_real else self.dtype))
        shapes = {"row": (self.m, 1), "column": (1, self.n), "element": (self.m, self.n)}
        return self.operand(*shapes.get(kind.removeprefix("one for each "), own), is_real=is_real)

    def lazily(self, value: Any, own_axes: int, may_have_norm: bool = False) -> Any:
        """At random, an array as it is, or as the first leaf of a lazy value."""
        kind, draw = self.choices["lazy values"], self.draw
        has_norm = may_have_norm and kind == "with norms"
        if kind == "none" or not isinstance(value, Array) or (draw.random() < 0.3 and not has_norm):
            return value
        for_each_entry = Lazy(self.operand()).sigmoid()[(..., *[None] * own_axes)]
        v = draw.choice([Lazy(value) * for_each_entry, 0.25 - Lazy(value), Lazy(value) + value])
        v = draw.choice([v.sigmoid, v.softplus, v.silu, v.tanh, v.clamp(-2, 1).exp, v.__neg__])()
        return v.l2norm() if has_norm else v * (1 / self.n) if may_have_norm else v

    def output(self, shape: tuple[int, ...], types: Any, layout: str) -> Array:
        return self.new(self.rig.output(shape, self.available(self.draw.choice(types)), layout))

    def steps(self) -> list[tuple[Any, ...]] | None:
        kind, draw = self.choices["epilogue"], self.draw
        if kind == "none":
            return None
        own = draw.choice([(1, self.n), (self.m, 1), (self.m, self.n), (1, 1)])
        steps = [(draw.choice(["scale", "bias", "residual"]), self.operand(*own)), draw.choice(_ACTIVATIONS)]
        if "reduce" in kind:
            totals = self.output((*self.batch, self.m), REAL_TYPES[1:], draw.choice(["row", "stepped"]))
            steps.insert(draw.randint(0, 2), ("reduce", draw.choice(["sum", "mean", "max", "min"]), totals))
        return steps + [("quantize", draw.choice([0.03, 1.0]))] * ("quantize" in kind)

    def update(self) -> None:
        op, (x, y) = self.choices["op"], self.vectors()
        query = None if self.choices["query"] == "none" else y
        self.updated(op, x, x if op in OF_ONE_VECTOR else y, query=query)

    def rank_k(self) -> None:
        self.updated("rank_k", *self.factors(), conjugate=self.choices["conjugate"] == "yes")

    def updated(self, op: str, x: Array, y: Array, **rest: Any) -> None:
        choices, out = self.choices, None
        if choices["out"] == "the matrix again":
            out = self.matrix[...]
        elif choices["out"] != "in place":
            others = [name for name in LAYOUTS if name != choices["layout"]]
            layout = choices["layout"] if choices["out"] == "same layout" else self.draw.choice(others)
            out = self.output(
                self.matrix.host.shape, QUANTIZED if "quantize" in choices["epilogue"] else [self.dtype], layout
            )
        args = self.matrix, x, y, self.scalar("alpha")
        rest |= {"beta": self.scalar("beta"), "out": out, "steps": self.steps(), "op": op}
        self.three_times(getattr(geru, op), lambda via: self.rig.update(*args, **rest, via=via))

    def step(self) -> None:
        self.recurrence("step", *self.vectors(), self.slots())

    def scan(self) -> None:
        """Each token's update is small, or a few of them would take the state beyond float16."""
        rest, is_packed, entries = self.slots(), self.choices["tokens"] == "packed", self.batch[:1]
        self.batch = (self.tokens, *self.batch[is_packed:])
        if "store" in rest and rest["store"] is not False:  # after some of its tokens, an entry stores where it would
            store = np.where(self.rig.generator.random((self.tokens, *entries)) < 0.6, rest["store"].host, -1)
            rest["store"] = self.rig.array(store, rest["store"].host.dtype)
        if is_packed:
            offsets = np.sort(self.rig.generator.integers(0, self.tokens + 1, entries[0] + 1))
            rest["offsets"] = self.rig.array(offsets, self.draw.choice(["int32", "int64"]))
            if isinstance(rest.get("store"), Array):
                owners = (np.searchsorted(offsets, range(self.tokens), "right") - 1).clip(0, entries[0] - 1)
                rest["store"] = self.rig.array(store[range(self.tokens), owners], rest["store"].host.dtype)
        x = self.operand(self.m, has_every_axis=True)
        if self.choices["operand layout"] == "inside the matrix" and self.choices["probe"] != "y":
            y = self.matrix[(0,) * (self.matrix.host.ndim - 1)]
        else:
            y = self.operand(self.n, scale=1 / math.sqrt(self.n))
        self.recurrence("scan", x, y, rest)

    def slots(self) -> dict[str, Any]:
        """The `index` and the `store` of a step."""
        choices, rest = self.choices, dict[str, Any]()
        if choices["index"] != "none":  # the last slot, and others in any order, one of which may be padding
            slots = [self.batch[0], *self.rig.generator.permutation(range(-1, self.batch[0]))[1 : self.batch[0]]]
            rest["index"] = self.rig.array(slots, choices["index"], self.draw.choice(["row", "stepped"]))
        if choices["store"] == "nowhere":
            rest["store"] = False
        elif choices["store"] == "other slots":  # the first entry moves to a slot that none reads, if it is in the pool
            unread = next(slot for slot in range(self.batch[0] + 1) if slot not in slots)
            rest["store"] = self.rig.array([unread, -1, *slots[2:]], self.draw.choice(["int32", "int64"]))
        return rest

    def recurrence(self, op: str, x: Array, y: Array, rest: dict[str, Any]) -> None:
        choices, small = self.choices, 1 / math.sqrt(self.n)  # which keeps the sums within float16
        rest["decay"] = self.scalar("decay", 1, 1)
        if choices["probe"] != "none":
            rest["probe"] = y if choices["probe"] == "y" else self.operand(self.n, scale=small)
        if choices["result"] != "none":
            rest["query"] = self.operand(self.n, scale=small**2)
        if choices["result"] == "out":
            types = COMPLEX_TYPES if self.dtype.startswith("complex") else REAL_TYPES
            rest["out"] = self.output((*self.batch, self.m), types, self.draw.choice(["row", "stepped"]))
        if choices["skip and gate"] != "none":
            for name in self.draw.choice([["skip"], ["gate"], ["skip", "gate"]]):
                is_number = choices["skip and gate"] == "numbers"
                rest[name] = self.number() if is_number else self.operand(self.draw.choice([self.m, self.m, 1]))

        key = self.lazily(y, 1, may_have_norm=True)
        for name, own_axes in {"decay": 2, "probe": 1, "query": 1, "skip": 1, "gate": 1}.items():
            if name in rest:
                rest[name] = key if rest[name] is y else self.lazily(rest[name], own_axes, name in ("probe", "query"))
        args = self.matrix, self.lazily(x, 1), key, self.lazily(self.scalar("alpha"), 0)
        self.three_times(getattr(geru, op), lambda via: self.rig.step(*args, **rest, via=via, op=op))

    def three_times(self, op: Callable[..., Any], check: Callable[[Any], None]) -> None:
        """A first call is traced, and later ones take its entry. All start alike, so they must end alike."""
        plans: list[geru.Plan] = []

        def by_a_plan(*args: Any, **kwargs: Any) -> Any:
            if not plans:
                plans.append(geru.plan(*args, **kwargs, op=op, backend=self.rig.backend))
            return plans[0](*args, **kwargs)

        starts, ends = {array.memory: array.memory.expected.copy() for array in self.arrays}, set()
        for _ in range(3):
            for memory, data in starts.items():
                memory.expected[:] = data
                memory.push()
            check(by_a_plan if self.choices["via"] == "plan" else None)
            ends.add(b"".join(memory.expected.tobytes() for memory in starts))
        assert len(ends) == 1, "the same call gave other bits when it was repeated"
