"""The `torch` backend makes few operations, and none that would wait for a device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import geru
from geru._runtime.dispatch import forget_calls
from geru_torch import _fused, _operations


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.written = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view and "view" not in operation.__name__:
            self.names.append(operation.__name__.partition(".")[0])
            self.written.append(result.untyped_storage() if operation._schema.is_mutable else None)
        return result


@pytest.fixture
def recorder(monkeypatch):
    """For each operation of the backend's launches it has the name, and the storage that is overwritten or None."""
    recorder, perform = Recorder(), _operations.perform

    def recording(launch, *arguments):
        def run(*values):
            with recorder:
                launch(*values)

        perform(run, *arguments)

    monkeypatch.setattr(_operations, "perform", recording)
    forget_calls()
    with geru.use("torch"):
        yield recorder
    forget_calls()


@pytest.fixture
def launched(recorder):
    return recorder.names


def meta(*shape):
    """Reading a value of such a tensor raises."""
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("op", "shapes", "beta", "expected"),
    [
        (geru.geru, [(9000, 9000), (9000,), (9000,)], 1.0, "addcmul"),
        (geru.geru, [(9000, 9000), (9000,), (9000,)], 0.5, "addr"),
        (geru.rank_k, [(9000, 9000), (9000, 80), (9000, 80)], 0.5, "addmm"),
        (geru.rank_k, [(3, 9000, 9000), (3, 9000, 80), (9000, 80)], 0.5, "baddbmm"),
    ],
)
def test_an_update_of_any_size_is_one_operation(launched, op, shapes, beta, expected):
    op(*(meta(*shape) for shape in shapes), 0.3, beta=beta)
    assert launched == [expected]


@pytest.mark.parametrize(("m", "n"), [(1, 9), (9, 1)])
@pytest.mark.parametrize("beta", [1.0, 0.0])
def test_a_single_row_or_column_never_goes_to_addmm(launched, m, n, beta):
    geru.rank_k(meta(n, m).T, meta(m, 4), meta(n, 4), beta=beta)
    assert "mm" in launched
    assert "addmm" not in launched


def test_on_the_host_an_epilogue_works_in_the_matrix(launched):
    A, X = torch.zeros(400, 400), torch.ones(400, 8)
    geru.rank_k(A, X, X, 0.3, epilogue=geru.Epilogue().bias(torch.ones(400)).relu())
    assert launched == ["addmm", "add_", "relu_"]


def test_a_step_masks_its_zeros_and_multiplies_by_matmuls(launched):
    S, v = meta(4, 64, 64), meta(4, 64)
    geru.step(S, v, v, meta(4), decay=meta(4, 1, 1), probe=v, query=v)
    assert (launched.count("bmm"), launched.count("masked_fill_")) == (2, 2)
    assert len(launched) <= 13


@pytest.mark.parametrize("is_column_major", [False, True])
@pytest.mark.parametrize("op", [geru.syr2, geru.her2])
def test_rank_2_stays_symmetric_where_complex_products_are_fused(launched, monkeypatch, op, is_column_major):
    def fused(p, q):
        """As on a GPU, the products with the real part of `p` are not rounded before they are summed."""
        return (p.real * q.to(torch.complex128) + 1j * p.imag * q).to(p.dtype)

    table = _fused.table
    monkeypatch.setattr(_fused, "table", lambda *arguments: table(*arguments) | {"uniform_mul": fused})
    A, (x, y) = torch.zeros(9, 9, dtype=torch.complex64), torch.randn(2, 9, dtype=torch.complex64)
    op(A.T if is_column_major else A, x, y, 0.3 + 0.7j)
    assert "_to_copy" in launched
    assert A.equal(A.H if op is geru.her2 else A.T)


@pytest.mark.parametrize(
    "call",
    [
        lambda S, v: geru.step(S, v, v, decay=0.5, probe=v, query=v),
        lambda S, v: geru.step(S, v, v, v[0], decay=v[:, None]),
        lambda S, v: geru.geru(S, v, v, v[0], beta=v[0]),
        lambda S, v: geru.geru(S, v, v, epilogue=geru.Epilogue().gelu().reduce("sum", meta(2, 8))),
        lambda S, v: geru.syr2(S, v, v, beta=0.5),
        lambda S, v: geru.syr2(S, v, v, v[0], beta=0.5),
        lambda S, v: geru.rank_k(S, v[:, None], v[:, None], v[0], beta=0.5),
        lambda S, v: geru.scan(S, v.expand(3, 2, 8), v, decay=0.5, query=v),
        lambda S, v: geru.syr(S, v, beta=0.5, query=v),
    ],
)
def test_on_a_device_nothing_is_allocated_once_the_matrix_is_written(recorder, call):
    """A full card would stop the call half done."""
    S = meta(2, 8, 8)
    call(S, meta(8))
    assert None not in recorder.written[recorder.written.index(S.untyped_storage()) :]
