"""The pass that multiplies a block's two factors, if they have many terms, and leaves the sums in a buffer.

As in any fast matrix product, each factor is first copied into *panels*, which hold a few rows or columns term after
term. A panel of each then makes a patch of the sums, which stays in registers from the first term to the last.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from geru_numba import _words as w
from geru_numba._elements import Elements, parts_of
from geru_numba._loops import loop, repeat
from geru_numba._machine import has_avx512
from geru_numba._stored import BYTES
from geru_numba._vectors import FLOATS, INT8, INT64, Primitives, Vector

#: The length of a patch along the outer loop.
_PATCH_ROWS = 4


def in_whole_patches(outer: int, inner: int) -> tuple[int, int]:
    """The lengths of a block, rounded up. No patch has more than 64 elements along the inner loop."""
    return outer + -outer % _PATCH_ROWS, inner + -inner % 64


class Factor(NamedTuple):
    dtype: str
    is_packed: bool
    is_conjugated: bool


class Product(NamedTuple):
    """All that the code depends on.

    Its arrays are the factors of the outer and the inner loop, their panels, and a buffer for each part of the sums.
    The buffers have room for whole patches.
    """

    real: str
    parts: int
    depth: int
    factors: tuple[Factor, ...]
    x_is_outer: bool


def with_term(sums: Sequence[Any], x: Sequence[Any], y: Sequence[Any], x_is_outer: bool, apply: Any) -> list[Any]:
    """The parts of `sums + x y`. `apply(name, *values)` gives the value of a primitive."""
    sums = list(sums)
    for p, of_x in enumerate(x):
        for q, of_y in enumerate(y):  # i times i is -1, and the outer loop's factor is the cheaper to negate
            first = apply("neg", of_x) if p + q == 2 and x_is_outer else of_x
            second = apply("neg", of_y) if p + q == 2 and not x_is_outer else of_y
            sums[(p + q) % 2] = apply("fma", first, second, sums[(p + q) % 2])
    return sums


class ProductWriter:
    def __init__(self, product: Product, function: Any) -> None:
        self._product, self._builder = product, ir.IRBuilder(function.append_basic_block())
        self._primitives = Primitives(self._builder, product.real)
        outer, inner, self._addresses, self._arrays = function.args
        #: Along the outer and the inner loop, the length of the block and of a patch. A patch takes half the registers.
        self._lengths = outer, inner
        self._widths = _PATCH_ROWS, (256 if has_avx512() else 64) // BYTES[product.real] // product.parts
        words = (self._word(self._addresses, k) for k in range(4 + product.parts))
        self._starts = [self._builder.inttoptr(word, INT8.as_pointer()) for word in words]

    def _word(self, words: Any, position: int) -> Any:
        return self._builder.load(self._builder.gep(words, [INT64(position)]))

    def write(self) -> None:
        for side in range(2):
            self._fill_panels(side)
        self._each_panel(1, lambda j: self._each_panel(0, lambda i: self._patch(i, j)))
        self._builder.ret_void()

    def _each_panel(self, side: int, body: Callable[[Any], None]) -> None:
        """The last one may be partly empty."""
        b, width = self._builder, self._widths[side]
        loop(b, INT64(0), b.add(self._lengths[side], INT64(width - 1)), width, [], body)

    def _in_panel(self, side: int, first: Any, k: Any, offset: Any, width: int) -> list[Elements]:
        """For each part, term `k` of the panel that begins with element `first`, from that offset on."""
        b, product, length = self._builder, self._product, self._widths[side]
        parts = parts_of(product.factors[side].dtype)
        term = b.mul(b.add(b.mul(first, INT64(product.depth)), b.mul(k, INT64(length))), INT64(parts))
        places = (b.add(b.add(term, INT64(part * length)), offset) for part in range(parts))
        return [Elements(self._primitives, product.real, self._starts[2 + side], None, j, width) for j in places]

    def _fill_panels(self, side: int) -> None:
        b, product, factor, zero = self._builder, self._product, self._product.factors[side], INT64(0)
        length, width, words = self._lengths[side], self._widths[side], side * w.ARRAY_WORDS
        along_terms = self._word(self._arrays, words + w.DEPTH)
        stride = None if factor.is_packed else self._word(self._arrays, words + (w.OUTER_STRIDE, w.INNER_STRIDE)[side])

        def copy(k: Any, first: Any, offset: Any, count: int) -> None:
            start = b.gep(self._starts[side], [b.mul(k, along_terms)])
            given = Elements(self._primitives, factor.dtype, start, stride, b.add(first, offset), count)
            real, *imaginary = given.load(product.real)
            parts = [real, *(b.fneg(part) if factor.is_conjugated else part for part in imaginary)]
            for place, part in zip(self._in_panel(side, first, k, offset, count), parts, strict=True):
                place.store([part])

        def copy_term(k: Any) -> None:
            [last] = loop(b, zero, length, width, [], lambda first: copy(k, first, zero, width))
            with b.if_then(b.icmp_signed("<", last, length)):
                for place in self._in_panel(side, last, k, zero, width):  # stale bits could be slow subnormal numbers
                    place.store([self._zeros(width)])
                repeat(b, zero, b.sub(length, last), 1, [], lambda offset: copy(k, last, offset, 1))

        repeat(b, zero, INT64(product.depth), 1, [], copy_term)

    def _patch(self, i: Any, j: Any) -> None:
        b, product, width, table = self._builder, self._product, self._widths[1], self._primitives.table()
        parts = product.parts

        def add_term(k: Any, *sums: Vector) -> list[Vector]:
            inner = [place.load(product.real)[0] for place in self._in_panel(1, j, k, INT64(0), width)]
            new = []
            for row in range(_PATCH_ROWS):
                places = self._in_panel(0, i, k, INT64(row), 1)
                outer = [self._primitives.picked(place.load(product.real)[0], [0] * width) for place in places]
                x, y = (outer, inner) if product.x_is_outer else (inner, outer)
                own = sums[row * parts : (row + 1) * parts]
                new += with_term(own, x, y, product.x_is_outer, lambda name, *values: table[name](*values))
            return new

        _, *sums = repeat(b, INT64(0), INT64(product.depth), 1, [self._zeros(width)] * _PATCH_ROWS * parts, add_term)
        along_rows = self._word(self._arrays, 4 * w.ARRAY_WORDS + w.OUTER_STRIDE)
        for k, total in enumerate(sums):
            row, part = divmod(k, parts)
            start = b.gep(self._starts[4 + part], [b.mul(b.add(i, INT64(row)), along_rows)])
            Elements(self._primitives, product.real, start, None, j, width).store([total])

    def _zeros(self, width: int) -> Vector:
        return ir.Constant(ir.VectorType(FLOATS[self._product.real], width), None)
