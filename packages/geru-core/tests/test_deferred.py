"""What `Deferred` does on any backend. The conformance suite has the arithmetic."""

import copy
import gc
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from pytest import mark

import geru
from geru._runtime.buffer import Buffer
from tests.ctrl_c import interrupted_everywhere
from tests.plugins import install, python

X, Y = np.array([1.0, 2.0]), np.array([3.0, 4.0, 5.0])
R = np.outer(X, Y)


@pytest.fixture(autouse=True)
def on_numpy(own_caches, monkeypatch):
    """It compiles nothing."""
    monkeypatch.setenv("GERU_BACKEND", "numpy")


@pytest.fixture
def torch(request, on_numpy, shared_kernels, monkeypatch):
    """The library. Calls go to the backend of that name, unless the test is marked `also_on_kernels`."""
    library, backend = pytest.importorskip("torch"), getattr(request, "param", "torch")
    if backend not in geru.backends():
        pytest.skip(f"needs the {backend} backend")
    monkeypatch.setenv("GERU_BACKEND", backend)
    return library


#: A kernel takes addresses, so torch itself notices nothing.
also_on_kernels = mark.parametrize("torch", ["torch", "numba"], indirect=True)


def pending(A, capacity=4):
    """It has one update pending, which adds `R`."""
    x, y = (X, Y) if isinstance(A, np.ndarray) else (A.new_tensor(X), A.new_tensor(Y))
    return geru.geru(geru.Deferred(A, capacity), x, y)


def test_a_with_block_flushes_on_an_exception():
    A = np.zeros((2, 3))
    D = pending(A)
    with pytest.raises(KeyError), D:
        raise KeyError
    assert (A == R).all()
    with D as again:
        geru.geru(again, X, Y)
    assert (A == 2 * R).all()


def test_dropping_it_flushes_at_once_even_after_each_kind_of_call():
    A = np.zeros((2, 3))
    gc.disable()
    try:
        D = pending(A)
        D[0], D[:, 1], D[1, 1], D @ Y, X @ D
        assert not A.any()
        del D
        assert (A == R).all()
    finally:
        gc.enable()


def test_dropping_it_flushes_under_a_backend_for_other_arrays(torch):
    """The collector may run anywhere, and nobody could catch the error."""
    A = np.zeros((2, 3))
    with geru.use("numpy"):
        D = pending(A)
    with geru.use("torch"):
        del D
    assert (A == R).all()


def test_the_end_of_the_process_flushes(tmp_path):
    script = "import numpy as np, geru\nD = geru.Deferred(np.memmap('A', float, 'w+', shape=(2, 2)), 4)\n"
    done = python(tmp_path, "-c", script + "geru.geru(D, np.ones(2), np.ones(2))", GERU_BACKEND="numpy")
    assert (np.fromfile(tmp_path / "A").tolist(), done.stderr) == ([1, 1, 1, 1], "")


@mark.parametrize("convert", [np.asarray, np.array, np.from_dlpack, lambda D: np.add(D, 0)])
def test_converting_it_flushes(convert):
    A = np.zeros((2, 3))
    D = pending(A)
    assert (convert(D) == R).all()
    assert (A == R).all()


def test_only_a_copy_is_a_copy():
    A = np.zeros((2, 3))
    D = pending(A)
    assert np.shares_memory(np.asarray(D), A)
    assert not np.shares_memory(np.array(D), A)
    assert np.asarray(D, np.float32).dtype == np.float32


def test_converting_a_deferred_tensor_flushes(torch):
    for convert in (torch.from_dlpack, np.asarray):
        A = torch.zeros(2, 3)
        D = pending(A)
        assert convert(D).tolist() == A.tolist() == R.tolist()


@mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_it_cannot_be_copied(duplicate):
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        duplicate(pending(np.zeros((2, 3))))


