"""The standard's rules and default limits, and arrays that are larger than a binding."""

import itertools

import numpy as np
import pytest
from pytest import mark

import geru
import geru_wgpu
from geru_wgpu._backend import WgpuBackend
from geru_wgpu._kernel import _OTHER_ITERATIONS

TINY = {"max-storage-buffer-binding-size": 16384, "max-compute-workgroups-per-dimension": 8}

every_kernel = mark.parametrize("kernel", ["scalar", "flat", "tiled"])


@pytest.fixture
def rig(rig_on, monkeypatch):
    """Its bindings hold 16 KiB. wgpu allows writable ones to overlap, so that rule of the standard is checked here."""
    rig = rig_on("tiny", TINY)
    device = rig.place._gpu.device
    create_layout, create_group = device.create_bind_group_layout, device.create_bind_group

    def layout_that_remembers(entries):
        layout = create_layout(entries=entries)
        layout.writable = [entry["buffer"]["type"] == "storage" for entry in entries]
        return layout

    def checked_group(layout, entries):
        flags = getattr(layout, "writable", [True])
        for p, q in itertools.combinations(itertools.compress((e["resource"] for e in entries), flags), 2):
            is_apart = p["offset"] + p["size"] <= q["offset"] or q["offset"] + q["size"] <= p["offset"]
            assert p["buffer"] is not q["buffer"] or is_apart
        return create_group(layout=layout, entries=entries)

    monkeypatch.setattr(device, "create_bind_group_layout", layout_that_remembers)
    monkeypatch.setattr(device, "create_bind_group", checked_group)
    return rig


def update_by(kernel, rig, *operands):
    """Left to itself, a call this small would always take the scalar kernel."""
    config = {"family": "ger", "kernel": kernel, "threads": 128, "rows_per_thread": 1 if kernel == "scalar" else 2}
    rig.update(*operands, via=rig.call(geru.plan, *operands, config=config))


@every_kernel
@mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((3, 9, 5120), "float32", "reversed"),
        ((30, 1033), "float16", "view"),
        ((3, 900, 7), "float32", "row"),
        ((900, 16), "complex64", "column"),
    ],
    ids=str,
)
def test_an_update_larger_than_a_binding(rig, shape, dtype, layout, kernel):
    update_by(kernel, rig, *rig.operands(shape, dtype, layout), 0.5)


@every_kernel
def test_vectors_in_the_buffer_of_a_large_matrix(rig, kernel):
    A = rig.random((130, 130))
    update_by(kernel, rig, A[1:, 1:], A[1:, 0], A[1:, 0], -0.25)
    update_by(kernel, rig, A, A[:, 0], A[0], 1.0)


@mark.parametrize(("shape", "layout"), [((3, 20_000), "row"), ((16, 1500), "column")], ids=str)
def test_sums_of_rows_longer_than_a_binding(rig, shape, layout):
    rig.update(*rig.operands(shape, layout=layout), steps=[("reduce", "sum", rig.output(shape[0]))])


def test_a_pool_larger_than_a_binding(rig):
    S, x, y = rig.random((9, 48, 32)), rig.random((5, 48)), rig.random((5, 32))
    index = rig.array([8, -1, 0, 4, 3], "int32")
    for store in (None, rig.array([1, 2, 7, 9, 3], "int64")):
        rig.step(S, x, y, query=y, index=index, store=store)


def test_a_slot_is_outside_the_pool_if_its_upper_word_is_set(rig):
    S, x, y = rig.random((9, 48, 32)), rig.random((5, 48)), rig.random((5, 32))
    outside = [(1 << 32) + 1, -(1 << 32) + 2, -(1 << 63), (1 << 63) - 1]
    for index, store in [([*outside, 3], [4, 5, 6, 7, 8]), ([4, 5, 6, 7, 8], [*outside, 3])]:
        rig.step(S, x, y, query=y, index=rig.array(index, "int64"), store=rig.array(store, "int64"))


@mark.parametrize("layouts", [("row", "column"), ("column", "row")], ids=" and ".join)
def test_a_product_larger_than_a_binding(rig, layouts):
    shape = (2, 70, 136)
    rig.update(rig.random(shape), *rig.factors(shape, 20, "float32", layouts), 0.5, op="rank_k")


def test_a_scan_may_overwrite_its_first_state_in_a_pool_larger_than_a_binding(rig):
    """Each entry also writes to slots of other pieces, for which it starts again from that state."""
    S, x, y = rig.random((9, 48, 32)), rig.random((3, 3, 48)), rig.random((3, 3, 32))
    index, store = rig.array([0, -1, 8], "int32"), rig.array([[0, 2, 8], [7, 2, 1], [4, 2, -1]], "int32")
    rig.scan(S, x, y, query=y, index=index, store=store)


def test_packed_entries_whose_scratch_memory_is_larger_than_a_binding(rig):
    S, x, y = rig.random((5, 1, 1028)), rig.random((9, 1)), rig.random(1028)
    rig.scan(S, x, y, query=y, offsets=rig.array([1, 2, 4, 5, 6, 7], "int32"))


def test_what_a_device_cannot_do_is_refused_with_the_reason(rig):
    A, x, y = rig.operands((4, 8))
    many = geru.Epilogue()
    for _ in range(6):
        many = many.bias(rig.random(8).native)
    with rig.raises(geru.Unsupported, "needs 9 bindings.*allows 8", A):
        rig.call(geru.geru, A, x, y, epilogue=many)
    double = rig.place.view(rig.place.allocate(32), "float64", (4,), (8,), 0)
    with rig.raises(geru.Unsupported, "float64 needs.*shader-f64", A):
        rig.call(geru.geru, A, double, y)
    long_rows = rig.operands((2, 5000))
    with rig.raises(geru.Unsupported, "more than a binding of 16384 bytes", *long_rows):
        rig.call(geru.step, *long_rows)
    with rig.raises(geru.Unsupported, "more than a binding of 16384 bytes", A):
        rig.call(geru.scan, A, rig.random((5000, 4)), y)
    with pytest.raises(MemoryError, match="buffers hold up to"):
        rig.place.allocate(257 << 20)


def test_a_row_too_long_for_one_loop_of_the_driver(rig_on):
    rig = rig_on("standard")
    gpu, n = rig.place._gpu, 1 << 25
    y = np.resize(np.float32([1, 0, 0]), n)
    S, x, key = (geru_wgpu.asarray(a, device=gpu.device) for a in (np.ones((1, n), "float32"), np.float32([2]), y))
    geru.step(S, x, key)
    assert np.array_equal(np.asarray(S)[0], 1 + 2 * y)


def test_a_loop_that_the_driver_would_cut_short_is_refused(rig_on, monkeypatch):
    """Long rows are split, so only many gigabytes would reach Mesa's own limit."""
    rig = rig_on("impatient")
    monkeypatch.setattr(rig.place._gpu, "quirks", rig.place._gpu.quirks._replace(most_iterations=_OTHER_ITERATIONS + 2))
    S, x, y = rig.operands((2, 9000))
    with rig.raises(geru.Unsupported, f"ends a loop after {_OTHER_ITERATIONS + 2} iterations", S):
        rig.call(geru.step, S, x, y)
    with rig.raises(geru.Unsupported, "too many tokens", S):
        rig.call(geru.scan, S[:, :8], rig.random((3, 2)), y[:8])
    with rig.raises(geru.Unsupported, "k is too large", S):
        rig.call(geru.rank_k, S[:, :8], *rig.factors((2, 8), 48, "float32"))


def test_it_leaves_the_slots_of_an_engine_to_its_caller():
    assert "engine-slots" not in WgpuBackend().features
