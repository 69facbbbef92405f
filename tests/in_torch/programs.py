"""Small programs for the differential test.

Each has a function that makes its arguments for call number `k`, with `new(*shape)` for a random tensor.
"""

import numpy as np
import torch
from torch.autograd import forward_ad

import geru
from geru_torch import decode

E, L = geru.Epilogue(), geru.lazy
PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments
        return function

    return register


def plain(new, k):
    return new(4 + k, 6), new(4 + k), new(6)


def square(new, k):
    return new(5 + k, 5 + k), new(5 + k), new(5 + k)


def with_an_offset(new, k):
    return new(9, 6)[2 + k : 5 + k], new(3), new(6)


def pool(new, k):
    index = torch.tensor([2, -1, k % 2], device=new().device)
    return new(3 + k, 4, 8, 6), new(3, 4, 8), new(3, 4, 6), index


@program(plain)
def an_input(A, x, y):
    return geru.geru(A, x, y)


@program(lambda new, k: (new(2, 5 + k, 8, 16), new(8), new(16)))
def a_layer_of_a_cache(P, v, k):
    geru.step(P[1], v, k)


@program(lambda new, k: (new(9, 6)[2 + k :], new(2), new(6)))
def a_view_of_an_input_with_an_offset(A, x, y):
    geru.geru(A[:2], x, y)


@program(lambda new, k: (new(3, 5, 5)[1 + k % 2, :4, :4], new(4), new(4)))
def several_views_of_an_input_with_an_offset(A, x, y):
    early = A[2:]
    geru.geru(A[1:], x[1:], y)
    geru.geru(A.T, y, x)
    A.mul_(2)
    geru.geru(early, y[2:], x)


@program(with_an_offset)
def a_clone_of_an_input_with_an_offset(A, x, y):
    return geru.geru(A.clone(), x, y)


@program(with_an_offset)
def an_input_whose_old_value_is_needed(A, x, y):
    old = A.clone()
    return geru.geru(A, x, y) @ old.T


@program(plain)
def a_clone_of_the_result(A, x, y):
    return geru.geru(A, x, y).clone()


@program(plain)
def a_clone_whose_source_changes_later(A, x, y):
    B = geru.geru(A.clone(), x, y)
    A.zero_()
    return B


@program(square)
def a_transposed_clone_into_its_source(A, x, y):
    geru.geru(A.T.clone(), x, y, out=A)


@program(square)
def cloned_operands_of_an_epilogue(A, x, y):
    totals = A[0].clone()
    geru.geru(A, x, y, epilogue=E.residual(A.T.clone()).reduce("sum", totals))
    return totals


@program(square)
def chained_calls_on_views(A, x, y):
    geru.geru(A.T, x, y)
    geru.geru(A[1:, ::2], x[1:], y[::2])
    A.mul_(2)
    return geru.geru(A, A[:, 0], A[1]).sum(0)


@program(square)
def a_factorisation(A, x, y):
    for k in range(2):
        geru.geru(A[k + 1 :, k + 1 :], A[k + 1 :, k], A[k, k + 1 :], -1.0)


@program(square)
def views_of_an_intermediate(A, x, y):
    B = (A * 2).T
    geru.geru(B[1:], x[1:], y)
    return B + 1


@program(lambda new, k: (A := new(6, 6), A[:, 2], A[1]))
def inputs_that_overlap(A, x, y):
    geru.geru(A, x, y)


@program(lambda new, k: (*plain(new, k), new(6, 4 + k).T))
def out_and_outputs_in_one_buffer(A, x, y, out):
    totals = A.new_zeros(2, A.shape[0])
    geru.geru(A, x, y, beta=0.0, out=out, epilogue=E.reduce("max", totals[1]).clamp(None, 0.5).reduce("sum", totals[0]))
    return totals


@program(pool)
def a_transposed_pool(S, x, y, index):
    return geru.step(S.mT, y, x, 0.5, decay=0.9, probe=x, query=x, index=index)


@program(pool)
def two_steps_into_one_result(S, x, y, index):
    o = x.new_zeros(2, *x.shape)
    for token in range(2):
        geru.step(S, x, y, query=y, index=index, out=o[token])
    return o


@program(lambda new, k: (*pool(new, k), [0.5, 2.0, -1.5][k]))
def lazy_values(S, x, y, index, number):
    key, gate = L(y).l2norm(), (x[..., 0] * L(x[0, :, 1]) - 1).softplus()
    decay, skip = (-gate).exp()[..., None, None], x - gate[..., None] * x + L(x[0, 0]).clamp(None, 1)[..., None, :]
    rest = {"probe": key, "query": key * number, "skip": skip, "gate": L(S[0, 0, :, 0]).silu(), "index": index}
    return geru.step(S, L(x) * 2, key, gate.sigmoid(), decay=decay, **rest)