BAD_MATRICES = {
    "read-only": (ValueError, "^A .*read-only", np.frombuffer(bytes(48)).reshape(2, 3)),
    "overlapping": (ValueError, "^A .*strides", np.lib.stride_tricks.as_strided(np.zeros(4), (2, 3), (8, 8))),
    "vector": (ValueError, "^A has shape", np.zeros(3)),
    "0-d": (ValueError, "^A has shape", np.zeros(())),
    "five batch axes": (ValueError, "5 batch axes", np.zeros((1,) * 7)),
    "integers": (TypeError, "^A has type int32", np.zeros((2, 3), np.int32)),
    "objects": (TypeError, "^A has type object", np.zeros((2, 3), object)),
    "masked": (TypeError, "^A is a masked array", np.ma.zeros((2, 3))),
    "list": (TypeError, "^A must be.*not list", [[0.0]]),
    "None": (TypeError, "^A must be", None),
}


@mark.parametrize("name", BAD_MATRICES)
def test_a_matrix_that_the_update_could_not_write(name):
    error, match, A = BAD_MATRICES[name]
    with pytest.raises(error, match=match):
        geru.Deferred(A)


def test_it_is_no_matrix_for_another():
    with pytest.raises(TypeError, match="Deferred"):
        geru.Deferred(pending(np.zeros((2, 3))))


@mark.parametrize(
    ("capacity", "error"),
    [(0, ValueError), (-1, ValueError), (65, ValueError), (4.0, TypeError), ("4", TypeError), (True, TypeError)],
)
def test_a_bad_capacity(capacity, error):
    with pytest.raises(error, match=r"^capacity .*from 1 to 64"):
        geru.Deferred(np.zeros((2, 3)), capacity)


@mark.parametrize(
    ("dtype", "buffer_dtype"),
    [(float, "int32"), (float, np.complex64), (complex, "float32"), (float, "nonsense"), (float, 4)],
)
def test_a_bad_buffer_dtype(dtype, buffer_dtype):
    with pytest.raises(TypeError, match=r"^buffer_dtype is .*must be one of"):
        geru.Deferred(np.zeros((2, 3), dtype), buffer_dtype=buffer_dtype)


def test_each_spelling_of_a_buffer_dtype(torch):
    """A third shows which type held it."""
    for given in ("float16", np.half, np.dtype("f2"), torch.half):
        D = geru.Deferred(torch.zeros(1, 1), np.int64(2), buffer_dtype=given)
        assert geru.geru(D, torch.tensor([1 / 3]), torch.ones(1))[0, 0] == float(np.float16(1 / 3))


@mark.parametrize("dtype", [float, complex])
def test_a_python_type_as_a_buffer_dtype(dtype):
    D = geru.Deferred(np.zeros((1, 1), dtype), 2, buffer_dtype=dtype)
    assert geru.geru(D, np.array([1 / 3]), np.ones(1))[0, 0] == 1 / 3


@mark.filterwarnings("ignore::PendingDeprecationWarning")
@mark.parametrize("kind", ["matrix", "memmap"])
def test_a_subclass_of_ndarray(tmp_path, kind):
    A = np.matrix(np.zeros((2, 3))) if kind == "matrix" else np.memmap(tmp_path / "A", float, "w+", shape=(2, 3))
    D = pending(A)
    assert [np.ravel(line).tolist() for line in (D[1], D[:, 0], D @ Y)] == [[6, 8, 10], [3, 6], [50, 100]]
    geru.geru(D, D[:, 0], D[0], 1 / 3)
    assert D.flush() is A
    assert (A == 2 * R).all()


def test_it_is_a_sequence_of_its_rows():
    D = pending(np.zeros((2, 3)))
    assert (len(D), D.ndim, [row.tolist() for row in D]) == (2, 2, R.tolist())
    assert repr(D) == "Deferred(shape=(2, 3), dtype=float64, capacity=4)"


