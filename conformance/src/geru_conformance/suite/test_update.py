"""The update: its formula, shapes, layouts and types."""

import itertools

import numpy as np
from pytest import mark

import geru
from geru_conformance._arrays import LAYOUTS, Layout
from geru_conformance._rig import TYPES

R = np.array([[3, 4, 5], [6, 8, 10]])


@mark.clause("update")
@mark.required
@mark.parametrize("dtype", ["float32", "float64"])
@mark.parametrize("op", ["geru", "gerc", "ger"])
def test_contiguous_matrices(rig, op, dtype):
    for shape, alpha in itertools.product([(1, 1), (2, 3), (37, 53), (64, 512)], [1.0, -0.7]):
        rig.update(*rig.operands(shape, dtype), alpha, op=op)


@mark.clause("update")
@mark.parametrize("layout", ["row", "column", "stepped", "offset"])
def test_known_result_lands_in_the_callers_memory(rig, layout):
    A = rig.array(np.ones((2, 3)), layout=layout)
    rig.call(geru.geru, A, rig.array([1, 2]), rig.array([3, 4, 5]))
    assert (A.read() == 1 + R).all()


@mark.clause("update")
@mark.parametrize("layout", ["row", "column"])
@mark.parametrize("dtype", ["complex64", "complex128"])
def test_which_vector_is_conjugated(rig, dtype, layout):
    x, y = rig.array([1 + 2j, 3], dtype), rig.array([1j, 2, 1 - 1j], dtype)
    for op, expected in [
        (geru.geru, [[-1 - 2j, -4 + 2j, -1 + 3j], [-3, 6j, 3 + 3j]]),
        (geru.gerc, [[1 + 2j, -4 + 2j, -3 - 1j], [3, 6j, -3 + 3j]]),
    ]:
        A = rig.array(np.zeros((2, 3)), dtype, layout)
        rig.call(op, A, x, y, 1j)
        assert (A.read() == expected).all()


