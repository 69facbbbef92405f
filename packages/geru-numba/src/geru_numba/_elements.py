"""Loading and storing a vector of an array's elements, which may be packed or strided, and at any alignment."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from geru_numba._stored import PARTS, decoded, encoded
from geru_numba._vectors import INT32, INT64, Primitives, Vector


def parts_of(dtype: str) -> int:
    return 2 if dtype.startswith("complex") else 1


class Elements:
    """`width` elements, from element `j` on. `stride` counts bytes, and is None if they are packed."""

    def __init__(self, primitives: Primitives, dtype: str, start: Any, stride: Any, j: Any, width: int) -> None:
        self._primitives, self._dtype, self._is_packed = primitives, dtype, stride is None
        b, part, parts = primitives.builder, PARTS[dtype], parts_of(dtype)
        self._parts, self._width, self._type = parts, width, ir.VectorType(part, width * parts)
        if stride is None:
            first = b.gep(b.bitcast(start, part.as_pointer()), [b.mul(j, INT64(parts))])
            #: A pointer to one vector of all the parts in memory; or if the array is strided, one to each part.
            self.pointers = [b.bitcast(first, self._type.as_pointer())]
        else:
            offsets = (b.mul(b.add(j, INT64(k)), stride) for k in range(width))
            elements = [b.bitcast(b.gep(start, [offset]), part.as_pointer()) for offset in offsets]
            self.pointers = [b.gep(element, [INT64(k)]) for element in elements for k in range(parts)]

    def load_bits(self) -> Vector:
        """All the parts, as memory holds them."""
        b = self._primitives.builder
        if self._is_packed:
            return b.load(self.pointers[0], align=1)
        stored = ir.Constant(self._type, None)
        for k, pointer in enumerate(self.pointers):
            stored = b.insert_element(stored, b.load(pointer, align=1), INT32(k))
        return stored

    def store_bits(self, stored: Vector) -> None:
        b = self._primitives.builder
        for k, pointer in enumerate(self.pointers):
            b.store(stored if self._is_packed else b.extract_element(stored, INT32(k)), pointer, align=1)

    def load(self, real: str, order: Sequence[int] = ()) -> list[Vector]:
        """A vector for each part. `order` may say which complex element each place in them holds."""
        v, order = decoded(self._primitives, self.load_bits(), self._dtype, real), order or range(self._width)
        if self._parts == 1:
            return [v]
        return [self._primitives.picked(v, [2 * k + part for k in order]) for part in range(2)]

    def store(self, parts: Sequence[Vector], order: Sequence[int] = ()) -> None:
        v, order = parts[0], order or range(self._width)
        if self._parts == 2:
            v = self._primitives.picked(v, [k + part * self._width for k in order for part in range(2)], parts[1])
        self.store_bits(encoded(self._primitives, v, self._dtype))
