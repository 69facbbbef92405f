"""Triton's kernels in its interpreter: `nox -s interpreter`. The suite runs in parts, so that workers can share it."""

import pytest

from tests.plugins import conforms, with_plugins

# Each program of a grid takes the interpreter milliseconds, so it gets the small cases.
PARTS = [
    ["deferred"],  # the longest goes first, or the other workers would idle at the end
    ["index"],
    ["step", "batch-invariance"],
    ["epilogue", "reduce"],
    ["update", "out", "batches", "types", "scalars", "precision", "zeros", "symmetric"],
    ["layouts"],
    ["lazy", "skip-and-gate", "store"],
    ["rank-k"],
    ["scan"],
]
TOO_LARGE = ["every_config", "blas", "20000", "8192", "2048", "9001", "reductions_of_each", "reductions_repeat"]
TOO_LARGE += ["layouts_of_the_matrix and not float16", "delta_rule and (128 or 200 or 1025)", "storing and 1025"]
TOO_LARGE += ["many_tiny", "every_depth and not (float16 or complex64)", "factors_inside and 32"]
TOO_LARGE += ["(counts_of_tokens or packed_sequences or shared_start and column) and (128 or 1025)", "many_tokens"]
TOO_LARGE += ["pattern_of_store", "(rejected_drafts or decay_in_the_middle) and float32", "suit_tensor_cores and view"]
TOO_LARGE += ["with_scattered_vectors", "a_few_long_rows and 17001"]
TOO_LARGE += ["deferred and 261", "each_capacity and 64", "fuller_buffer and complex64"]


def interpreted(folder, *options):
    options = ("--on=numpy", "--no-strict", *with_plugins(folder, "quick_interpreter", "sample"), *options)
    conforms(folder, "triton", *options, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("clauses", PARTS, ids=lambda clauses: clauses[0])
def test_the_suite(tmp_path, clauses):
    interpreted(tmp_path, "--quick", "-k", f"not ({' or '.join(TOO_LARGE)})", *(f"--clause={name}" for name in clauses))


def test_deferred_steps_and_drafts(tmp_path):
    few = ["known_result_with_drafts", "own_buffer_fills", "clears_its_own_line", "packed_drafts and small"]
    interpreted(tmp_path, "--quick", "-k", " or ".join(few), "--clause=deferred-steps", "--clause=drafts")


def test_a_short_fuzz(tmp_path):
    interpreted(tmp_path, "--fuzz=4", "--seed=0")
