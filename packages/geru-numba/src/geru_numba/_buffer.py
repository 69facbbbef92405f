"""Appends to a deferred matrix's buffer, settles, reads and accepts: loops around core's arithmetic, and their launch.

Each does little work, so the host's share matters. A launch packs its words and calls one function, with no frame, no
driver and no thread. The words are:

    the sizes:    the rows, the columns, the last axis of the decays, the slots, and each batch axis
    the strides:  for each operand in use, in bytes, along the lanes, the updates and each batch axis
    the operands: for each in use its address, or a number as one or two float64

No lane's arithmetic involves another lane, so its bits do not depend on the width of the vector that it falls in.
"""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from llvmlite import ir

from geru.plugin import Compiled, Problem, computed, perform
from geru.toolkit import ACCEPT_AT, APPEND_AT, DRAFT, READ_AT, Formula, Program, lane_strides, program_of
from geru_numba._elements import Elements, parts_of
from geru_numba._loops import changed_if, loop
from geru_numba._machine import load
from geru_numba._mode import DEFAULT_MODE, in_default_mode, write_exchange
from geru_numba._stored import BYTES
from geru_numba._vectors import FLOATS, INT8, INT32, INT64, Primitives, Vector

#: The bytes of arithmetic values in a step along the lanes. A read keeps the first in four registers of AVX-512 or
#: eight of AVX2, which hides the latency from one update to the next. The rest of a line takes the narrower steps.
#: Counts are stored in the same steps. Storing an update waits for no earlier result, so its steps are short.
_STEP_BYTES, _UPDATE_STEP_BYTES = (256, 64, 16), (64,)
_FIRST = INT64(0)
_POSITIONS: dict[str, Any] = {"append": APPEND_AT, "settle": APPEND_AT, "read": READ_AT, "accept": ACCEPT_AT}
_REAL_AND_IMAGINARY = operator.attrgetter("real"), operator.attrgetter("imag")


class _Operand(NamedTuple):
    position: int
    dtype: str
    along_lanes: Literal["number", "still", "packed", "strided"]


class _Kernel(NamedTuple):
    """All that the code depends on."""

    job: str
    arithmetic: str
    program: Program
    batch_axes: int
    operands: tuple[_Operand, ...]


def compiled(problem: Problem) -> Compiled:
    strides = lane_strides(problem)
    kernel = _kernel_of(problem, strides)
    # With no types for its arguments, ctypes passes the address of a `bytes` in the least time.
    function = ctypes.CFUNCTYPE(None)(load(repr(kernel), functools.partial(in_default_mode, _write, kernel)))

    *batch, rows, columns = problem.shape
    decays = problem.operands[_POSITIONS[kernel.job].decays]
    assert decays is not None
    words = [rows, columns, decays.shape[-1], problem.a.shape[0], *batch]
    codes = ""
    for own in kernel.operands:
        operand = problem.operands[own.position]
        words += [stride * (operand.itemsize if operand else 0) for stride in strides[own.position]]
        codes += "N" if operand else "d" * parts_of(own.dtype)  # a size_t packs twice as fast as a "Q"
    sizes_and_strides = computed(struct.Struct(f"{len(words)}q").pack, *words)
    pack = struct.Struct(f"{8 * len(words)}s{codes}").pack

    def launch(stream: int, *operands: Any) -> None:
        values = []
        for own in kernel.operands:
            value, is_pair = operands[own.position], own.along_lanes == "number" and parts_of(own.dtype) == 2
            values += [computed(part, value) for part in _REAL_AND_IMAGINARY] if is_pair else [value]
        perform(function, computed(pack, sizes_and_strides, *values))

    return Compiled(launch, lambda: _write(kernel)[0])


