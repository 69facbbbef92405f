"""Run-time branches and loops as functions, for the objects of `rank_k` and `chunk`.

The DSL cannot carry an ordinary object into an `if` or a `for` that calls its methods. A closure needs no carrying.
"""

import cutlass
from cutlass import Boolean, Int32, cute


@cute.jit
def when(condition: Boolean, body: cutlass.Constexpr) -> None:
    if condition:
        body()


@cute.jit
def repeat(count: Int32, body: cutlass.Constexpr) -> None:
    for k in cutlass.range(count, unroll=1):
        body(k)