KEYS = [
    True,
    np.s_[True, 1],
    (),
    np.s_[..., None],
    np.s_[::-1, 1, ::-1],
    np.s_[np.array(1), np.array(0)],
    np.s_[np.array(1)],
    np.s_[np.uint8(1), :, np.int8(-1)],
    np.s_[..., 1, :, :],
    np.s_[1, :, :, ...],
    np.s_[[1, 1], ...],
    np.s_[[[0], [1]]],
    np.s_[[], :],
    np.s_[(0, 1), :],
    np.s_[:, [1, 0]],
    [True, False],
    [[True, False], [False, False]],
    np.array([[True, False], [False, False]]),
    np.arange(12).reshape(2, 2, 3) % 5 == 0,
]


@mark.parametrize("key", KEYS, ids=lambda key: " ".join(repr(key).split())[:50])
def test_a_key_means_what_it_does_on_an_array(key):
    plain = np.arange(12.0).reshape(2, 2, 3)
    read, written = pending(plain.copy()), pending(plain.copy())
    plain += R
    np.testing.assert_array_equal(read[key], plain[key], strict=True)
    written[key] = plain[key] = -1.0
    np.testing.assert_array_equal([written[..., j] for j in range(3)], np.moveaxis(plain, -1, 0))
    np.testing.assert_array_equal(written.flush(), plain)


def test_assigning_its_own_parts():
    plain = np.arange(12.0).reshape(2, 2, 3)
    D = pending(plain.copy())
    plain += R
    for M in (D, plain):
        M[0] = M[1]
        M[1] *= 2
        geru.geru(M, X, Y)
        M[:, 0, 1] += 1
        geru.geru(M, X, Y)
        M[::-1] = M
    np.testing.assert_array_equal(D.flush(), plain)


@mark.parametrize("dtype", ["float16", "float32", "complex64"])
@mark.parametrize("v", [[1, 2, 3], np.arange(3), Y, Y * 1j, Y > 3, Y.astype("f2"), Y[::-1], Y[:, None]], ids=repr)
def test_a_product_promotes_as_on_an_array(v, dtype):
    plain = np.ones((2, 3), dtype)
    D, transposed = pending(plain.copy()), geru.geru(geru.Deferred(plain.T.copy(), 4), Y, X)
    plain += R
    np.testing.assert_array_equal(D @ v, plain @ v, strict=True)
    on_the_left = getattr(v, "T", v)
    np.testing.assert_array_equal(on_the_left @ transposed, on_the_left @ plain.T, strict=True)


def test_a_16_bit_product_is_that_of_the_value():
    """That of `A` alone would overflow."""
    D = geru.Deferred(np.full((2, 3), 30_000, np.float16), 4)
    geru.geru(D, X, Y, 0.0, beta=2**-10)
    assert (D @ np.ones(3, np.float16) == np.float16(90_000 / 2**10)).all()


def test_autocast_leaves_a_product_near_its_value(torch):
    D = pending(torch.ones(2, 3))
    with torch.autocast("cpu"):
        assert (D @ torch.ones(3)).tolist() == [15, 27]
        assert D[1].tolist() == [7, 9, 11]
        assert D.flush().tolist() == (1 + R).tolist()


@mark.parametrize(
    ("shape", "index", "error"),
    [((2, 3), 0, ValueError), *(((2, 2, 3), bad, TypeError) for bad in (0.0, [[0]], [True, False], "0", slice(1)))],
)
def test_a_bad_index_flushes_nothing(shape, index, error):
    A = np.zeros(shape)
    D = pending(A)
    with pytest.raises(error, match=r"^index "):
        D.flush(index)
    assert not A.any()


def test_as_another_operand_it_is_its_value_or_an_error():
    D, other = pending(np.zeros((2, 3))), np.zeros((2, 3))
    for call in [lambda: geru.geru(other, X, Y, out=D), lambda: geru.rank_k(np.zeros((2, 2)), D, D)]:
        with pytest.raises(TypeError, match="Deferred"):
            call()
    assert (D.flush() == R).all()


