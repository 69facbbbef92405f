"""A warm call accepts, refuses and computes exactly as a cold one does, whatever calls came before."""

import numpy as np
from pytest import mark

import geru
from geru_conformance._lazy import Lazy
from geru_conformance._sequences import OPERATIONS, Sequence

pytestmark = mark.clause("repeatability")


@mark.parametrize("number", range(5))
@mark.parametrize("op", OPERATIONS)
def test_a_sequence_of_calls_on_views(rig, op, number):
    Sequence(rig, op, number).run(8)


@mark.clause("properties")
def test_fuzz_a_sequence(rig, seed):
    Sequence(rig, OPERATIONS[seed % len(OPERATIONS)], seed).run(16)


@mark.edges
@mark.parametrize("is_lazy", [False, True], ids=["plain", "lazy"])
def test_a_new_result_at_each_new_size(rig, is_lazy):
    S, v, k = rig.operands((4, 3, 8, 16))
    for entries, heads, m in [(4, 3, 6), (4, 3, 8), (4, 3, 2), (4, 2, 2), (2, 2, 2), (3, 3, 7)]:
        x, key = v[:entries, :heads, :m], k[:entries, :heads]
        rig.step(S[:entries, :heads, :m], Lazy(x) * 2 if is_lazy else x, key, query=key)


@mark.clause("errors")
def test_a_decay_that_becomes_ambiguous_at_a_new_size(rig):
    S, x, y = rig.operands((4, 4, 4, 4))
    decay = rig.array(np.full((4, 4), 0.5))
    for m in (2, 3):
        rig.step(S[..., :m, :], x[..., :m], y, decay=decay[:m])
    with rig.raises(ValueError, "ambiguous", S):
        rig.call(geru.step, S, x, y, decay=decay)
