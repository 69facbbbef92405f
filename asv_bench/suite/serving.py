"""geru's calls on a pool, and how any contestant on one is checked and timed.

To try one of them alone:

    work = Work("Gated DeltaNet", "float32", batch=128)
    for name, bind in contestants(work).items():
        print(name, check(work, bind), seconds(work, bind))
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import geru

from .pools import Pool, Work
from .timing import device_seconds

#: The tokens that an engine's buffer holds.
RING = 16
#: Of an entry's outputs, by norm. The engines round their buffers and their products to bfloat16.
TOLERANCE = 2e-2
DEFERRING_BACKENDS = ("cute", "triton")
#: `call(group, turn)` runs the pool's tokens on one group of slots, and returns outputs with the elements of `out`.
#: The turn is for an engine, whose caller must say how far each sequence is in its buffer.
Call = Callable[[int, int], Any]
Bind = Callable[[Pool], Call]


def _layer(pool: Pool, out: Any, **changes: Any) -> Callable[..., Any]:
    return partial(geru.step if pool.work.tokens == 1 else geru.scan, **pool.arguments(out) | changes)


def plain(pool: Pool) -> Call:
    layer, states = _layer(pool, pool.out), pool.by_key_head(pool.states)

    def call(group: int, turn: int) -> Any:
        layer(states, index=pool.indices[group])
        return pool.out

    return call


def with_no_index(pool: Pool) -> Call:
    layer, groups = _layer(pool, pool.out), pool.by_key_head(pool.states)[1:].split(pool.work.batch)

    def call(group: int, turn: int) -> Any:
        layer(groups[group])
        return pool.out

    return call


class Deferring:
    """Several tokens are drafts, which are verified and then all accepted. `options` are those of `geru.Deferred`."""

    def __init__(self, pool: Pool, backend: str, **options: Any) -> None:
        self.pool, self.backend, self.has_drafts = pool, backend, pool.work.tokens > 1
        self.states = geru.Deferred(pool.by_key_head(pool.states), **options)
        self.layer = _layer(pool, pool.out, store=False if self.has_drafts else None)
        self.accepted = pool.zeros(pool.work.batch, dtype="int32") + pool.work.tokens

    def __call__(self, group: int, turn: int) -> Any:
        index = self.pool.indices[group]
        with geru.use(self.backend):
            self.layer(self.states, index=index)
            if self.has_drafts:
                self.states.accept(self.accepted, index)
        return self.pool.out

    def stagger(self) -> None:
        """Let the sequences join at different turns, so that every count of pending updates is equally common.

        That holds in each batch of at least a cycle's length. Smaller batches go through the cycle between them.
        """
        cycle, first = self.states.capacity // self.pool.work.tokens, self.pool.by_key_head(self.pool.states)[0].clone()
        for turn in range(cycle):
            self.states[1 + turn :: cycle] = first
            for group in range(self.pool.work.groups):
                self(group, turn)


def deferred_name(backend: str, buffer_dtype: str | None = None) -> str:
    return f"{backend}, deferred" + (f" in {buffer_dtype}" if buffer_dtype else "")


def contestants(work: Work) -> dict[str, Bind]:
    found: dict[str, Bind] = {"geru": plain}
    if not work.stores:
        return found
    if work.tokens > 1:
        found["geru, no index"] = with_no_index
    for buffer_dtype in [None] if work.model in ("KDA", "GLA") else [None, "bfloat16"]:
        for backend in DEFERRING_BACKENDS:
            found[deferred_name(backend, buffer_dtype)] = partial(Deferring, backend=backend, buffer_dtype=buffer_dtype)
    return found


def check(work: Work, bind: Bind) -> float:
    """The largest error of an entry's outputs, over enough turns to read what a fold wrote. It raises if that is large.

    They are set against geru's plain call in float32 on the torch backend, which has no kernel to compile.
    """
    import torch

    pool = Pool(work)
    states, wanted = (
        pool.by_key_head(pool.states)[pool.indices[-1]].float(),
        pool.zeros(*pool.out.shape, dtype="float32"),
    )
    reference, call, errors = _layer(pool, wanted, backend="torch"), bind(pool), []
    for turn in range(RING // work.tokens + 2):
        pool.draw_tokens()
        reference(states)
        difference = call(work.groups - 1, turn).reshape(wanted.shape) - wanted
        errors.append(difference.flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1))
    if not (error := torch.stack(errors).max().item()) < TOLERANCE:
        raise ValueError(f"the outputs are wrong, with a relative error of {error:.3g}")
    return error


def seconds(work: Work, bind: Bind) -> float:
    """The mean time of a call, in a CUDA graph that goes through all the groups and through whole cycles of turns."""
    call = bind(Pool(work))
    if isinstance(call, Deferring):
        call.stagger()
    return device_seconds(call, [{"group": turn % work.groups, "turn": turn} for turn in range(max(work.groups, RING))])