def test_a_plan_takes_it_or_says_why_not():
    A = np.zeros((2, 3))
    D = pending(A)
    for call in [lambda: geru.plan(A, X, Y)(D, X, Y), lambda: geru.plan(D, X, Y)]:
        with pytest.raises(TypeError, match="Deferred"):
            call()
    assert (D.flush() == R).all()


def recorded_calls(torch, D, recorded):
    x, y = torch.ones(2), torch.ones(3)
    return {
        "x": lambda: geru.geru(D, recorded(x), y),
        "alpha": lambda: geru.geru(D, x, y, recorded(torch.tensor(2.0))),
        "query": lambda: geru.step(D, x, y, query=recorded(y)),
        "bias": lambda: geru.geru(D, x, y, epilogue=geru.Epilogue().bias(recorded(y))),
        "values": lambda: D.__setitem__(0, recorded(y)),
        "v": lambda: D @ recorded(y),
        "v on the left": lambda: recorded(x) @ D,
    }


@mark.parametrize("name", ["x", "alpha", "query", "bias", "values", "v", "v on the left"])
def test_an_operand_that_autograd_records_is_refused_even_when_warm(torch, name):
    A = torch.zeros(2, 3)
    D = geru.Deferred(A, 4)
    call = recorded_calls(torch, D, lambda tensor: tensor.clone().requires_grad_())[name]
    recorded_calls(torch, D, lambda tensor: tensor)[name]()
    with torch.no_grad():
        call()
    D[...] = 0
    geru.geru(D, A.new_tensor(X), A.new_tensor(Y))
    with pytest.raises(TypeError, match="autograd"):
        call()
    assert not A.any()
    assert D.flush().tolist() == R.tolist()
    assert not A.requires_grad


def test_a_parameter_is_taken_only_under_no_grad(torch):
    A = torch.nn.Parameter(torch.zeros(2, 3))
    with pytest.raises(TypeError, match="autograd records A"):
        geru.Deferred(A)
    with torch.no_grad():
        D = pending(A)
    del D
    assert A.tolist() == R.tolist()
    assert A.is_leaf


def test_a_matrix_that_autograd_records_later_is_refused(torch):
    """The update of the plain matrix is refused too, and a read would silently have no gradient."""
    A = torch.nn.Parameter(torch.zeros(2, 3))
    with torch.no_grad():
        D = pending(A)
    with pytest.raises(TypeError, match="autograd"):
        geru.geru(D, torch.ones(2), torch.ones(3))


@also_on_kernels
@mark.parametrize("inside", list(itertools.product([False, True], repeat=3)), ids=str)
def test_inference_mode(torch, inside):
    """Each of making `D`, using it and dropping it is inside the mode or outside it."""
    is_made_inside, is_used_inside, is_dropped_inside = inside
    with torch.inference_mode(is_made_inside and is_used_inside):
        A = torch.zeros(2, 2, 3)
    with torch.inference_mode(is_made_inside):
        D = geru.Deferred(A, 4)
    with torch.inference_mode(is_used_inside):
        x, y = A.new_tensor(X), A.new_tensor(Y)
        D[1] = 0.0
        for count in range(1, 7):
            geru.geru(D, x, y)
            assert D[0, 1].tolist() == (count * R[1]).tolist()
            assert (D @ y).tolist() == [(count * R @ Y).tolist()] * 2
        D.flush([0])
    with torch.inference_mode(is_dropped_inside):
        del D
    assert A.tolist() == [(6 * R).tolist()] * 2


def test_an_inference_tensor_takes_no_update_outside_the_mode(torch):
    with torch.inference_mode():
        A = torch.zeros(2, 3)
        D = pending(A)
    for M in (A, D):
        with pytest.raises(ValueError, match="read-only"):
            geru.geru(M, torch.ones(2), torch.ones(3))
    assert D[1].tolist() == R[1].tolist()
    assert D.flush().tolist() == R.tolist()


