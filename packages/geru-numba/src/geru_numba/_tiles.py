"""The code of one pass: a formula inside two loops, of which the inner one runs on vectors.

    for i in range(outer):
        work out what is the same all along the inner loop
        for j in range(0, inner, width):  # then narrower vectors, and single elements, for the rest
            load, evaluate, and store or accumulate

The order of a sum depends on neither the processor nor any address.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from llvmlite import ir

from geru.toolkit import Formula, Program
from geru_numba import _words as w
from geru_numba._elements import Elements, parts_of
from geru_numba._loops import changed_if, fits, loop, repeat
from geru_numba._product import Product, ProductWriter
from geru_numba._stored import BYTES
from geru_numba._vectors import FLOATS, INT8, INT32, INT64, Primitives, Vector

#: The bytes of arithmetic values in a step of the inner loop. The first is two registers of AVX-512 or four of AVX2,
#: which hides the latency of a sum.
_VECTOR_BYTES = (128, 32, 16)
#: The loop in which a value is worked out.
_ONCE, _OUTER, _INNER = range(3)
_CACHE_LINE_BYTES = 64
_AVX2_REGISTER_BYTES = 32
#: From this many elements on, a row is worth aligning to the lines of the cache.
_LONG_ROW = 512
#: The last three arguments of `llvm.prefetch`.
_READ_DATA_INTO_FIRST_LEVEL = 0, 3, 1


class Access(NamedTuple):
    """How a pass goes through one array."""

    dtype: str
    moves_in_outer_loop: bool
    in_inner_loop: Literal["still", "packed", "strided"]
    #: Whether the loads also ask the cache for what later ones will read.
    prefetches: bool = False

    @property
    def parts(self) -> int:
        return parts_of(self.dtype)


class Output(NamedTuple):
    """An array that a pass writes. A store takes a result for each part, and a reduction the factors of a term."""

    array: int
    how: str


class Tile(NamedTuple):
    """All that the code of a pass depends on. The formula's inputs are numbered as the arrays are."""

    real: str
    formula: Formula
    arrays: tuple[Access, ...]
    outputs: tuple[Output, ...]


def write_tile(tile: Tile | Product) -> tuple[str, str]:
    """A module's text, and the name in it of `void tile(outer, inner, addresses, arrays)`."""
    module, words = ir.Module(), INT64.as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64, INT64, words, words]), "tile")
    function.attributes.add("nounwind")
    (_Writer(tile, function) if isinstance(tile, Tile) else ProductWriter(tile, function)).write()
    return str(module), function.name


