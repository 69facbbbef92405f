"""How core schedules `rank_k`."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import geru
from geru._api.plan import Request
from geru._schedule.families import BAND_BYTES, schedule_of
from geru.toolkit import Target
from tests.variants import TYPES, array, launches

CARDS = [
    Target(processors=132, shared_bytes=228 << 10, tensor_types=frozenset(TYPES[:4]), tensor_rows=rows)
    for rows in (16, 64)
] + [Target()]


def operands(*shape, k, dtype="float32"):
    return array(*shape, dtype=dtype), array(shape[-2], k, dtype=dtype), array(shape[-1], k, dtype=dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_config_covers_the_matrix_with_whole_warps(dtype):
    shapes = [(1000, 1024), (999, 1001), (50_000, 5), (5, 50_000), (700, 9, 24), (1, 1)]
    for target, shape, k in itertools.product(CARDS, shapes, (2, 9, 32, 64, 128, 300)):
        schedule = schedule_of(Request(geru.rank_k, operands(*shape, k=k, dtype=dtype), {}).problem, target)
        for config in schedule.configs(shape):
            schedule.launch(shape, 1, config, lambda *launch, shape=shape, k=k: check_cover(*launch, shape, k))


def check_cover(v, geometry, shape, k):
    (_, _, _, chunks, tiles, _, _), ((abreast, _, _), (strips, _, _), *_) = geometry.bounds, geometry.divisors
    width, height = v.across * v.vector, v.down * v.unroll
    assert v.threads % 32 == 0
    assert min(width, height) >= 16
    assert width * height >= 8 * v.threads, "each warp needs 16×16 results"
    assert (abreast, strips) == (math.ceil(shape[-1] / width), math.ceil(shape[-2] / (height * tiles)))
    assert chunks == math.ceil(k / v.product.depth)
    assert (chunks > 1) == v.looped
    assert tiles == 1 or v.product.streamed


def test_every_mix_of_types_has_a_strip():
    for target, (matrix, x, y), k in itertools.product(CARDS, itertools.product(TYPES, repeat=3), (2, 40)):
        if "complex" in matrix or "complex" not in x + y:
            arrays = array(64, 96, dtype=matrix), array(64, k, dtype=x), array(96, k, dtype=y)
            ((v, geometry),) = launches(geru.rank_k, *arrays, target=target)
            check_cover(v, geometry, (64, 96), k)


@pytest.mark.parametrize("k", [0, 1])
def test_below_two_the_kernels_of_the_update_serve(k):
    (ours,), (plain,) = (
        launches(geru.rank_k, *operands(512, 512, k=k)),
        launches(geru.geru, array(512, 512), *array(2, 512)),
    )
    assert ours[0].walk == plain[0].walk
    assert k == 0 or (replace(ours[0], program=plain[0].program), ours[1]) == plain


def test_long_blocks_leave_no_wave_nearly_empty():
    for m, n in np.random.default_rng(0).integers(500, 2000, (50, 2)) * 8:
        ((v, geometry),) = launches(geru.rank_k, *operands(m, n, k=128, dtype="bfloat16"), target=CARDS[0])
        waves = geometry.blocks / (132 * v.resident_blocks)
        assert waves / math.ceil(waves) > 0.85


def test_a_shrinking_matrix_needs_few_kernels():
    A, variants = array(4096, 4096, dtype="float64"), set()
    for end in range(32, 4096, 32):
        views = A[end:, end:], A[end:, end - 32 : end], A[end - 32 : end, end:].T
        variants |= {variant for variant, _ in launches(geru.rank_k, *views, target=CARDS[0])}
    assert len(variants) == 1


def test_summing_a_product_takes_a_bounded_workspace():
    rest = {"epilogue": geru.Epilogue().reduce("sum", array(3, 9000))}
    problem = Request(geru.rank_k, operands(3, 9000, 8192, k=8), rest).problem
    _, workspace = schedule_of(problem, CARDS[0]).launch(problem.shape, 1, None, lambda *launch: None)
    assert BAND_BYTES // 4 < workspace < 1.1 * BAND_BYTES