@also_on_kernels
@mark.parametrize("write", ["flush", "fold", "assignment"])
def test_a_write_bumps_the_version_and_a_read_does_not(torch, write):
    A, weight = torch.zeros(2, 3), torch.ones(2, 3, requires_grad=True)
    D = pending(A, 2)
    loss = (weight * A).sum()
    D[0], D[:, 0], D @ torch.ones(3)
    loss.backward(retain_graph=True)
    if write == "assignment":
        D[...] = 1.0
    elif write == "fold":
        geru.geru(D, torch.ones(2), torch.ones(3))
    else:
        D.flush()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@also_on_kernels
def test_a_freed_storage_is_an_error_and_loses_no_update(torch):
    """As with FSDP, the storage later comes back at another address."""
    A, x, y = torch.zeros(2, 3), torch.tensor(X).float(), torch.tensor(Y).float()
    D = pending(A)
    calls = [lambda: D[0], lambda: D[:, 0], lambda: D @ y, lambda: geru.geru(D, x, y), D.flush]
    for call in calls:
        call()
    geru.geru(D, x, y)
    held = A.clone()
    A.untyped_storage().resize_(0)
    for call in [*calls, lambda: D[...], lambda: D[0, :2], lambda: D.__setitem__(..., 1.0)]:
        with pytest.raises(ValueError, match="storage"):
            call()
    A.untyped_storage().resize_(held.nbytes)
    A.copy_(held)
    assert D[1].tolist() == (3 * R[1]).tolist()
    assert D.flush().tolist() == (3 * R).tolist()


def value_by_columns(D):
    return np.stack([D[..., j] for j in range(D.shape[-1])], -1)


@mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # Python drops one that comes as a generator closes
@mark.parametrize("before", [0, 1, 2])
@mark.parametrize("action", ["update", "flush", "flush a slot", "assign a slot", "assign a row", "syr"])
def test_ctrl_c_leaves_a_call_wholly_done_or_not_at_all(action, before):
    v = np.ones(2)
    actions = {
        "update": lambda M: geru.geru(M, X, v, beta=2.0),
        "flush": lambda M: getattr(M, "flush", list)(),
        "flush a slot": lambda M: getattr(M, "flush", list)([1]),
        "assign a slot": lambda M: M.__setitem__(1, 7.0),
        "assign a row": lambda M: M.__setitem__((1, 0), 7.0),
        "syr": lambda M: geru.syr(M, X),
    }

    def prepared(M):
        for _ in range(before):
            geru.geru(M, v, X, beta=3.0)
        return M

    old, new = prepared(np.ones((2, 2, 2))), prepared(np.ones((2, 2, 2)))
    actions[action](new)
    warm, fresh = (prepared(geru.Deferred(np.ones((2, 2, 2)), 3)) for _ in range(2))
    actions[action](warm)
    made = [fresh]
    for _ in interrupted_everywhere(lambda: actions[action](made[0])):
        D = made.pop()
        value = value_by_columns(D)
        assert value.tolist() in (old.tolist(), new.tolist())
        for _ in range(3):
            geru.geru(D, v, v)
        assert (D.flush() == value + 3).all()
        made.append(prepared(geru.Deferred(np.ones((2, 2, 2)), 3)))


@pytest.fixture
def fail_a_fold(monkeypatch):
    """A function that makes the fold with that number fail, before it writes."""
    run, left = Buffer.run, [0]

    def run_or_fail(self, recipe, backend, operands, check_only=False):
        if recipe == "fold" and not check_only:
            left[0] -= 1
            if left[0] == 0:
                raise MemoryError
        run(self, recipe, backend, operands, check_only)

    monkeypatch.setattr(Buffer, "run", run_or_fail)
    return lambda number: left.__setitem__(0, number)


