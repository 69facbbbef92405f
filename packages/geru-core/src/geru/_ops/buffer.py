"""The operations of a deferred matrix, whose pending updates wait in a buffer. docs/deferred.md has the method.

The buffer is a log. Update `j` is `xs[j]`, `ys[j]` and `decays[j]`, and the matrix's value is what the first `count` of
them would make of `A`:

    for j in range(count):
        value = decays[j] * value + outer(xs[j], ys[j])

Each row and each column has its own copy of the count. So a thread can take one *lane*, which is one element of every
`x` or of every `y`, and never waits for another thread. Users never see these operations or their extra operands.

*Drafts* are updates that wait in a second log until they are accepted. A count is `pending + DRAFT * drafts`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from geru._base.positions import ALPHA, BETA, OUT, A, X, Y
from geru._base.types import INDICES
from geru._ir.functions import scaled
from geru._ir.lowering import Lowering, Number
from geru._ir.program import NOTHING, Program
from geru._ops import update
from geru._ops.operation import Call, Operation, Parameter, Parts
from geru._ops.problem import Problem
from geru._ops.rank_k import RankK
from geru._ops.recipe import lined_up, parse

FEATURES = {"deferred": "deferred updates"}
DRAFT = 256


class BufferOperands(NamedTuple):
    """What an append has after the six operands of the update. Each array begins with the matrix's batch axes.

    Attributes:
        xs, ys: `(..., capacity, m)` and `(..., capacity, n)`. They are complex if the matrix is.
        decays: `(..., capacity)`, of the arithmetic type. Once a step has left a decay for each row or each column, it
            has that axis too, and the buffer no longer takes an append or a settle.
        row_counts, column_counts: `(..., m)` and `(..., n)`, of int32. All those of one matrix are equal.
        due, scale: `(...)`, of float32 and of the arithmetic type: the `alpha` and the `beta` of the next fold.
    """

    xs: Any
    ys: Any
    decays: Any
    row_counts: Any
    column_counts: Any
    due: Any
    scale: Any


class ReadOperands(NamedTuple):
    """The operands of a read, which works out one row, one column or one element of the value of each matrix.

    Attributes:
        line: `(..., length, 1)`, that part of `A`.
        vectors: `(..., capacity, length)`, the pending vectors that run along it.
        factors: `(..., capacity)`, the element at which it crosses each of the other pending vectors.
        alpha, beta, out: These are not used.
        decays: `(..., capacity, length)`, or with a length of 1.
        counts: `(..., length)`.
        result: `(..., length)`, which is written.
    """

    line: Any
    vectors: Any
    factors: Any
    alpha: Any
    beta: Any
    out: Any
    decays: Any
    counts: Any
    result: Any


class AcceptOperands(NamedTuple):
    """The operands of an accept. With an index, it picks the slots of all the arrays but `counts`.

    Attributes:
        a, beta, out: These are not used.
        draft_xs, draft_ys, draft_decays: Like `xs`, `ys` and `decays`.
        counts: How many drafts each entry accepts: a number, or integers along the first batch axis.
        xs, ys, row_counts, column_counts: As in `BufferOperands`.
        decays: `(..., capacity, lanes)`. The lanes are 1, or m or n if the recipe has the part "m" or "n".
        index: It is left out unless the recipe has that part.
    """

    a: Any
    draft_xs: Any
    draft_ys: Any
    counts: Any
    beta: Any
    out: Any
    xs: Any
    ys: Any
    decays: Any
    row_counts: Any
    column_counts: Any
    draft_decays: Any
    index: Any


#: The positions of those operands in their calls.
APPEND_AT = BufferOperands(*range(OUT + 1, OUT + 1 + len(BufferOperands._fields)))
READ_AT = ReadOperands(*range(len(ReadOperands._fields)))
ACCEPT_AT = AcceptOperands(*range(len(AcceptOperands._fields)))


def internal(name: str, *axes: str) -> Parameter:
    parameter = Parameter(name, axes, is_internal=True)
    return replace(parameter, types=tuple(INDICES)) if name.endswith("counts") else parameter


def no_public_call(*arguments: Any) -> Call:
    raise TypeError("only a Deferred makes this call")


_BUFFER = BufferOperands(
    xs=internal("xs", "update", "lane"),
    ys=internal("ys", "update", "lane"),
    decays=internal("decays", "update"),
    row_counts=internal("row_counts", "lane"),
    column_counts=internal("column_counts", "lane"),
    due=internal("due"),
    scale=internal("scale"),
)


class OnBuffer(Operation):
    """Its program has a `loop` over the pending updates."""

    def __init__(self, name: str, with_real_y: str = "") -> None:
        super().__init__(name, no_public_call, with_real_y)

    def features(self, parts: Parts) -> dict[str, str]:
        return dict(FEATURES)


class Append(OnBuffer):
    """Put an update in the buffer, and leave the matrix alone. A buffer that is then full is *settled*.

    To settle is to make the value equal `scale * A + xsᵀ ys`, with zeros for the updates that are not in use, and to
    set `due` to 1 and the counts to 0. A fold must follow. Any other matrix gets a `due` of 0 and a `scale` of 1. An
    append drops the drafts.

    `main` gives the new update's `x`, `y` and decay. `loop` goes over the updates before it, from the last to the
    first. Its total is the product of the later decays, which ends as `scale`. It gives their `x`, their `y`, and that
    product with their own decay.
    """

    def __init__(self, of: update.Update) -> None:
        super().__init__(f"append_{of.name}", with_real_y="append_geru")
        self._update, self.conjugates = of, of.conjugates

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        *inputs, out = self._update.parameters(()) or ()
        return None if parts else [*inputs, replace(out, written=False), *_BUFFER]

    def lower(self, call: Lowering, parts: Parts) -> Program:
        alpha, y = call.read(ALPHA), call.read(Y).conjugate() if self.conjugates else call.read(Y)
        x, y = ((value.unless(alpha.equals(0), 0)) for value in (alpha * call.read(X), y))
        return _settling(call, {APPEND_AT.xs: x, APPEND_AT.ys: y, APPEND_AT.decays: call.read(BETA)})

    def formula(self, parts: Parts) -> str:
        return f"defer {self._update.formula(())}"


class Settle(OnBuffer):
    """An append with no update. It settles each matrix that has pending updates, and an `alpha` other than 0.

    It keeps the drafts. `main` gives that `alpha`, as a real number. `x` and `y` are not used.
    """

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        usual = update.PARAMETERS
        return None if parts else [usual[A], _BUFFER.xs, _BUFFER.ys, *usual[ALPHA:], *_BUFFER]

    def lower(self, call: Lowering, parts: Parts) -> Program:
        return replace(_settling(call, {}), main=call.tape.formula(call.parts(call.read(ALPHA))[:1]))

    def formula(self, parts: Parts) -> str:
        return "settle the pending updates"


def _settling(call: Lowering, new_update: dict[int, Any]) -> Program:
    weight, at = call.carried(), APPEND_AT
    x, y = scaled(weight, call.read(at.xs)), call.read(at.ys).unless(weight.equals(0), 0)
    loop = call.written({at.xs: x, at.ys: y, at.scale: scaled(weight, call.read(at.decays))})
    return Program(NOTHING, call.written(new_update), (), NOTHING, loop=loop)


class Read(OnBuffer):
    """`main` gives an element of the line, `loop` applies one update to it, and `finish` gives the result."""

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        usual = update.PARAMETERS
        operands = ReadOperands(
            line=usual[A],
            vectors=internal("vectors", "update", "lane"),
            factors=internal("factors", "update"),
            alpha=usual[ALPHA],
            beta=usual[BETA],
            out=replace(usual[OUT], written=False),
            decays=internal("decays", "update", "lane"),
            counts=internal("counts", "lane"),
            result=internal("result", "lane"),
        )
        return None if parts else operands

    def lower(self, call: Lowering, parts: Parts) -> Program:
        value, at, formula = call.carried(), READ_AT, call.tape.formula
        updated = scaled(call.read(at.decays), value) + call.read(at.factors) * call.read(at.vectors)
        first = formula(call.parts(call.read(at.line)))
        return Program(NOTHING, first, (), call.written({at.result: value}), loop=formula(call.parts(updated)))

    def formula(self, parts: Parts) -> str:
        return "a line of A, with the pending updates applied"


class Accept(OnBuffer):
    """Copy an entry's first drafts to the end of its pending updates, and drop the others. It has no arithmetic.

    The number is cut to between 0 and the drafts that are held. The scan that made those left room for them.
    """

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        if parts[parts[:1] in (("m",), ("n",)) :] not in ((), ("index",)):
            return None
        usual, integers = update.PARAMETERS, Parameter("index", types=tuple(INDICES), is_index=True)
        vectors = (internal(name, "update", "lane") for name in ("xs", "ys", "xs", "ys", "decays", "decays"))
        draft_xs, draft_ys, xs, ys, decays, draft_decays = vectors
        operands = AcceptOperands(
            *(usual[A], draft_xs, draft_ys, replace(integers, name="counts", may_be_number=True), usual[BETA]),
            *(usual[OUT], xs, ys, decays, _BUFFER.row_counts, _BUFFER.column_counts, draft_decays, integers),
        )
        return operands if "index" in parts else operands[:-1]

    def lower(self, call: Lowering, parts: Parts) -> Program:
        return Program(NOTHING, NOTHING, (), NOTHING)

    def formula(self, parts: Parts) -> str:
        return "accept drafts"


class Fold(RankK):
    """`rank_k` in place, where a `beta` of 1 comes with each `alpha` of 0. A kernel may then skip that matrix."""

    def features(self, parts: Parts) -> dict[str, str]:
        return super().features(parts) | FEATURES

    def lower(self, call: Lowering, parts: Parts) -> Number:
        """Array operations cannot skip it, and adding a zero would change the sign of a -0."""
        new = super().lower(call, parts)
        return new if call.for_kernel else new.unless(call.read(ALPHA).equals(0), call.read(A))


#: By the recipe of each update that can be deferred, that of its append.
APPENDS = {own.name: Append(own).name for own in (update.GERU, update.GERC, update.GER)}
SETTLE, READ, ACCEPT = Settle("settle"), Read("read"), Accept("accept")
FOLD = Fold("fold", conjugates=False, with_real_y="fold")


def lane_strides(problem: Problem) -> list[tuple[int, ...]]:
    """For each operand of an append, a read or an accept, its strides along the lanes, the updates and each batch axis.

    They count elements. They are 0 wherever it does not vary, and so all those of a number are.
    """
    rank, found = len(problem.shape), []
    for parameter, operand in zip(parse(problem.recipe).parameters, problem.operands, strict=True):
        strides = operand.strides if operand else ()
        if parameter.is_internal:
            batch, own = strides[: rank - 2], dict(zip(parameter.axes, strides[rank - 2 :], strict=True))
            found.append((own.get("lane", 0), own.get("update", 0), *batch))
        else:
            *of_batch, down, along = lined_up(parameter, strides, rank, 0)
            found.append((along if parameter.axes == ("n",) else down, 0, *of_batch))
    return found