class _Writer:
    def __init__(self, tile: Tile, function: Any) -> None:
        self._tile, self._builder = tile, ir.IRBuilder(function.append_basic_block())
        self._primitives = Primitives(self._builder, tile.real)
        self._table, self._real = self._primitives.table(), FLOATS[tile.real]
        self._outer, self._inner, addresses, arrays = function.args
        self._starts, self._outer_strides, self._inner_strides, self._aheads = [], [], [], []
        for k in range(len(tile.arrays)):
            self._starts.append(self._builder.inttoptr(self._word(addresses, k), INT8.as_pointer()))
            self._outer_strides.append(self._word(arrays, k * w.ARRAY_WORDS + w.OUTER_STRIDE))
            self._inner_strides.append(self._word(arrays, k * w.ARRAY_WORDS + w.INNER_STRIDE))
            self._aheads.append(self._word(arrays, k * w.ARRAY_WORDS + w.AHEAD))
        #: Where each array is at this step of the outer loop.
        self._rows = self._starts
        self._levels: list[int] = []
        for name, *arguments in tile.formula.instructions:
            self._levels.append(self._level_of(name, arguments))
        #: By instruction, the values of the two outer levels, as vectors of one element.
        self._scalars: dict[int, Vector] = {}
        #: The same, as wide as the inner loop in hand.
        self._spread: dict[int, Vector] = {}
        #: An output that stands still in the inner loop is a total, which stays in registers until that loop ends.
        self._held = [output for output in tile.outputs if tile.arrays[output.array].in_inner_loop == "still"]
        moving = (access for access in tile.arrays if access.in_inner_loop != "still")
        self._any_order_will_do = not self._held and all(access.parts == 2 for access in moving)
        results = iter(tile.formula.results)
        counts = (tile.arrays[output.array].parts if output.how == "store" else 2 for output in tile.outputs)
        self._outputs = [(o, [next(results) for _ in range(n)]) for o, n in zip(tile.outputs, counts, strict=True)]

    def _word(self, words: Any, position: int) -> Any:
        return self._builder.load(self._builder.gep(words, [INT64(position)]))

    def _level_of(self, name: str, arguments: list[Any]) -> int:
        if name != "input":
            return _ONCE if name == "const" else max(self._levels[k] for k in arguments)
        access = self._tile.arrays[arguments[0]]
        return _INNER if access.in_inner_loop != "still" else _OUTER if access.moves_in_outer_loop else _ONCE

    def write(self) -> None:
        b = self._builder
        self._scalars |= self._evaluate(_ONCE, INT64(0), 1)
        loop(b, INT64(0), self._outer, 1, [], self._outer_step)
        b.ret_void()

    def _outer_step(self, i: Any) -> list[Vector]:
        b = self._builder
        self._rows = [b.gep(p, [b.mul(i, stride)]) for p, stride in zip(self._starts, self._outer_strides, strict=True)]
        self._scalars |= self._evaluate(_OUTER, INT64(0), 1)
        j, totals = INT64(0), [self._load(output.array, INT64(0), 1)[0] for output in self._held]
        for width, end in self._inner_loops():
            inner_loop = functools.partial(self._inner_loop, width, j, end, totals)
            j, *totals = changed_if(b, fits(b, j, end, width), [j, *totals], inner_loop)
        for output, total in zip(self._held, totals, strict=True):
            self._store(output.array, INT64(0), [total])
        return []

    def _inner_loop(self, width: int, j: Any, end: Any, totals: list[Vector]) -> list[Any]:
        """Returns the next position, and the totals."""
        self._spread = {k: self._primitives.picked(v, [0] * width) for k, v in self._scalars.items()}
        vector = ir.VectorType(self._real, width)
        starts = [ir.Constant(vector, [Program.identity(output.how)] * width) for output in self._held]
        j, *partial = repeat(self._builder, j, end, width, starts, functools.partial(self._inner_step, width))
        return [j, *(self._folded(o.how, *pair) for o, *pair in zip(self._held, totals, partial, strict=True))]

    def _inner_loops(self) -> list[tuple[int, Any]]:
        """The width and the end of each inner loop, in the order in which they run."""
        b, widths, written = self._builder, self._widths(), self._tile.outputs[0].array
        loops, access = [(width, self._inner) for width in widths], self._tile.arrays[written]
        if self._held or not access.moves_in_outer_loop or access.in_inner_loop != "packed":
            return loops
        # With no sum to keep in order, a long row may begin with short steps, until its stores fill whole cache lines.
        gap = b.and_(b.neg(b.ptrtoint(self._rows[written], INT64)), INT64(_CACHE_LINE_BYTES - 1))
        head = b.udiv(gap, INT64(BYTES[access.dtype] * access.parts))
        is_long = b.icmp_signed(">=", self._inner, INT64(_LONG_ROW))
        return [(widths[-2] if len(widths) > 3 else 1, b.select(is_long, head, INT64(0))), *loops]

    def _widths(self) -> list[int]:
        """Strided elements move one by one, and a long vector of them would only make long code."""
        arrays = self._tile.arrays
        element_bytes = (8 if self._tile.real == "float64" else 4) * max(access.parts for access in arrays)
        is_strided = any(access.in_inner_loop == "strided" for access in arrays)
        return sorted({1, *(size // element_bytes for size in _VECTOR_BYTES[is_strided:])}, reverse=True)

    def _inner_step(self, width: int, j: Any, *partial: Vector) -> list[Vector]:
        values, carried, totals = self._evaluate(_INNER, j, width), iter(partial), []
        for (array, how), results in self._outputs:
            given = [self._at_width(values, k, width) for k in results]
            if how == "store":
                self._store(array, j, given)
            elif self._tile.arrays[array].in_inner_loop == "still":
                totals.append(self._with_term(how, next(carried), *given))
            else:
                self._store(array, j, [self._with_term(how, self._load(array, j, width)[0], *given)])
        return totals

    def _evaluate(self, level: int, j: Any, width: int) -> dict[int, Vector]:
        """The instructions of one level."""
        values: dict[int, Vector] = {}
        load = functools.cache(lambda array: self._load(array, j, width))
        for k, (name, *arguments) in enumerate(self._tile.formula.instructions):
            if self._levels[k] != level:
                continue
            if name == "input":
                values[k] = load(arguments[0])[arguments[1]]
            elif name == "const":
                values[k] = ir.Constant(ir.VectorType(self._real, 1), arguments)
            else:
                values[k] = self._table[name](*(self._at_width(values, n, width) for n in arguments))
        return values

    def _at_width(self, values: dict[int, Vector], k: int, width: int) -> Vector:
        if k in values:
            return values[k]
        return self._scalars[k] if width == 1 else self._spread[k]

    def _with_term(self, how: str, total: Vector, value: Vector, factor: Vector) -> Vector:
        return self._primitives.fma(value, factor, total) if how == "sum" else self._table[how](total, value)

    def _folded(self, how: str, total: Vector, partial: Vector) -> Vector:
        """The total, combined with all the elements of a vector. Those are first combined half with half."""
        combine, picked = self._table["add" if how == "sum" else how], self._primitives.picked
        while (count := partial.type.count) > 1:
            partial = combine(picked(partial, range(count // 2)), picked(partial, range(count // 2, count)))
        return combine(total, partial)

    def _elements(self, array: int, j: Any, width: int) -> Elements:
        access = self._tile.arrays[array]
        stride = self._inner_strides[array] if access.in_inner_loop == "strided" else None
        return Elements(self._primitives, access.dtype, self._rows[array], stride, j, width)

    def _load(self, array: int, j: Any, width: int) -> list[Vector]:
        """A vector for each part."""
        elements = self._elements(array, j, width)
        parts = elements.load(self._tile.real, self._order(width))
        if self._tile.arrays[array].prefetches and width > 1:
            self._prefetch(array, elements.pointers[0], width * len(parts))
        return parts

    def _order(self, width: int) -> list[int]:
        """Which complex element each place in a vector holds. This order is its own inverse.

        AVX2 shuffles quickly only within each half of a register. Separating real from imaginary parts in that way
        swaps the two middle quarters of each. If all arrays are complex and nothing is summed, they can stay swapped.
        """
        quarter = _AVX2_REGISTER_BYTES // BYTES[self._tile.real] // 4
        if not self._any_order_will_do or width < 4 * quarter:
            return list(range(width))
        starts = (first + k * quarter for first in range(0, width, 4 * quarter) for k in (0, 2, 1, 3))
        return [start + k for start in starts for k in range(quarter)]

    def _prefetch(self, array: int, pointer: Any, parts: int) -> None:
        b, byte_pointer = self._builder, INT8.as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [byte_pointer, INT32, INT32, INT32])
        prefetch = b.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        ahead = b.gep(b.bitcast(pointer, byte_pointer), [self._aheads[array]])
        size = parts * BYTES[self._tile.arrays[array].dtype]
        for offset in range(0, size, _CACHE_LINE_BYTES):
            b.call(prefetch, [b.gep(ahead, [INT64(offset)]), *map(INT32, _READ_DATA_INTO_FIRST_LEVEL)])

    def _store(self, array: int, j: Any, parts: Sequence[Vector]) -> None:
        width = parts[0].type.count
        self._elements(array, j, width).store(parts, self._order(width))
