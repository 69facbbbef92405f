"""The "flat" walk. A block takes the next vectors in memory, whatever rows and matrices they fall in."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from geru_cute._elements import Value, combine, decode, load, needs_a, parts, read, run_at, scalar, store
from geru_cute._walk import Operands, Walk, rim, unravel


class Flat(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        v, count = self.variant, bounds[0]
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        operands = self.tensors(arguments, tuple(size for size, _, _ in divisors), strides)
        head, body = self.split(operands.a.iterator, count)
        self.update_body(operands, divisors, head, body, block, thread)
        if cutlass.const_expr(v.ragged):  # noqa: SIM102 (this condition is static, and the next is not)
            if block == 0:
                place = rim(thread, head, body)
                self.update_one(operands, unravel(place, divisors), place < count)

    def update_body(self, operands: Operands, divisors: Any, head: Int32, body: Int32, block: Int32, thread: Int32) -> None:
        v, (a, x, y, alpha, beta, out) = self.variant, operands
        # (thread, turn, block) -> the number of a vector's first element. In each turn a warp copies one run.
        step = v.across * v.vector
        numbering = cute.make_layout((v.across, v.unroll, cute.arch.grid_dim()[0]), stride=(v.vector, step, step * v.unroll))
        starts = [numbering((thread, turn, block)) for turn in range(v.unroll)]
        vectors = [(head + start, start < body) for start in starts]

        def vector_of(tensor: cute.Tensor, first: Int32) -> cute.Tensor:
            if v.ragged:  # one dense run, where an element's number is its offset
                return cute.make_tensor(tensor.iterator + first * parts(v.a), v.vector)
            return run_at(tensor, unravel(first, divisors), v.vector)

        def factors(first: Int32, inside: cutlass.Boolean) -> list[tuple[Value, ...]]:
            """`(x, y, alpha, beta)` for each element of a vector."""

            def at(place: Any, ys: list[Value]) -> list[tuple[Value, ...]]:
                x_value = read(x, place, inside, v.x, v)
                scalars = scalar(alpha, place, inside, v.alpha, v), scalar(beta, place, inside, v.beta, v)
                return [(x_value, y_value, *scalars) for y_value in ys]

            if v.ragged:  # a vector may straddle rows, so each element needs coordinates of its own
                places = [unravel(first + k, divisors) for k in range(v.vector)]
                return [at(place, [read(y, place, inside, v.y, v)])[0] for place in places]
            ys = load(vector_of(y, first), inside, v.y, v.y_alignment)
            return at(unravel(first, divisors), decode(ys, v.y, v))

        # Every load is issued before the first store: bytes in flight are what fill the memory bus.
        size = v.vector * v.a.itemsize
        old = [load(vector_of(a, first), inside & needs_a(beta, v), v.a, size) for first, inside in vectors]
        new = [
            [combine(p, *rest) for p, rest in zip(decode(held, v.a, v), factors(*vector), strict=True)]
            for held, vector in zip(old, vectors, strict=True)
        ]
        for values, (first, inside) in zip(new, vectors, strict=True):
            store(values, vector_of(out, first), inside, v.out)
