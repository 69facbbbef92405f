"""The spec's rules on the values of `index`, `store` and `offsets`. Only on the host can they be read, and checked."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from geru._protocol.adapter import Adapter

#: Up to this many slots, a set tells that they are distinct sooner than NumPy's calls do.
_FEW_SLOTS = 256


def fault_in_slots(adapter: Adapter, writes: bool, pool_size: int, count: int, *arrays: Any) -> str:
    """What is wrong with the arrays, if anything: the index, the store and the offsets, each of which may be None.

    `writes` is whether the call writes the pool, and `count` is that of the tokens, in a scan.
    """
    index, store, offsets = (None if array is None else adapter.to_numpy(array) for array in arrays)
    if offsets is not None and (fault := _fault_in_offsets(offsets, count)):
        return fault
    if index is None or not writes or count == 0:
        return ""
    if store is None and len(index) <= _FEW_SLOTS and len(set(index.tolist())) == len(index):
        return ""

    is_active = (index >= 0) & (index < pool_size)
    if offsets is not None:
        is_active &= offsets[1:] > offsets[:-1]
    if store is None:
        return _clash(index, is_active, np.arange(len(index)), index, pool_size, "index")
    if offsets is None:
        writers = np.tile(np.arange(len(index)), store.size // max(1, len(index)))
    else:
        writers, store = np.repeat(np.arange(len(index)), np.diff(offsets)), store[offsets[0] : offsets[-1]]
    return _clash(index, is_active, writers, store.ravel(), pool_size, "store")


def _fault_in_offsets(offsets: NDArray[Any], count: int) -> str:
    (falls,) = np.nonzero(offsets[1:] < offsets[:-1])
    if len(falls):
        k = falls[0] + 1
        return f"offsets[{k}] is {offsets[k]}, after {offsets[k - 1]}; the bounds must never decrease"
    if offsets[0] < 0 or offsets[-1] > count:
        return f"offsets runs from {offsets[0]} to {offsets[-1]}; for {count} tokens it must stay within 0 to {count}"
    return ""


def _clash(
    index: NDArray[Any], is_active: NDArray[Any], writers: NDArray[Any], slots: NDArray[Any], pool_size: int, name: str
) -> str:
    """Entry `writers[k]` names the slot `slots[k]` to write. No other entry may write that slot, or read it."""
    is_written = is_active[writers] & (slots >= 0) & (slots < pool_size)
    writers, slots = writers[is_written], slots[is_written]
    # For each slot, one of the entries that write it. Entries count from 1 here, since zeroed memory costs nothing.
    writer_of = np.zeros(pool_size, np.intp)
    writer_of[slots] = writers + 1
    (readers,) = np.nonzero(is_active)
    for verb, entries, used in [("writes", writers, slots), ("reads", readers, index[readers])]:
        others = writer_of[used] - 1
        (clashes,) = np.nonzero((others >= 0) & (others != entries))
        if len(clashes):
            k = clashes[0]
            return (
                f"{name} has entry {others[k]} write slot {used[k]}, which entry {entries[k]} {verb}; "
                "give each entry slots of its own, or make one call after the other"
            )
    return ""
