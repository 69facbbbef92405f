"""Steps and scans on a deferred matrix. `buffer.py` says what its buffer holds.

Each of them loads the matrix, applies the pending updates to it, and goes on as a scan; a step is a scan of one token.
What a token adds to the state is one more update of rank 1, so it can be appended to the buffer in place of writing the
state. The operations differ in what they write, which is their `Kind`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

from geru._base.positions import ALPHA, BETA, OUT, A, Y
from geru._ir.functions import add_product, scaled
from geru._ir.lowering import Lowering
from geru._ir.program import Program
from geru._ops.buffer import FEATURES, internal, no_public_call
from geru._ops.operation import Parameter, Parts
from geru._ops.scan import SCAN
from geru._ops.step import STEP, Step

#: `Deferral`, in `_kernels/specs.py`, says what each of them writes.
Kind: TypeAlias = Literal["append", "write", "draft", "fold", "peek"]


class Updates(NamedTuple):
    """Room for `capacity` updates of each matrix.

    In these operations the updates are on the first axis, where a scan has its tokens, and the matrix's batch axes
    follow. Then `xs` has m values, `ys` has n, and `decays` ends in `(1, 1)`, `(m, 1)` or `(1, n)`.
    """

    xs: Any
    ys: Any
    decays: Any


class BufferPositions(NamedTuple):
    """Where a deferred step or scan has the buffer's arrays, among its operands.

    Attributes:
        pending: The updates that are applied to the matrix.
        row_counts, column_counts: `(..., m)` and `(..., n)`.
        new: Where the tokens' updates go: to `pending` again, to the drafts, or nowhere.
    """

    pending: Updates
    row_counts: int
    column_counts: int
    new: Updates | None


_UPDATES = Updates(internal("xs", "m"), internal("ys", "n"), internal("decays", "m", "n"))


class DeferredStep(Step):
    """It takes the parts and the operands of the plain call, and then the buffer's arrays.

    In its program, `loop` applies a pending update to the state, and `append` gives a token's `x`, `y` and decay.
    """

    has_tokens = True
    plain: Step

    def __init__(self, plain: Step, kind: Kind) -> None:
        super().__init__(f"{plain.name}_{kind}", no_public_call)
        self.plain, self.kind = plain, kind

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        found = list(self.plain.parameters(parts) or ())
        if not self.plain.has_tokens:
            found = [replace(own, first_axis=1) if own.is_index else own for own in found]
        return [replace(own, written=self.kind != "peek") if k == OUT else own for k, own in enumerate(found)]

    @property
    def last_parameters(self) -> Sequence[Parameter]:
        counts = internal("row_counts", "m"), internal("column_counts", "n")
        return *_UPDATES, *counts, *_UPDATES * (self.kind == "draft")

    def positions(self, operand_count: int) -> BufferPositions:
        own = range(operand_count - len(self.last_parameters), operand_count)
        pending = Updates(*own[:3])
        new = Updates(*own[5:]) if self.kind == "draft" else pending if self.kind == "append" else None
        return BufferPositions(pending, own[3], own[4], new)

    def features(self, parts: Parts) -> dict[str, str]:
        return self.plain.features(parts) | FEATURES

    def lower(self, call: Lowering, parts: Parts) -> Program:
        state, corrected = self.one_token(call, parts)
        at = self.positions(len(call.operands))
        x, y, decay = map(call.read, at.pending)
        program = replace(call.program(state), loop=call.written({OUT: add_product(scaled(decay, call.read(A)), x, y)}))
        if at.new is None:
            return program
        alpha = call.read(ALPHA)
        # Adding -0 changes nothing, not even -0.
        x, y = (alpha * corrected).unless(alpha.equals(0), -0.0), call.read(Y).unless(alpha.equals(0), 0)
        return replace(program, append=call.written(dict(zip(at.new, (x, y, call.read(BETA)), strict=True))))

    def formula(self, parts: Parts) -> str:
        return f"with the pending updates applied, {self.plain.formula(parts)}"


#: By the name of the plain operation and the kind.
DEFERRED_STEPS = {
    (plain.name, kind): DeferredStep(plain, kind)
    for plain in (STEP, SCAN)
    for kind in ("append", "write", "peek", "draft" if plain.has_tokens else "fold")
}