@mark.clause("update")
@mark.parametrize("steps", list(itertools.product([1, 2, -1, -2], repeat=2)), ids=str)
@mark.parametrize("dtype", TYPES[2:])
def test_grid_of_the_reference_blas_tester(rig, dtype, steps):
    rig.only(rig.place.negative_strides or min(steps) > 0, "negative strides")
    sizes = [(0, 0), (1, 0), (0, 1), (2, 1), (0, 2), (4, 2), (1, 3), (5, 3), (2, 5), (8, 5), (4, 9), (14, 9)]
    is_complex = dtype.startswith("complex")
    ops, last = (["geru", "gerc"], 0.7 - 0.9j) if is_complex else (["ger"], 0.7)
    for shape, alpha, op in itertools.product(sizes, [0, 1, last], ops):
        x, y = (rig.random(size, dtype, Layout(steps=(step,))) for size, step in zip(shape, steps, strict=True))
        for vector in (x, y):
            vector.host[len(vector.host) // 2 :][:1] = 0
            vector.memory.push()
        rig.update(rig.random(shape, dtype, Layout(order=(-2, -1), padding=1)), x, y, alpha, op=op)


@mark.clause("out")
@mark.edges
@mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@mark.parametrize(
    "layouts", [("row", "row"), ("row", "column"), ("view", "view"), ("offset", "row"), ("column", "stepped")], ids=str
)
@mark.layouts
def test_out_is_written_and_a_is_only_read(rig, layouts, dtype):
    for shape in [(40, 520), (2, 67, 5)]:
        A, x, y = rig.operands(shape, dtype, layouts[0])
        rig.update(A, x, y, 0.5, beta=-2.0, out=rig.output(shape, dtype, layouts[1]))


@mark.clause("out")
@mark.layouts
def test_a_may_be_broadcast_when_it_is_only_read(rig):
    row, x, y = rig.random(36), rig.random(9), rig.random(36)
    rig.update(row.view(lambda v: np.broadcast_to(v, (9, 36))), x, y, out=rig.output((9, 36)))


@mark.clause("shapes")
@mark.edges
@mark.parametrize("dtype", ["float16", "float32", "complex128"])
@mark.parametrize("m", [0, 1, 2, 7, 33, 130])
@mark.layouts
def test_sizes_around_every_edge(rig, m, dtype):
    for n in (0, 1, 3, 8, 31, 127, 128, 129, 511, 1024, 1031):
        rig.update(*rig.operands((m, n), dtype), 0.5)


@mark.clause("shapes")
@mark.parametrize("shape", [(70_000, 3), (3, 70_001), (2, 300_000), (70_000, 2, 3)], ids=str)
@mark.slow
def test_any_axis_over_65535(rig, shape):
    rig.update(*rig.operands(shape), 0.5)


@mark.clause("batches")
@mark.edges
@mark.parametrize("matrix", [(8, 8), (5, 7), (12, 256)], ids=str)
@mark.parametrize(
    ("batch", "of_x", "of_y"),
    [
        ((5,), (5,), (5,)),
        ((5,), (), (1,)),
        ((0,), (0,), ()),
        ((2, 3), (2, 1), (3,)),
        ((2, 1, 3, 2), (1, 3, 1), (2, 1, 1, 2)),
        ((2, 2, 3, 2), (2, 1, 3, 1), (2, 1, 2)),
    ],
    ids=str,
)
@mark.layouts
def test_batch_axes_broadcast(rig, batch, of_x, of_y, matrix):
    rig.update(rig.random(batch + matrix), rig.random((*of_x, matrix[0])), rig.random((*of_y, matrix[1])), 0.5)


@mark.clause("layouts")
@mark.edges
@mark.parametrize("dtype", ["float16", "float32", "complex64", "complex128"])
@mark.parametrize("layout", LAYOUTS)
@mark.layouts
def test_layouts_of_the_matrix(rig, layout, dtype):
    for shape in [(24, 1024), (45, 533), (301, 6), (3, 16, 40)]:
        rig.update(*rig.operands(shape, dtype, layout), 0.5)


@mark.clause("layouts")
@mark.edges
@mark.parametrize("of_matrix", ["row", "column"])
@mark.parametrize("layout", ["offset", "stepped", "reversed", "broadcast"])
@mark.layouts
def test_layouts_of_the_vectors(rig, layout, of_matrix):
    def vector(size):
        if layout == "broadcast":
            return rig.random(1).view(lambda v: np.broadcast_to(v, size))
        return rig.random(size, layout=layout)

    for m, n in [(2, 3), (128, 256), (16, 8)]:
        rig.update(rig.random((m, n), layout=of_matrix), vector(m), vector(n))


@mark.clause("layouts")
@mark.edges
@mark.parametrize("offset", range(1, 8))
@mark.layouts
def test_every_offset_and_row_pitch(rig, offset):
    for padding, n in itertools.product([0, 1, 2, 4], [5, 16, 300, 1100]):
        rig.update(*rig.operands((19, n), "float16", Layout(padding=padding, offset=offset)))


@mark.clause("types")
@mark.parametrize("dtype", TYPES)
@mark.layouts
def test_each_type(rig, dtype):
    for layout, op in [("row", "geru"), ("column", "gerc")]:
        rig.update(*rig.operands((136, 264), dtype, layout), 0.3, op=op)


@mark.clause("types")
@mark.parametrize(
    ("of_a", "of_vector"),
    [(a, v) for a, v in itertools.permutations(TYPES, 2) if a.startswith("complex") or not v.startswith("complex")],
)
@mark.layouts
def test_vectors_of_another_type(rig, of_a, of_vector):
    rig.update(rig.random((20, 256), of_a), rig.random(20, of_vector), rig.random(256, of_vector), 0.3, op="gerc")
    rig.update(rig.random((9, 7), of_a), rig.random(9, of_a), rig.random(7, of_vector), 0.3)


@mark.clause("repeatability")
@mark.required
def test_the_same_call_gives_the_same_bits(rig):
    A, x, y = rig.operands((130, 1030))
    results = set()
    for _ in range(3):
        A.memory.push()
        rig.call(geru.geru, A, x, y, 0.3)
        results.add(A.read().tobytes())
    assert len(results) == 1
    assert results != {A.host.tobytes()}


@mark.clause("repeatability")
def test_calls_that_differ_in_one_thing_share_no_stale_plan(rig):
    def call(dtype="complex64", shape=(16, 16), layout="row", of_x="row", of_y=None, alpha=0.5, **rest):
        A, x, y = (
            rig.random(shape, dtype, layout),
            rig.random(shape[-2], dtype, of_x),
            rig.random(shape[-1], of_y or dtype),
        )
        rig.update(A, x, y, alpha, **rest)

    for change in [
        {"dtype": "float64"},
        {"shape": (16, 15)},
        {"shape": (1, 16, 16)},
        {"layout": "column"},
        {"layout": "offset"},
        {"layout": "padded"},
        {"of_x": "stepped"},
        {"of_x": "offset"},
        {"of_y": "float64"},
        {"alpha": 0.0},
        {"alpha": 2j},
        {"alpha": rig.random(())},
        {"beta": 0.0},
        {"op": "gerc"},
        {"out": rig.output((16, 16), "complex64")},
    ]:
        call()
        call(**change)


@mark.clause("plans")
@mark.parametrize(
    "case", [((70, 1040), "float32", "row"), ((37, 1033), "float16", "view"), ((9, 31, 7), "complex64", "row")], ids=str
)
@mark.parametrize("share", range(3))
def test_every_config_that_tuning_can_pick(rig, case, share):
    A, x, y = rig.operands(*case)
    for config in rig.share(rig.call(geru.plan, A, x, y).configs, share):
        rig.update(A, x, y, 0.5, via=rig.call(geru.plan, A, x, y, config=config))
