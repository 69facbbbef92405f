"""Operands that share memory."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from pytest import mark

import geru

pytestmark = mark.clause("aliasing")


def test_a_known_result_with_aliased_vectors(rig):
    A = rig.array([[1, 2], [3, 4]])
    rig.call(geru.geru, A, A[:, 0], A[0])
    assert (A.read() == [[2, 4], [6, 10]]).all()


@mark.parametrize("layout", ["row", "column"])
def test_vectors_inside_the_target_are_read_first(rig, layout):
    A = rig.random((700, 700), layout=layout)
    rig.update(A, A[:, 0], A[0], 0.5)
    rig.update(A, A[-1], A.view(np.diagonal), 0.5)


def test_scalars_and_vectors_inside_out(rig):
    A, out = rig.random((3, 200, 400)), rig.random((3, 200, 400))
    rig.update(A, out[0, :, 0], out[:, 0], out[0, 0, :3], beta=out[:, 1, 1], out=out)


@mark.edges
@mark.parametrize("dtype", ["float32", "complex64"])
@mark.layouts
def test_interleaved_views_of_one_matrix(rig, dtype):
    A = rig.random((40, 40), dtype)
    for k in (0, 1, 2, 38):
        rig.update(A[k + 1 :, k + 1 :], A[k + 1 :, k], A[k, k + 1 :], -0.25)
    rig.update(A[:, ::2], A[:, 1], A[0, 1::2], out=A[:, 1::2])


@mark.layouts
def test_out_may_be_exactly_a(rig):
    A, x, y = rig.operands((33, 40))
    rig.update(A, x, y, beta=2.0, out=A)
    rig.update(A, x, y, beta=2.0, out=A[:])


@mark.parametrize("alpha", [0.0, 0.5])
def test_out_is_a_whatever_the_strides_of_its_axes_of_length_1(rig, alpha):
    v, x, y = rig.random(5), rig.random(5), rig.random(1)
    A, out = (v.view(lambda host, s=step: as_strided(host, (5, 1), (4, s))) for step in (4, 20))
    rig.update(A, x, y, alpha, out=out)


def test_the_same_layouts_may_alias_in_one_call_and_not_in_the_next(rig):
    A, B = rig.random((600, 600)), rig.random((600, 600))
    for vectors in (B, A, B):
        rig.update(A, vectors[0], vectors[4], 0.25)


def test_out_that_partly_overlaps_a_is_refused(rig):
    whole, v = rig.random((9, 8)), rig.random(8)
    rig.update(whole[:8], v, v, out=rig.output((8, 8)))
    for out in (whole[1:], whole[:8].view(np.transpose)):
        with rig.raises((ValueError, geru.Unsupported) if rig.refusals else ValueError, "out", whole):
            rig.call(geru.geru, whole[:8], v, v, out=out)


def test_a_target_that_overlaps_itself_is_refused(rig):
    memory, v = rig.random(16), rig.random(4)
    for strides in [(0, 4), (4, 4), (8, 4)]:
        target = memory.view(lambda host, s=strides: as_strided(host, (4, 4), s))
        with rig.raises(ValueError, "overlap itself", memory):
            rig.call(geru.geru, target, v, v)
        with rig.raises(ValueError, "overlap itself", memory):
            rig.call(geru.geru, rig.random((4, 4)), v, v, out=target)


def test_operands_of_an_epilogue(rig):
    A, x, y = rig.operands((400, 400))
    rig.update(A, x, y, steps=[("bias", A[0]), ("scale", A[:, :1]), ("residual", A[:])])
    sums = rig.random(400)
    rig.update(A, sums, y, 0.01, steps=[("bias", sums), ("reduce", "sum", sums)])


def test_full_size_operands_and_outputs_may_not_overlap(rig):
    A, x, y = rig.operands((8, 8))
    totals, e = rig.output(9), geru.Epilogue()
    rig.call(geru.plan, A, x, y, epilogue=e.relu())
    for epilogue in [
        e.residual(A.view(np.transpose).native),
        e.reduce("sum", A[0].native),
        e.reduce("sum", totals[:8].native).reduce("max", totals[1:].native),
    ]:
        with rig.raises(ValueError, "overlaps", A, totals):
            rig.call(geru.geru, A, x, y, epilogue=epilogue)
    with rig.raises(ValueError, "overlaps", A):
        rig.call(geru.geru, A, x, y, out=rig.output((8, 8)), epilogue=e.reduce("sum", A[0].native))


def test_operands_of_a_step(rig):
    S, v = rig.random((2, 300, 300)), rig.random((2, 300))
    rig.step(S, S[:, :, 0], S[:, 0], 0.01, decay=S[:, :1], probe=S[:, 1], query=S[:, -1])
    rig.step(S, v, v, 0.01, probe=v, query=v, out=v)
    with rig.raises((ValueError, geru.Unsupported) if rig.refusals else ValueError, "overlaps|cannot run", S):
        rig.call(geru.step, S, v, v, query=v, out=S[:, 0])
