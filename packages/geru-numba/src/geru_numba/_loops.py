"""Loops and branches in LLVM's instructions, which carry values as they go."""

from collections.abc import Callable, Sequence
from typing import Any

from geru_numba._vectors import INT64


def repeat(b: Any, start: Any, end: Any, width: int, carried: Sequence[Any], body: Callable[..., Any]) -> list[Any]:
    """Run `carried = body(position, *carried)` once, and again while a step fits. Returns the next of both."""
    before, inside, after = b.block, b.append_basic_block(), b.append_basic_block()
    last = b.sub(end, INT64(width))
    b.branch(inside)
    b.position_at_end(inside)
    phis = [b.phi(value.type) for value in (start, *carried)]
    following = [b.add(phis[0], INT64(width)), *(body(*phis) or ())]
    for phi, first, later in zip(phis, (start, *carried), following, strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, b.block)
    b.cbranch(b.icmp_signed("<=", following[0], last), inside, after)
    b.position_at_end(after)
    return following


def changed_if(b: Any, condition: Any, values: Sequence[Any], change: Callable[[], Sequence[Any]]) -> list[Any]:
    """What `change` gives if the condition holds, and otherwise the values as they are."""
    before = b.block
    with b.if_then(condition):
        changed, inside = change(), b.block
    phis = [b.phi(value.type) for value in values]
    for phi, skipped, ran in zip(phis, values, changed, strict=True):
        phi.add_incoming(skipped, before)
        phi.add_incoming(ran, inside)
    return phis


def fits(b: Any, start: Any, end: Any, width: int) -> Any:
    """Whether there is room for a step of that width."""
    return b.icmp_signed("<=", b.add(start, INT64(width)), end)


def loop(b: Any, start: Any, end: Any, width: int, carried: Sequence[Any], body: Callable[..., Any]) -> list[Any]:
    """As `repeat`, but it may take no step."""
    return changed_if(
        b, fits(b, start, end, width), [start, *carried], lambda: repeat(b, start, end, width, carried, body)
    )