@program(pool)
def storing_elsewhere_and_nowhere(S, x, y, index):
    geru.step(S, x, y, index=index, store=torch.where(index == 2, -1, 1 - index))
    geru.step(S, x, y, index=index, store=False)
    return geru.step(S, x, y, query=y, skip=1.0, gate=x, index=index, store=False)


@program(lambda new, k: (*pool(new, k), new(2 + k, 3, 4, 8)))
def scans(S, x, y, index, tokens):
    drafts = geru.scan(S, L(tokens) * x, y, 0.1, probe=y, query=y, index=index, store=False)
    return geru.scan(S, drafts[:, 0], y[0], query=y[1], index=index[::2], offsets=index.sort().values + 1)


@program(lambda new, k: (new(2 + k, 4, 8, 6), new(2 + k, 1, 4, 8), new(2 + k, 1, 2, 6), new(4)))
def decoding(S, v, k, weight):
    gates = {"g": v[..., 0], "beta": v[..., 1], "A_log": weight, "use_gate_in_kernel": True}
    o, _ = decode.gated_delta_rule_(k, k, v, **gates, initial_state=S.mT, use_qk_l2norm_in_kernel=True)
    A = -weight.exp()[:, None, None].expand(4, 8, 6)
    return decode.selective_state_update_(S, o[:, 0], v[:, 0], A, k[:, 0], k[:, 0], z=v[:, 0], dt_softplus=True)


@program(lambda new, k: tuple(torch.complex(t, t.flip(0)) for t in square(new, k)))
def complex_numbers_and_lazy_bits(A, x, y):
    geru.gerc(A, x, y.conj(), 0.5 - 2j)
    geru.geru(A.real, x.imag, y.real)
    geru.geru(A.conj()[1:], x[1:], y)


@program(lambda new, k: tuple(torch.complex(t, t.flip(0)) for t in square(new, k)))
def symmetric_updates(A, x, y):
    geru.syr(A, x, 0.5j)
    geru.syr2(A, A[:, 0], y, 0.25, beta=0.5j)
    geru.her2(A, x, geru.her(A, y, 0.125, query=x), 0.125j)
    return geru.her(A, y, beta=-2, out=torch.empty_like(A))


@program(lambda new, k: (new(2, 4 + k, 6), new(2, 4 + k, [3, 1, 5][k]), new([3, 1, 5][k], 6)))
def products_of_a_changing_rank(A, X, U):
    totals = A.new_zeros(A.shape[:-1])
    geru.rank_k(A, X, U.mT, 0.5)
    return geru.rank_k(A, X, U.mT, out=torch.empty_like(A), epilogue=E.relu().reduce("sum", totals)), totals


@program(lambda new, k: tuple(torch.complex(t, t.flip(0)) for t in square(new, k)))
def a_blocked_factorisation(A, x, y):
    geru.rank_k(A[2:, 2:], A[2:, :2], A[:2, 2:].mT, -1.0)
    geru.rank_k(A, A[:, :2], A[:2].mH, 1j, conjugate=True)


@program(square)
def factors_of_two_ranks(A, x, y):
    geru.rank_k(A, A[:, :2], A[:, :3])


for name, numbers in {
    "floats": [0.5, 0.0, 1.0],
    "ints": [2, -3, 1],
    "bools": [True, False, True],
    "numpy_scalars": [np.float32(0.5), np.float32(-2), np.float32(3)],
    "host_tensors": [torch.tensor(0.5), torch.tensor(-2.0), torch.tensor(3.0)],
    "host_integers": [torch.tensor(5), torch.tensor(-2), torch.tensor(0)],
}.items():
    PROGRAMS[name] = (
        lambda A, x, y, alpha: geru.geru(A, x, y, alpha, beta=alpha),
        lambda new, k, numbers=numbers: (*plain(new, 0), numbers[k]),
    )


@program(plain)
def a_size_as_a_number(A, x, y):
    geru.geru(A, x, y, A.shape[0], beta=1 / A.shape[0])


@program(plain)
def forward_mode(A, x, y):
    with forward_ad.dual_level():
        dual = geru.geru(forward_ad.make_dual(A.clone(), A * 2), forward_ad.make_dual(x, x.flip(0)), y)
        return tuple(forward_ad.unpack_dual(dual))


@program(plain)
def none_as_a_bias(A, x, y):
    geru.geru(A, x, y, epilogue=E.bias(None))


@program(plain)
def a_list_as_a_vector(A, x, y):
    geru.geru(A, x, [1.0] * 6)


@program(plain)
def a_wrong_shape(A, x, y):
    geru.geru(A, y[:2], y)


@program(plain)
def a_wrong_type(A, x, y):
    geru.geru(A, x.long(), y)


@program(square)
def out_overlaps_the_matrix(A, x, y):
    geru.geru(A.T, x, y, out=A)


@program(square)
def totals_inside_the_matrix(A, x, y):
    geru.geru(A, x, y, epilogue=E.reduce("sum", A[0]))
