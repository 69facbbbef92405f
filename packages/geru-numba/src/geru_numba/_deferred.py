"""The stages that a deferred matrix adds to a scan. `geru.toolkit.Deferral` says what each kind of call writes.

What belongs to no row, such as an update's `y`, is written by each block of a matrix, with the same bits.
"""

from collections.abc import Sequence

from geru.toolkit import Program
from geru_numba import _words as w
from geru_numba._layout import Layout
from geru_numba._passes import Pass, Passes, Write, stores
from geru_numba._values import COLUMNS, ROWS, Array, Evaluate, axis_of, read

_COUNT = Array("int32", 4, w.SELF, 8 * w.COUNT)


def deferred_stages(
    layout: Layout, passes: Passes, program: Program, values: Evaluate, state: Array, probed: Sequence[Array]
) -> dict[int, list[Pass]]:
    assert layout.deferral is not None
    at, is_written = layout.deferral.at, layout.deferral.kind != "peek"

    def vectors(writes: Sequence[Write]) -> list[Pass]:
        by_axis = {axis: [write for write in writes if axis_of(write.array) == axis] for axis in (ROWS, COLUMNS, None)}
        return [own for axis, along_it in by_axis.items() for own in passes.along(axis, along_it)]

    first_count = layout.array(at.row_counts)._replace(steps=(0, 0, 0))
    counts = [layout.array(k, w.WRITE_SLOT) for k in (at.row_counts, at.column_counts)] * is_written
    update = values(program.append, list(map(read, probed)))
    return {
        w.READ_COUNT: vectors([Write(_COUNT, "store", [read(first_count)])]),
        w.APPLY: passes.over_block(stores([state], values(program.loop))),
        w.APPEND: vectors(stores([layout.array(k) for k in at.new or ()], update)),
        w.WRITE_COUNTS: vectors([Write(array, "store", [read(_COUNT)]) for array in counts]),
    }
