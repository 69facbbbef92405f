"""Applying the pending updates of a deferred matrix to a tile of its state.

They are most of a deferred step's arithmetic. Core's formula "loop" takes three instructions for each element and
update: it drops the element if the decay is zero, multiplies it by the decay, and adds the product. Where no decay is
zero, the decays can be multiplied together and put on each `y`, and then one instruction will do.
"""

# Triton grows tuples while it compiles, and reads an annotation on a local as a constexpr.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from geru_triton._formulas import evaluate, primitive
from geru_triton._tiles import COLUMNS, ROWS, Tile, has, load, load_inputs


@triton.jit
def at_update(tile: Tile, slot: tl.tensor, update: tl.tensor) -> Tile:
    """The buffer has its slots on the axis of the entries, and its updates on that of the tokens."""
    batch = tile.batch[: len(tile.batch) - 2] + (slot, tl.cast(update, tl.int64))
    return Tile(tile.i, tile.j, batch, tile.has_row, tile.has_column)


@triton.jit
def with_pending(
    state: tl.tuple,
    operands: tl.tuple,
    strides: tl.tuple,
    tile: Tile,
    slot: tl.tensor,
    pending: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """S = decays[j] * S + xs[j] ys[j]ᵀ, for each pending update j in turn."""
    if SPEC.parts == 1 and not has(SPEC.operands[SPEC.tokens.deferral.at.pending.decays].axes, ROWS):
        matrix, pending = _with_weights(state[0], operands, strides, tile, slot, pending, SPEC)
        state = (matrix,)
    update = tl.zeros_like(pending)
    while update < pending:
        inputs = load_inputs(operands, strides, at_update(tile, slot, update), SPEC, FORMULA="loop")
        state = evaluate("loop", inputs[: SPEC.tokens.state] + (state,), (), (), SPEC)
        update += 1
    return state


@triton.jit
def _with_weights(
    matrix: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    tile: Tile,
    slot: tl.tensor,
    pending: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The real matrix with all the updates applied, or with none if a decay is zero; and how many are left.

    An update's *weight* is the product of the decays that came after it.
    """
    AT: tl.constexpr = SPEC.tokens.deferral.at.pending
    ones = tl.full((1, SPEC.tile_n if has(SPEC.operands[AT.decays].axes, COLUMNS) else 1), 1, SPEC.real_type)
    product, least = ones, ones
    update = tl.zeros_like(pending)
    while update < pending:
        (decay,) = load(operands[AT.decays], strides, at_update(tile, slot, update), AT.decays, SPEC)
        product, least = product * decay, tl.minimum(least, tl.abs(decay))
        update += 1
    if ones.numel > 1:
        least = tl.where(tile.has_column, least, 1)

    # With a branch here, the compiler would keep two copies of the matrix, and spill.
    is_quick = tl.min(least) > 0
    matrix, weight = matrix * tl.where(is_quick, product, 1), ones
    remaining = tl.where(is_quick, pending, 0)
    while remaining > 0:
        remaining -= 1
        own = at_update(tile, slot, remaining)
        (decay,) = load(operands[AT.decays], strides, own, AT.decays, SPEC)
        (y,) = load(operands[AT.ys], strides, own, AT.ys, SPEC)
        (x,) = load(operands[AT.xs], strides, own, AT.xs, SPEC)
        matrix = primitive("fma", x, weight * y, matrix)
        weight *= decay
    return matrix, tl.where(is_quick, 0, pending)