def _kernel_of(problem: Problem, strides: Sequence[Sequence[int]]) -> _Kernel:
    job, program = problem.recipe.split()[0].partition("_")[0], program_of(problem)
    instructions = (*program.main.instructions, *program.loop.instructions)
    used = {arguments[0] for name, *arguments in instructions if name == "input"}
    if job == "accept":
        used = set(range(len(problem.operands))) - {ACCEPT_AT.a, ACCEPT_AT.beta, ACCEPT_AT.out}
    else:
        used |= {READ_AT.counts, READ_AT.result} if job == "read" else set(APPEND_AT)

    def described(position: int) -> _Operand:
        operand, stride = problem.operands[position], strides[position][0]
        if operand is None:
            return _Operand(position, "complex128" if problem.a.is_complex else "float64", "number")
        return _Operand(position, operand.dtype, "packed" if stride == 1 else "strided" if stride else "still")

    return _Kernel(job, problem.arithmetic, program, len(problem.shape) - 2, tuple(map(described, sorted(used))))


def _write(kernel: _Kernel) -> tuple[str, str]:
    """A module's text, and the name in it of `void job(words)`."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [INT64.as_pointer()]), kernel.job)
    function.attributes.add("nounwind")
    _Writer(kernel, function).write()
    return str(function.module), function.name


class _Place(NamedTuple):
    """Which lanes of which update are in hand."""

    update: Any = _FIRST
    lane: Any = _FIRST
    width: int = 1


class _Writer:
    def __init__(self, kernel: _Kernel, function: Any) -> None:
        self._kernel, self._program, self._parts = kernel, kernel.program, parts_of(kernel.arithmetic)
        self._real = "float64" if BYTES[kernel.arithmetic] == 8 else "float32"
        self._builder = b = ir.IRBuilder(function.append_basic_block())
        self._primitives = Primitives(b, self._real)
        self._operands = {own.position: own for own in kernel.operands}

        taken = 0

        def take(count: int) -> list[Any]:
            """Pointers to the next words."""
            nonlocal taken
            taken += count
            return [b.gep(function.args[0], [INT64(k)]) for k in range(taken - count, taken)]

        #: The last axis of the decays is as long as the capacity, except that in a read or an accept it has lanes.
        self._rows, self._columns, self._decays, self._slots, *self._batch = map(b.load, take(4 + kernel.batch_axes))
        self._strides = {k: [b.load(word) for word in take(2 + kernel.batch_axes)] for k in self._operands}
        #: By position, where each operand begins for the matrix in hand.
        self._starts = {}
        for k, own in self._operands.items():
            if own.along_lanes == "number":
                self._starts[k] = b.bitcast(take(parts_of(own.dtype))[0], INT8.as_pointer())
            else:
                self._starts[k] = b.inttoptr(b.load(*take(1)), INT8.as_pointer())

    def write(self) -> None:
        own_mode = write_exchange(self._builder, INT64(DEFAULT_MODE))
        self._each_matrix(0)
        write_exchange(self._builder, own_mode)
        self._builder.ret_void()

    def _each_matrix(self, axis: int) -> None:
        """The loops over this batch axis and the later ones."""
        b, starts = self._builder, self._starts
        if axis == self._kernel.batch_axes:
            jobs = {"read": self._read, "append": self._append, "settle": self._settle, "accept": self._accept}
            jobs[self._kernel.job]()
            return

        def step(i: Any) -> None:
            self._starts = {k: b.gep(start, [b.mul(i, self._strides[k][2 + axis])]) for k, start in starts.items()}
            if axis or ACCEPT_AT.index not in self._operands or self._kernel.job != "accept":
                return self._each_matrix(axis + 1)
            slot = self._integer(ACCEPT_AT.index)
            for k in starts.keys() - {ACCEPT_AT.counts, ACCEPT_AT.index}:
                self._starts[k] = b.gep(starts[k], [b.mul(slot, self._strides[k][2])])
            with b.if_then(b.icmp_unsigned("<", slot, self._slots)):
                self._each_matrix(axis + 1)

        loop(b, _FIRST, self._batch[axis], 1, [], step)

    def _read(self) -> None:
        program, count = self._program, self._pending(READ_AT.counts)

        def step(place: _Place) -> None:
            def apply(update: Any, *value: Vector) -> list[Vector]:
                return self._evaluate(program.loop, 0, place._replace(update=update), value)

            _, *value = loop(self._builder, _FIRST, count, 1, self._evaluate(program.main, 0, place), apply)
            self._elements(READ_AT.result, place).store(self._evaluate(program.finish, 0, place, value))

        self._each_lane(self._rows, _FIRST, step, _STEP_BYTES)

    def _append(self) -> None:
        b, main, count = self._builder, self._program.main, self._pending(APPEND_AT.row_counts)
        self._store_vectors(count, lambda which, place: self._evaluate(main, which, place))
        decay = self._evaluate(main, 2, _Place())
        self._elements(APPEND_AT.decays, _Place(count)).store(decay)
        new_count = b.add(count, INT64(1))
        self._settle_if(
            b.icmp_signed("==", new_count, self._decays), new_count, new_count, lambda: self._weigh(count, decay)
        )

    def _settle(self) -> None:
        b, count = self._builder, self._pending(APPEND_AT.row_counts)
        alpha = b.extract_element(self._evaluate(self._program.main, 0, _Place())[0], INT32(0))
        is_due = b.and_(b.icmp_signed(">", count, INT64(0)), b.fcmp_unordered("!=", alpha, alpha.type(0)))

        def clear(update: Any) -> None:
            self._store_vectors(update, lambda _, place: self._number(0, place.width))

        def settle() -> list[Vector]:
            loop(b, count, self._decays, 1, [], clear)
            return self._weigh(count, self._number(1))

        self._settle_if(is_due, self._integer(APPEND_AT.row_counts), count, settle)

    def _accept(self) -> None:
        b, at = self._builder, ACCEPT_AT
        pending, drafts = self._pending(at.row_counts), b.udiv(self._integer(at.row_counts), INT64(DRAFT))
        taken = self._integer(at.counts)
        taken = b.select(b.icmp_signed("<", taken, drafts), taken, drafts)

        def copy(source: int, target: int, place: _Place) -> None:
            after_the_others = place._replace(update=b.add(pending, place.update))
            self._elements(target, after_the_others).store_bits(self._elements(source, place).load_bits())

        def copy_draft(draft: Any) -> None:
            self._each_lane(self._rows, draft, functools.partial(copy, at.draft_xs, at.xs), _UPDATE_STEP_BYTES)
            self._each_lane(self._columns, draft, functools.partial(copy, at.draft_ys, at.ys), _UPDATE_STEP_BYTES)
            self._each_lane(
                self._decays, draft, functools.partial(copy, at.draft_decays, at.decays), _UPDATE_STEP_BYTES
            )

        [copied] = loop(b, _FIRST, taken, 1, [], copy_draft)
        self._store_counts(at, b.add(pending, copied))

    def _settle_if(self, is_due: Any, count: Any, pending: Any, settle: Callable[[], list[Vector]]) -> None:
        """`settle` gives the scale, and `count` is that of a matrix which is not due."""
        b, at = self._builder, APPEND_AT
        scale = changed_if(b, is_due, self._number(1), settle)
        self._elements(at.scale, _Place()).store(scale)
        self._elements(at.due, _Place()).store([b.select(is_due, self._number(1)[0], self._number(0)[0])])
        self._store_counts(at, b.select(is_due, b.sub(count, pending), count))

    def _store_counts(self, at: Any, count: Any) -> None:
        one = self._builder.bitcast(self._builder.trunc(count, INT32), ir.VectorType(INT32, 1))

        def store_count(position: int, place: _Place) -> None:
            self._elements(position, place).store_bits(self._spread(one, place.width))

        for position, length in ((at.row_counts, self._rows), (at.column_counts, self._columns)):
            self._each_lane(length, _FIRST, functools.partial(store_count, position), _STEP_BYTES)

    def _weigh(self, count: Any, first_weight: Sequence[Vector]) -> list[Vector]:
        """Give each of the first `count` updates its weight, from the last to the first. Returns the matrix's."""
        b, formula = self._builder, self._program.loop

        def step(done: Any, *weight: Vector) -> list[Vector]:
            def weighted(which: int, place: _Place) -> list[Vector]:
                return self._evaluate(formula, which, place, [self._spread(part, place.width) for part in weight])

            update = b.sub(b.sub(count, INT64(1)), done)
            self._store_vectors(update, weighted)
            return weighted(2, _Place(update))

        return loop(b, _FIRST, count, 1, first_weight, step)[1:]

    def _store_vectors(self, update: Any, values: Callable[[int, _Place], list[Vector]]) -> None:
        """Write an update's `x` and `y`, for which `values` gets a 0 and a 1."""

        def step(which: int, position: int, place: _Place) -> None:
            self._elements(position, place).store(values(which, place))

        self._each_lane(self._rows, update, functools.partial(step, 0, APPEND_AT.xs), _UPDATE_STEP_BYTES)
        self._each_lane(self._columns, update, functools.partial(step, 1, APPEND_AT.ys), _UPDATE_STEP_BYTES)

    def _each_lane(self, length: Any, update: Any, step: Callable[[_Place], None], sizes: Sequence[int]) -> None:
        lane, element_bytes = _FIRST, BYTES[self._real] * self._parts
        for width in sorted({1, *(size // element_bytes for size in sizes)}, reverse=True):
            [lane] = loop(self._builder, lane, length, width, [], lambda j, w=width: step(_Place(update, j, w)))

    def _evaluate(self, formula: Formula, which: int, place: _Place, carried: Sequence[Vector] = ()) -> list[Vector]:
        """The parts of one of the formula's results. It loads only what that needs, as `x` and `y` differ in length."""
        table, loaded = self._primitives.table(), functools.cache(lambda position: self._load(position, place))

        @functools.cache
        def value(k: int) -> Vector:
            name, *arguments = formula.instructions[k]
            match name:
                case "input":
                    return loaded(arguments[0])[arguments[1]]
                case "const":
                    return self._number(arguments[0], place.width)[0]
                case "total":
                    return carried[arguments[0]]
            return table[name](*map(value, arguments))

        return [value(k) for k in formula.results[which * self._parts : (which + 1) * self._parts]]

    def _load(self, position: int, place: _Place) -> list[Vector]:
        if self._operands[position].along_lanes in ("packed", "strided"):
            return self._elements(position, place).load(self._real)
        parts = self._elements(position, _Place(place.update)).load(self._real)
        return [self._spread(part, place.width) for part in parts]

    def _pending(self, position: int) -> Any:
        """All the counts of one matrix are equal, so this goes by that of its first lane."""
        return self._builder.urem(self._integer(position), INT64(DRAFT))

    def _integer(self, position: int) -> Any:
        """The first element of an array of integers, or a whole number."""
        b = self._builder
        first = b.extract_element(self._elements(position, _Place()).load_bits(), INT32(0))
        return (b.fptosi if self._operands[position].along_lanes == "number" else b.sext)(first, INT64)

    def _elements(self, position: int, place: _Place) -> Elements:
        b, own, (along_lanes, along_updates, *_) = self._builder, self._operands[position], self._strides[position]
        start = b.gep(self._starts[position], [b.mul(place.update, along_updates)])
        stride = along_lanes if own.along_lanes == "strided" else None
        return Elements(self._primitives, own.dtype, start, stride, place.lane, place.width)

    def _number(self, real: float, width: int = 1) -> list[Vector]:
        """The parts of a real constant."""
        vector = ir.VectorType(FLOATS[self._real], width)
        return [ir.Constant(vector, [float(part)] * width) for part in (real, 0)[: self._parts]]

    def _spread(self, one: Vector, width: int) -> Vector:
        return self._primitives.picked(one, [0] * width)
