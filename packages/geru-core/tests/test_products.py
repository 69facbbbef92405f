"""How core schedules `rank_k`."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import geru
from geru._kernels.rank_k import PART_BYTES
from geru.toolkit import DeviceInfo
from tests.kernels import TYPES, array, launches, schedule_of

CARDS = [
    DeviceInfo(processors=132, shared_bytes=228 << 10, mma_types=frozenset(TYPES[:4]), mma_rows=rows)
    for rows in (16, 64)
] + [DeviceInfo()]


def operands(*shape, k, dtype="float32"):
    return array(*shape, dtype=dtype), array(shape[-2], k, dtype=dtype), array(shape[-1], k, dtype=dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_config_covers_the_matrix_with_whole_warps(dtype):
    shapes = [(1000, 1024), (999, 1001), (50_000, 5), (5, 50_000), (700, 9, 24), (1, 1)]
    for device, shape, k in itertools.product(CARDS, shapes, (2, 9, 32, 64, 128, 300)):
        schedule = schedule_of(geru.rank_k, *operands(*shape, k=k, dtype=dtype), device=device)
        for config in schedule.configs:
            ((spec, args, _),), _ = schedule.launches(config)
            check_cover(spec, args, shape, k)


def check_cover(spec, args, shape, k):
    (_, _, _, iterations, tiles, _, _), ((column_tiles, _, _), (row_blocks, _, _), *_) = args.bounds, args.divisors
    width, height = spec.tile.n, spec.tile.m
    assert spec.threads % 32 == 0
    assert min(width, height) >= 16
    assert width * height >= 8 * spec.threads, "each warp needs 16×16 results"
    assert (column_tiles, row_blocks) == (math.ceil(shape[-1] / width), math.ceil(shape[-2] / (height * tiles)))
    assert iterations == math.ceil(k / spec.tile_k)
    assert (iterations > 1) == spec.looped
    assert tiles == 1 or spec.streamed


def test_every_mix_of_types_has_a_config():
    for device, (matrix, x, y), k in itertools.product(CARDS, itertools.product(TYPES, repeat=3), (2, 40)):
        if "complex" in matrix or "complex" not in x + y:
            arrays = array(64, 96, dtype=matrix), array(64, k, dtype=x), array(96, k, dtype=y)
            ((spec, args, _),) = launches(geru.rank_k, *arrays, device=device)
            check_cover(spec, args, (64, 96), k)


@pytest.mark.parametrize("k", [0, 1])
def test_below_two_the_kernels_of_the_update_serve(k):
    (ours,), (plain,) = (
        launches(geru.rank_k, *operands(512, 512, k=k)),
        launches(geru.geru, array(512, 512), *array(2, 512)),
    )
    assert ours.spec.family == "ger"
    assert k == 0 or (replace(ours.spec, program=plain.spec.program), ours.args) == plain[:2]


def test_long_blocks_leave_no_wave_nearly_empty():
    for m, n in np.random.default_rng(0).integers(500, 2000, (50, 2)) * 8:
        ((spec, args, _),) = launches(geru.rank_k, *operands(m, n, k=128, dtype="bfloat16"), device=CARDS[0])
        waves = args.blocks / (132 * spec.min_blocks_per_sm)
        assert waves / math.ceil(waves) > 0.85


def test_a_shrinking_matrix_needs_few_kernels():
    A, specs = array(4096, 4096, dtype="float64"), set()
    for end in range(32, 4096, 32):
        views = A[end:, end:], A[end:, end - 32 : end], A[end - 32 : end, end:].T
        specs |= {spec for spec, _, _ in launches(geru.rank_k, *views, device=CARDS[0])}
    assert len(specs) == 1


def test_summing_a_product_takes_a_bounded_workspace():
    rest = {"epilogue": geru.Epilogue().reduce("sum", array(3, 9000))}
    schedule = schedule_of(geru.rank_k, *operands(3, 9000, 8192, k=8), **rest)
    _, workspace = schedule.launches(schedule.configs[0])
    assert PART_BYTES // 4 < workspace < 1.1 * PART_BYTES
