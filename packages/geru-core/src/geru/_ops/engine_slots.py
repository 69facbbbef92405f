"""Slots as serving engines name them, and the parts of a recipe that stand for that."""

from dataclasses import dataclass
from typing import Any

from geru._ops.operation import Parts

FEATURE = "engine-slots"
#: The part for a null slot is this, and then its number.
NULL = "null-"
#: The parts that only a scan can have.
ACCEPTED, STORE_TABLE, STORE_LAST = "accepted", "store-table", "store-last"


@dataclass(frozen=True)
class EngineSlots:
    """An `index` from which the kernel itself picks slots. It is for calls of which `takes_engine_slots` is true.

    A *table* has the shape `(width, B)`, with a width of at least 1. Any place past its width counts as a slot outside
    the pool. With this index, a scan's `store` goes by entry, even if the tokens are packed. It is either a table,
    whose `[t, b]` takes the state after entry b's own token t; or a vector, which takes each entry's last state.

    Attributes:
        index: A vector of slots, or with `accepted` a table.
        accepted: In a scan, a count for each entry. Entry b then reads the slot `index[max(accepted[b] - 1, 0), b]`.
        null: A slot, not below 0, that counts as outside the pool, in the `store` too. Each has its own kernels.
    """

    index: Any
    accepted: Any = None
    null: int | None = None


def null_slot_of(parts: Parts) -> int | None:
    return next((int(part.removeprefix(NULL)) for part in parts if part.startswith(NULL)), None)


def features_of(parts: Parts) -> dict[str, str]:
    is_needed = any(part.startswith(NULL) or part in (ACCEPTED, STORE_TABLE, STORE_LAST) for part in parts)
    return {FEATURE: "the slots of serving engines"} if is_needed else {}
