"""The recurrent step."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
from pytest import mark

import geru
from geru_conformance._arrays import Layout
from geru_conformance._lazy import Lazy
from geru_conformance._rig import TYPES

pytestmark = mark.clause("step")


def everything(rig, shape, dtype="float32"):
    """All but the state, for a call of this shape."""
    *batch, m, n = shape
    sizes = {"x": (*batch, m), "alpha": batch, "decay": (*batch, 1, 1)}
    vectors = {name: rig.random((*batch, n), dtype) for name in ("y", "probe", "query")}
    scalars = "complex64" if dtype.startswith("complex") else "float32"
    return vectors | {name: rig.random(size, dtype if name == "x" else scalars) for name, size in sizes.items()}


def test_known_result(rig):
    S, k = rig.array([[1, 2], [3, 4]]), rig.array([1, 1])
    o = rig.call(
        geru.step, S, rig.array([10, 20]), k, 2.0, decay=0.5, probe=rig.array([2, 0]), query=rig.array([1, -2])
    )
    assert S.read().tolist() == [[18.5, 19], [35.5, 36]]
    assert rig.place.download(o).tolist() == [-19.5, -36.5]


@mark.parametrize("parts", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_part_is_optional(rig, parts):
    arguments = everything(rig, (3, 16, 32))
    absent = {name: None for name, present in zip(("decay", "probe", "query"), parts, strict=True) if not present}
    rig.step(rig.random((3, 16, 32)), **arguments | absent)


@mark.edges
@mark.parametrize("layout", ["row", "column", "view"])
@mark.parametrize(
    "matrix",
    [(1, 1), (0, 4), (4, 0), (5, 3), (64, 64), (40, 200), (12, 1024), (9, 1025), (8, 2600), (3, 8301)],
    ids=str,
)
def test_sizes_and_layouts(rig, matrix, layout):
    rig.step(rig.random((2, *matrix), layout=layout), **everything(rig, (2, *matrix)))


@mark.parametrize("layout", ["row", "column"])
@mark.parametrize(
    ("dtype", "of_vectors"), [*((t, t) for t in TYPES), ("float32", "bfloat16"), ("complex64", "float32")]
)
def test_types(rig, dtype, of_vectors, layout):
    for shape in [(2, 24, 128), (8, 1000)]:
        rig.step(rig.random(shape, dtype, layout), **everything(rig, shape, of_vectors))


@mark.parametrize("layout", ["row", "column"])
@mark.parametrize("matrix", [(192, 96), (24, 192), (8, 24), (8, 768)], ids=str)
def test_16_bit_rows_of_three_times_a_power_of_two(rig, matrix, layout):
    rig.step(rig.random((3, *matrix), "bfloat16", layout), **everything(rig, (3, *matrix), "bfloat16"))


@mark.parametrize("layout", ["row", "column", "reversed"])
def test_each_kind_of_decay_and_out(rig, layout):
    for decay in [0.5, rig.random(()), rig.random((2, 24, 1)), rig.random((1, 40))]:
        arguments = everything(rig, (2, 24, 40)) | {"decay": decay, "out": rig.output((2, 24), layout="stepped")}
        rig.step(rig.random((2, 24, 40), layout=layout), **arguments)


@mark.parametrize("layout", ["row", "column"])
@mark.slow
def test_rows_over_65535(rig, layout):
    shape = (2, 3, 70_001)
    rig.step(rig.random(shape, layout=layout), **everything(rig, shape))
    # At this length the error bound is wide enough to hide a lost chunk. Sums of ones are exact.
    S, ones = rig.array(np.ones(shape), layout=layout), rig.array(np.ones(shape[-1]))
    o = rig.call(geru.step, S, rig.array([70_002] * 3), ones, probe=ones, query=ones)
    assert (S.read() == 2).all()
    assert (rig.place.download(o) == 140_002).all()


@mark.clause("errors")
@mark.parametrize("op", ["step", "scan"])
@mark.parametrize("batch", [(1, 8), (3, 1), (3, 8)], ids=str)
def test_a_decay_that_has_the_batch_shape_and_fits_the_matrix_is_ambiguous(rig, batch, op):
    S, x, y = rig.operands((*batch, 3, 8))
    decay, x = rig.random(batch), x if op == "step" else rig.random((2, *batch, 3))
    for ambiguous in (decay, Lazy(decay).exp()):
        with rig.raises(ValueError, r"decay\[\.\.\., None, None\].*decay\[None, None\]", S):
            rig.call(getattr(geru, op), S, x, y, decay=ambiguous)
    for meant in (decay[..., None, None], decay[None, None]):
        rig.step(S, x, y, decay=meant, op=op)


def test_grouped_heads(rig):
    shared = everything(rig, (2, 3, 1, 16, 32))
    rig.step(rig.random((2, 3, 4, 16, 32)), **shared | {"x": rig.random((2, 3, 4, 16))})


def test_zeros_drop_their_terms(rig):
    arguments, nans = everything(rig, (2, 4, 8)), np.full((2, 4, 8), np.nan)
    for decay in (0.0, rig.array(np.zeros((2, 1, 1)))):
        rig.step(rig.array(nans), **arguments | {"decay": decay})
    rig.step(rig.random((2, 4, 8)), **arguments | {"alpha": 0.0, "probe": rig.array(nans[:, 0])})


@mark.slow
def test_a_thousand_steps_each_against_the_stored_state(rig):
    S = rig.random((2, 8, 16), "float16")
    for _ in range(1000):
        key = rig.generator.standard_normal((2, 16))
        key = rig.array(key / np.linalg.norm(key, axis=-1, keepdims=True))
        rig.step(S, rig.random((2, 8)), key, 0.8, decay=0.97, probe=key, query=rig.random((2, 16)))


@mark.parametrize("share", range(3))
@mark.parametrize("layout", ["row", "column"])
@mark.parametrize("n", [128, 1024])
def test_every_config_of_a_step(rig, n, layout, share):
    S, arguments = rig.random((2, 128, n), "float16", layout), everything(rig, (2, 128, n))
    for config in rig.share(rig.call(geru.plan, S, op=geru.step, **arguments).configs, share):
        S = rig.random((2, 128, n), "float16", layout)
        small = arguments | {"alpha": rig.array([0.01, -0.02])}
        rig.step(S, **small, via=rig.call(geru.plan, S, op=geru.step, config=config, **arguments))


@mark.clause("index")
@mark.edges
@mark.parametrize("dtype", ["int32", "int64"])
@mark.parametrize("layout", ["row", "column", "view"])
def test_slots_and_padding(rig, layout, dtype):
    limits = np.iinfo(dtype)
    wraps = 2**32 + 1 if dtype == "int64" else -5
    for slots in ([1, -1], [4, 0, 5, limits.max, 2, limits.min, wraps], [-1, 7], []):
        arguments = everything(rig, (len(slots), 2, 12, 32))
        padding = [k for k, slot in enumerate(slots) if not 0 <= slot < 5]
        for name in ("x", "query", "decay"):
            arguments[name].host[padding] = np.nan
            arguments[name].memory.push()
        rig.step(rig.random((5, 2, 12, 32), layout=layout), **arguments, index=rig.array(slots, dtype, "stepped"))


@mark.clause("index")
@mark.parametrize("layout", ["row", "column"])
def test_padding_where_tiles_fit_exactly(rig, layout):
    for shape in [(3, 128, 128), (3, 128, 2048)]:
        rig.step(rig.random(shape, layout=layout), **everything(rig, shape), index=rig.array([2, -1, 0], "int32"))


@mark.clause("index")
@mark.edges
@mark.slow
def test_enough_entries_for_a_kernel_to_read_ahead(rig):
    slots = rig.generator.permutation(300) - 20  # some are padding, at either end
    S = rig.random((260, 120, 128), layout="column")
    rig.step(S, **everything(rig, (300, 120, 128)), index=rig.array(slots, "int32"))


@mark.clause("index")
@mark.parametrize("dtype", TYPES)
def test_known_slot_in_each_type(rig, dtype):
    S, v = rig.array(np.zeros((3, 2, 2)), dtype), rig.array([[1, 1]], dtype)
    rig.call(geru.step, S, v, v, index=rig.array([2], "int64"))
    assert S.read().astype(complex).sum((1, 2)).tolist() == [0, 0, 4]


@mark.clause("index")
@mark.slow
def test_padding_loses_no_update_of_another_thread(rig):
    S, ones = rig.array(np.zeros((2, 64, 64))), rig.array(np.ones((1, 64)))
    padding, first = (rig.array([slot], "int64") for slot in (-1, 0))
    rig.call(geru.step, S, ones, ones, index=padding)
    rig.place.synchronize()
    rounds, done = 1000, threading.Event()

    def pad():
        with rig.place.side_stream() if "streams" in rig.place.capabilities else nullcontext():
            while not done.is_set():
                rig.call(geru.step, S, ones, ones, index=padding)

    with ThreadPoolExecutor(1) as pool:
        padder = pool.submit(pad)
        try:
            for _ in range(rounds):
                rig.call(geru.step, S, ones, ones, index=first)
        finally:
            done.set()
        padder.result()
    rig.place.synchronize()
    assert (S.read()[0] == rounds).all()


@mark.clause("index")
def test_other_pools(rig):
    index = rig.array([1, -1, 0], "int32")
    rig.step(rig.random((0, 4, 8)), **everything(rig, (3, 4, 8)), index=index)
    rig.step(rig.random((1, 4, 8)), **everything(rig, (3, 4, 8)), index=index)
    rig.step(rig.random((2, 4, 1500), "complex64"), **everything(rig, (3, 4, 1500)), index=index)
    rig.step(rig.random((4, 4, 8)), rig.random(4), rig.random(8), index=index)


@mark.clause("index")
@mark.slow
def test_over_65535_entries(rig):
    index = rig.array(rig.generator.permutation(70_000), "int32")
    rig.step(rig.random((69_000, 2, 4)), **everything(rig, (70_000, 2, 4)), index=index)


@mark.clause("index")
def test_a_repeated_slot_spoils_nothing_else(rig):
    rig.only(rig.place.kind != "cpu", "a device, whose slots the host does not read")
    S, x, y = rig.random((3, 4, 8)), rig.random((3, 4)), rig.random((3, 8))
    rig.call(geru.step, S, x, y, index=rig.array([0, 2, 0], "int64"))
    assert (S.read()[1] == S.host[1]).all()
    np.testing.assert_allclose(S.read()[2], geru.reference.geru(S.host[2], x.host[1], y.host[1]), atol=1e-5)


@mark.clause("batch-invariance")
@mark.parametrize("order", [(), (-2, -1)], ids=["row", "column"])
@mark.parametrize("matrix", [(32, 128), (40, 96), (7, 45), (4, 1100)], ids=str)
@mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_an_entry_has_the_same_bits_in_any_batch(rig, dtype, matrix, order):
    rig.needs_promise("batch-invariance")
    S = rig.random((9, *matrix), dtype, Layout(order))
    arguments = everything(rig, (9, *matrix), dtype if "16" in dtype else "float32")
    # A float32 result shows a change in the order of a sum, which rounding to 16 bits would mostly hide.
    arguments["x"] = rig.random((9, matrix[0]))
    o = rig.place.download(rig.call(geru.step, S, **arguments))
    # At another offset the entry stands as it would further on in a pool whose slots are not aligned.
    for cut, offset in [(slice(5, 6), 0), (slice(2, 5), 0), (slice(5, 6), 1)]:
        part = rig.array(S.host[cut], dtype, Layout(order, offset=offset))
        own = {name: rig.array(v.host[cut], v.host.dtype, Layout(offset=offset)) for name, v in arguments.items()}
        assert rig.place.download(rig.call(geru.step, part, **own)).tobytes() == o[cut].tobytes()
        assert part.read().tobytes() == S.read()[cut].tobytes()
