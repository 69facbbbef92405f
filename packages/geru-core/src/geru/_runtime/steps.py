"""Steps, scans and drafts on a deferred matrix: which operation of `_ops/deferred_step.py` a call becomes."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from geru._base.positions import BETA, A
from geru._base.types import INDICES, name_of
from geru._ops.buffer import ACCEPT, DRAFT, AcceptOperands
from geru._ops.deferred_step import DEFERRED_STEPS, Kind
from geru._ops.recipe import parse
from geru._ops.step import step_arguments
from geru._runtime.buffer import Buffer
from geru._runtime.validate import validate


def step(buffer: Buffer, recipe: str, backend: str | None, operands: Sequence[Any]) -> Any:
    """Make a plain step or scan on the value, and return its last output."""
    kind = kind_of(buffer, recipe, operands)
    result = run(buffer, kind, recipe, backend, operands)
    if parse(recipe).has_tokens and not parse(recipe).writes_matrix:
        buffer.missed_drafts = kind != "draft"
    return result


def run(buffer: Buffer, kind: Kind, recipe: str, backend: str | None, operands: Sequence[Any]) -> Any:
    views = buffer.views(buffer.arrangement_of(operands[A]), with_drafts=kind == "draft")
    buffer.before_a_step(backend)
    return buffer.run_for_a_user(recipe_of(kind, recipe), backend, (*operands, *views))


@functools.lru_cache(maxsize=1024)
def recipe_of(kind: Kind, plain: str) -> str:
    name, space, words = plain.partition(" ")
    return DEFERRED_STEPS[name, kind].name + space + words


def kind_of(buffer: Buffer, recipe: str, operands: Sequence[Any]) -> Kind:
    """This also makes room in the buffer for the call's decays, if it can."""
    parsed = parse(recipe)
    if parsed.store is not None:
        return "write"
    if not (parsed.writes_matrix or parsed.has_tokens):
        return "peek"
    if not _holds_the_decay(buffer, recipe, operands):
        return "write" if parsed.writes_matrix else "peek"
    if parsed.writes_matrix:
        return "append"
    if (tokens := _most_tokens(buffer, recipe, operands)) > buffer.capacity:
        validate(recipe, operands)  # any other error comes first
        raise ValueError(
            f"a scan with store=False holds its tokens as drafts, and {tokens} are more than the capacity, "
            f"{buffer.capacity}; make the Deferred with a larger one, or scan the array that its flush() returns"
        )
    return "draft"


def _holds_the_decay(buffer: Buffer, recipe: str, operands: Sequence[Any]) -> bool:
    parsed, varying = parse(recipe), set()
    for k in parsed.lazy.leaves.get(BETA, [BETA]):
        if axes := parsed.parameters[k].axes:
            sizes = reversed(getattr(operands[k], "shape", ()))
            varying |= {axis for axis, size in zip(reversed(axes), sizes, strict=False) if size != 1}
    if len(varying) != 1:
        return not varying
    axis = "m" if (varying == {"m"}) != buffer.arrangement_of(operands[A]).is_transposed else "n"
    if not buffer.decays_along:
        validate(recipe, operands)  # a bad call must not decide which decays the buffer takes
    return buffer.takes_decays(axis)


def _most_tokens(buffer: Buffer, recipe: str, operands: Sequence[Any]) -> int:
    """Those of the longest entry, or 0 if the host cannot tell."""
    parsed = parse(recipe)
    if parsed.offsets is None:
        shapes = [getattr(operand, "shape", ()) for operand in operands]
        return parsed.shape_of(shapes)[0]
    if not buffer.is_on_host:
        return 0
    validate(recipe, operands)
    return int(np.diff(buffer.adapter.to_numpy(operands[parsed.offsets])).max(initial=0))


def update(buffer: Buffer, recipe: str, backend: str | None, operands: Sequence[Any]) -> None:
    """`geru`, `gerc` or `ger` as a step, for a buffer that an append cannot work on."""
    problem, (matrix, x, y, alpha, beta, _) = validate(recipe, operands), operands
    y, decay = y.conj() if problem.conjugate else y, beta[..., None, None] if problem.beta else beta
    recipe, _, operands = step_arguments(matrix, x, y, alpha, decay=decay)
    step(buffer, recipe, backend, operands)


def accept(buffer: Buffer, backend: str | None, counts: Any, index: Any) -> None:
    """Move the first drafts of each entry to the end of its pending updates, and drop the others."""
    counts = _checked_counts(buffer, counts, index)
    if buffer.missed_drafts:
        raise ValueError(
            "the latest scan with store=False holds no drafts, as its decay does not fit in the buffer or its backend "
            "cannot defer; run the accepted tokens in another scan"
        )
    if 0 in buffer.matrix.shape:
        return
    drafts, arrays = buffer.make_room_for_drafts(), buffer.arrays
    buffer.before_a_step(backend)
    decays, draft_decays = map(buffer.with_lanes, (arrays.decays, drafts.decays))
    operands = AcceptOperands(
        *(buffer.matrix, drafts.xs, drafts.ys, counts, 1.0, None),
        *(arrays.xs, arrays.ys, decays, arrays.row_counts, arrays.column_counts, draft_decays, index),
    )
    parts = [buffer.decays_along] * bool(buffer.decays_along) + ["index"] * (index is not None)
    buffer.run_for_a_user(" ".join([ACCEPT.name, *parts]), backend, operands[:-1] if index is None else operands)
    if buffer.has_captured_an_append:  # an append needs room for one more update
        is_full = arrays.row_counts[..., 0] % DRAFT == buffer.capacity
        buffer.flush(backend, buffer.zeros(is_full.shape, "float32") + is_full)


def _checked_counts(buffer: Buffer, counts: Any, index: Any) -> Any:
    shape = tuple(buffer.matrix.shape)
    array_type: Any = buffer.adapter.array_type
    if index is not None and not isinstance(index, array_type):
        raise TypeError(f"index must be an int32 or int64 vector on the device of A, not {type(index).__name__}")
    if isinstance(counts, numbers.Integral) and not isinstance(counts, bool):
        return float(min(max(int(counts), 0), buffer.capacity))
    if not isinstance(counts, array_type) or name_of(counts.dtype) not in INDICES:
        kind = f"an array of {name_of(counts.dtype)}" if isinstance(counts, array_type) else type(counts).__name__
        raise TypeError(f"counts must be an integer, or an int32 or int64 vector on the device of A, not {kind}")
    entries = math.prod(shape[:-2][:1] if index is None else index.shape)
    if tuple(counts.shape) not in ((), (entries,)):
        raise ValueError(f"counts has shape {tuple(counts.shape)}; it must have one for each entry, ({entries},)")
    return counts.reshape(()) if len(shape) == 2 else counts