NEXT_CALLS = {
    "read": lambda D: D[0, 0],
    "product": lambda D: D @ Y,
    "update": lambda D: geru.geru(D, X, Y, 0.0),
    "flush": lambda D: D.flush([2]),
    "assignment": lambda D: D.__setitem__(0, 1 + 2 * R),
}


@mark.parametrize("then", NEXT_CALLS)
@mark.parametrize(("index", "number"), [(None, 1), ([0, 1], 1), ([0, 1], 2)], ids=str)
def test_a_flush_that_runs_out_of_memory_loses_nothing(fail_a_fold, index, number, then):
    D = geru.geru(pending(np.full((3, 2, 3), 2.0)), X, Y, 1.5, beta=0.5)
    fail_a_fold(number)
    with pytest.raises(MemoryError):
        D.flush(index)
    NEXT_CALLS[then](D)
    assert (value_by_columns(D) == 1 + 2 * R).all()
    assert (D.flush() == 1 + 2 * R).all()


def test_an_update_whose_fold_runs_out_of_memory_is_wholly_done_or_not_at_all(fail_a_fold):
    D = pending(np.zeros((2, 3)), 2)
    fail_a_fold(1)
    with pytest.raises(MemoryError):
        geru.geru(D, X, Y, beta=2.0)
    value = value_by_columns(D)
    assert value.tolist() in (R.tolist(), (3 * R).tolist())
    for _ in range(3):
        geru.geru(D, X, Y)
    assert (D.flush() == value + 3 * R).all()


PLAIN_BACKEND = """
from geru._numpy.backend import NumpyBackend
class Plain(NumpyBackend):
    priority, features = 99, NumpyBackend.features - {"deferred"}
"""
ON_A_PLAIN_BACKEND = """
import numpy as np, geru
A, v = np.zeros((1, 1)), np.ones(1)
D = geru.geru(geru.Deferred(A, 4), v, v)
with geru.use("plain"):
    print(D[0, 0], (D @ v)[0], A[0, 0])
    print(geru.geru(D, v, v) is D, A[0, 0])
geru.geru(D, v, v)
print(geru.geru(D, v, v, backend="plain") is D, A[0, 0])
geru.geru(D, v, v)
with geru.use("plain"):
    print(D.flush()[0, 0])
"""


def test_a_backend_without_the_feature(shared_kernels, tmp_path):
    install(tmp_path, "plain", PLAIN_BACKEND, plain="Plain")
    done = python(tmp_path, "-c", ON_A_PLAIN_BACKEND, GERU_BACKEND="")
    assert done.stdout.splitlines() == ["1.0 1.0 0.0", "True 2.0", "True 4.0", "5.0"], done.stderr


def test_a_webgpu_array_is_refused():
    geru_wgpu = pytest.importorskip("geru_wgpu")
    if reason := geru.backends()["wgpu"].reason:
        pytest.skip(reason)
    with pytest.raises(geru.Unsupported, match=r"no installed backend can defer updates of .*wgpu"):
        geru.Deferred(geru_wgpu.asarray(np.zeros((2, 3), np.float32)))


@mark.parametrize("dtype", ["float16", "float64"])
def test_memory_is_in_proportion_to_the_buffer(dtype):
    """The matrix is many times the size of the buffer. The blocks of a pass over it are of bounded size."""
    size, capacity = 2048, 4
    A, v = np.zeros((2, size, size), dtype), np.ones(size, dtype)
    of_buffer = 2 * capacity * 2 * size * 8

    def peak_of(work):
        work()
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def with_lines():
        D = geru.Deferred(A, capacity)
        for _ in range(capacity - 1):
            geru.geru(D, D[..., 0], D[:, 0])
        D[...] = 0.0

    def with_whole_passes():
        with geru.Deferred(A, capacity) as D:
            for _ in range(capacity + 1):
                geru.geru(D, v, v)
            D @ v, v @ D

    assert peak_of(with_lines) < 4 * of_buffer
    assert peak_of(with_whole_passes) < 4 * of_buffer + (4 << 20)
