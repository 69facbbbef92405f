"""Sequences of calls on views of a few buffers, in which sizes, strides, offsets and aliasing change as they go.

What geru remembers of earlier calls must never show. So each call is also made through a new plan, which remembers
nothing, and the two must refuse alike or give the same bits.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

import geru
from geru_conformance._arrays import LAYOUTS, Array, Memory
from geru_conformance._lazy import Lazy, as_passed
from geru_conformance._rig import SYMMETRIC, TYPES, Rig, chain

OPERATIONS = ("geru", "syr", "syr2", "rank_k", "step", "scan")
#: The most rows and columns that a view may have.
_LARGEST = [*[(40, 48), (20, 300), (300, 12)] * 3, (5, 2500), (5, 2500), (2, 20_000)]
#: The most entries, heads, and tokens or columns of a factor.
_ENTRIES, _HEADS, _DEPTH = 4, 2, 5
#: What may change between two calls besides their sizes. A sequence starts with the first value of each.
_CHANGES: dict[str, list[Any]] = {
    "buffer": [0, 1],
    "first row": [0, 1, 2],
    "first column": [0, 1, 4],
    "column step": [1, 2],
    "x": ["its own", "in the matrix", "beside the matrix"],
    "y": ["its own", "in the matrix", "shared by the batch"],
    "alpha": [0.5, 1, 0.0, "an array"],
    "decay": [0.75, "for each matrix", "for each column"],
    "out": ["none", "its own", "over an input"],
}
#: What may be wrong with one call. Its overlaps and slots may still happen to be harmless.
_MISTAKES = ("short x", "long y", "out in the matrix", "repeated slot", "falling offsets")

Arguments = dict[str, Any]


class Sequence:
    """The operation, the type and the parts of the calls are drawn once, so that the calls resemble each other."""

    def __init__(self, rig: Rig, op: str, seed: int) -> None:
        self.rig, self.op, self.draw = rig, op, random.Random(f"{op} {seed}")
        rig.generator = np.random.default_rng(seed)
        draw, is_recurrent = self.draw, op in ("step", "scan")
        self.dtype = draw.choice([dtype for dtype in ("float32", "float32", *TYPES) if rig.place.has(dtype)])
        self.batch_axes = draw.choice([1, 1, 2, 0])
        self.largest = (40, 40) if op in SYMMETRIC else draw.choice(_LARGEST)
        possible = {
            "probe": is_recurrent,
            "query": op == "syr",
            "index": is_recurrent and self.batch_axes > 0,
            "store": is_recurrent,
            "offsets": op == "scan" and self.batch_axes > 0,
            "lazy": is_recurrent and "complex" not in self.dtype,
            "epilogue": op in ("geru", "rank_k") and "complex" not in self.dtype,
        }
        self.parts = {part for part, is_possible in possible.items() if is_possible and draw.random() < 0.4}

        batch = (_ENTRIES + 2, _HEADS)[: self.batch_axes]
        rows, columns = self.largest[0] + 3, 2 * self.largest[1] + 5
        new = functools.partial(rig.random, dtype=self.dtype, scale=self.largest[1] ** -0.5)
        layouts = draw.choice(["row", "column"]), draw.choice(list(LAYOUTS))
        self.matrices = [new((*batch, rows, columns), layout=layout) for layout in layouts]
        self.xs, self.ys, self.results = (new((_DEPTH, *batch, size)) for size in (rows, columns, rows))
        self.slots = rig.array(np.zeros((_DEPTH + 2, _ENTRIES + 1)), draw.choice(["int32", "int64"]))
        self.memories = [array.memory for array in (*self.matrices, self.xs, self.ys, self.results, self.slots)]
        self.now = {name: values[0] for name, values in _CHANGES.items()}
        self.now |= {name: self.size(name) for name in ("entries", "heads", "depth", "m", "n")}

    def size(self, name: str) -> int:
        most = {"entries": _ENTRIES, "heads": _HEADS, "depth": _DEPTH, "m": self.largest[0], "n": self.largest[1]}[name]
        if self.draw.random() < 0.1:
            return self.draw.choice([0, 1, 1])
        return self.draw.choice([most, self.draw.randint(2, most), self.draw.randint(2, most)])

    def run(self, length: int) -> None:
        for number in range(length):
            mistake = self.draw.choice(_MISTAKES) if number and self.draw.random() < 0.2 else ""
            print(self.op, self.dtype, sorted(self.parts), self.now, mistake)  # shown if it fails
            refusal = self.compare(self.arguments(mistake))
            assert mistake or not isinstance(refusal, TypeError | ValueError), f"a valid call was refused: {refusal}"
            for name in self.draw.sample(["m", "m", "n", "n", "entries", "heads", "depth"], self.draw.randint(0, 3)):
                self.now[name] = self.size(name)
            if self.draw.random() < 0.3:
                name = self.draw.choice(list(_CHANGES))
                self.now[name] = self.draw.choice(_CHANGES[name])

    def arguments(self, mistake: str) -> Arguments:
        now, op = self.now, self.op
        m, n = now["m"], now["m" if op in SYMMETRIC else "n"]
        i, j, step = now["first row"], now["first column"], now["column step"]
        batch = (slice(now["entries"]), slice(now["heads"]))[: self.batch_axes]
        pool = (slice(_ENTRIES + 1), *batch[1:]) if "index" in self.parts else batch
        whole, other = self.matrices[now["buffer"]], self.matrices[1 - now["buffer"]]
        rows, columns = slice(i, i + m), slice(j, j + n * step, step)
        matrix = whole[(*pool, rows, columns)]

        # Vectors have a leading axis, for the tokens of a scan or the columns of a factor.
        if "offsets" in self.parts:
            lead: tuple[Any, ...] = (slice(now["depth"]), 0, *batch[1:])
        else:
            lead = (slice(now["depth"]) if op in ("scan", "rank_k") else 0, *batch)
        x, y = self.xs[(*lead, slice(i, i + m))], self.ys[(*lead, slice(j, j + n))]
        query, result = self.ys[(*lead, slice(n))], self.results[(*lead, slice(m))]
        if now["x"] != "its own" and op in ("geru", *SYMMETRIC, "step"):
            x = whole[(*batch, rows, j if now["x"] == "in the matrix" else -1)]
        if now["y"] != "its own" and op != "rank_k":
            y = whole[(*[0] * self.batch_axes, i, columns)] if now["y"] == "in the matrix" else y[_first_row(y)]
        x = x[..., 1:] if mistake == "short x" else x
        y = self.ys[(*lead, slice(j, j + n + 1))] if mistake == "long y" else y
        per_entry = self.xs[(*(lead if op == "scan" else (0, *batch)), slice(1))]
        alpha = per_entry[..., 0] if now["alpha"] == "an array" else now["alpha"]

        if op in ("step", "scan"):
            decay = {"for each matrix": per_entry[..., None], "for each column": query[..., None, :]}
            out = {"its own": result, "over an input": self.xs[(*lead, slice(m))]}.get(now["out"])
            if mistake == "out in the matrix" and op == "step":
                out = whole[(*batch, rows, j)]
            found = {"S": matrix, "x": Lazy(x) * 0.5 if "lazy" in self.parts else x, "y": y, "alpha": alpha}
            found |= {"decay": decay.get(now["decay"], now["decay"]), "query": query, "out": out}
            return found | ({"probe": y} if "probe" in self.parts else {}) | self.indices(mistake)

        out = {"its own": other[(*batch, rows, columns)], "over an input": matrix[...]}.get(now["out"])
        if mistake == "out in the matrix":
            out = whole[(*batch, slice(i + 1, i + 1 + m), columns)]
        if op == "rank_k":
            x, y = (factor.view(lambda host: np.moveaxis(host, 0, -1)) for factor in (x, y))
        found = {"A": matrix, "x": x, "y": x if op == "syr" else y, "alpha": alpha, "out": out}
        if "query" in self.parts:
            found["query"] = y
        if "epilogue" in self.parts:
            totals = self.results[(0, *batch, slice(m))]
            found["steps"] = [("bias", self.ys[(0,) * (1 + self.batch_axes)][:n]), ("reduce", "mean", totals)]
        return found

    def indices(self, mistake: str) -> Arguments:
        """New values for `index`, `store` and `offsets`, which lie in the rows of one buffer."""
        entries, tokens, slots, generator = self.now["entries"], self.now["depth"], self.slots, self.rig.generator
        can_be_checked = self.rig.place.kind == "cpu"
        index, offsets, store = slots[0, :entries], slots[1, : entries + 1], slots[2 : 2 + tokens, :entries]
        index.host[...] = generator.permutation(range(-1, _ENTRIES + 2))[:entries]
        offsets.host[...] = np.sort(generator.integers(0, tokens + 1, entries + 1))
        if mistake == "repeated slot" and can_be_checked:
            index.host[1:] = index.host[:1]
        if mistake == "falling offsets" and can_be_checked:
            offsets.host[...] = offsets.host[::-1]
        slots.host[2:, :entries] = np.where(generator.random((_DEPTH, entries)) < 0.6, index.host, -1)
        if "offsets" in self.parts:
            store, owners = slots[2 : 2 + tokens, 0], np.searchsorted(offsets.host, range(tokens), "right") - 1
            store.host[...] = np.append(index.host, -1)[owners]
        slots.memory.push()

        found: Arguments = {name: v for name, v in [("index", index), ("offsets", offsets)] if name in self.parts}
        if "store" in self.parts:
            found["store"] = "index" in self.parts and (store if self.op == "scan" else slots[2, :entries])
        return found

    def compare(self, arguments: Arguments) -> Exception | None:
        """Make the call cold, warm, and then again under the rig's checks. Returns its refusal, if there is one."""
        op, backend = getattr(geru, self.op), self.rig.backend
        starts = {memory: memory.expected.copy() for memory in self.memories}

        def cold(*args: Any, **kwargs: Any) -> Any:
            return geru.plan(*args, **kwargs, op=op, backend=backend)(*args, **kwargs)

        def warm(*args: Any, **kwargs: Any) -> Any:
            return op(*args, **kwargs, backend=backend)

        refusal, expected = self.outcome(cold, arguments, starts)
        if isinstance(refusal, geru.Unsupported) and {"index", "offsets"} & arguments.keys():
            # A plan is refused before any slot is read, whereas a plain call reports a bad slot first.
            first_fault, _ = self.outcome(warm, arguments, starts)
            refusal = first_fault if isinstance(first_fault, ValueError) else refusal
        if refusal is not None:
            assert expected[: len(starts)] == [data.tobytes() for data in starts.values()], "a refused call wrote"
        for _ in range(2):  # a call that has been seen may take another way than one that is only like an earlier one
            other_refusal, got = self.outcome(warm, arguments, starts)
            assert repr(other_refusal) == repr(refusal), f"warm, it gave {other_refusal!r}; cold, {refusal!r}"
            assert [k for k, part in enumerate(got) if part != expected[k]] == [], "a warm call gave other bits"
        if refusal is None or isinstance(refusal, geru.Unsupported):
            (self.rig.step if self.op in ("step", "scan") else self.rig.update)(**arguments, op=self.op)
            _restore(starts)
        return refusal

    def outcome(
        self, call: Callable[..., Any], arguments: Arguments, starts: dict[Memory, Any]
    ) -> tuple[Exception | None, list[Any]]:
        """The call's refusal, and the bytes of each buffer and of the result. The buffers are then restored."""
        keywords = {name: as_passed(value) for name, value in arguments.items() if name != "steps"}
        if "steps" in arguments:
            keywords["epilogue"] = chain(arguments["steps"])
        if self.op == "syr":
            del keywords["y"]
        args = [keywords.pop(name) for name in ("A", "S", "x", "y") if name in keywords]
        refusal, results = None, []
        try:
            result = self.rig.place.download(call(*args, **keywords))
            results = [result.shape, result.dtype, result.tobytes()]
        except (TypeError, ValueError, geru.Unsupported) as error:
            refusal = error
        buffers = [self.rig.place.download(memory.device).tobytes() for memory in starts]
        _restore(starts)
        return refusal, buffers + results


def _first_row(vectors: Array) -> tuple[Any, ...]:
    """The key of the first of a batch of vectors, or of the whole batch if it is empty."""
    return (0,) * (vectors.host.ndim - 1) if all(vectors.host.shape[:-1]) else (...,)


def _restore(starts: dict[Memory, Any]) -> None:
    for memory, data in starts.items():
        memory.expected[:] = data
        memory.push()
