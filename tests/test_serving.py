"""The benchmark against the serving engines: geru's side, on small pools on the CPU."""

from functools import partial

import pytest

import geru
from asv_bench import engines_report
from asv_bench.suite import serving
from asv_bench.suite.pools import Pool, Work

small = partial(Work, dtype="float32", batch=2, device="cpu", key_heads=2, size=16, pool_bytes=0)
deferring = partial(serving.Deferring, backend="torch", capacity=serving.RING)


@pytest.mark.parametrize("work", [*map(small, ["Mamba-2", "KDA", "GLA"]), small("Gated DeltaNet", tokens=4)], ids=str)
def test_deferred_and_plain_calls_agree(work):
    with geru.use("torch"):
        for bind in (serving.plain, serving.with_no_index, deferring):
            assert serving.check(work, bind) < 2.0**-8  # the outputs are rounded to bfloat16


def test_a_contestant_that_loses_the_token_of_a_fold_is_caught():
    def forgetful(pool):
        stores, peeks = (partial(geru.step, **pool.arguments(pool.out), store=store) for store in (None, False))
        states = pool.by_key_head(pool.states)
        return lambda group, turn: (peeks if turn == serving.RING - 1 else stores)(states, index=pool.indices[group])

    with geru.use("torch"), pytest.raises(ValueError, match="the outputs are wrong"):
        serving.check(small("Gated DeltaNet"), forgetful)


@pytest.mark.parametrize("tokens", [1, 4])
def test_each_staggered_call_folds_an_equal_share(tokens):
    pool = Pool(small("Gated DeltaNet", batch=serving.RING, tokens=tokens))
    call = deferring(pool)
    call.stagger()
    for turn in range(3):
        before = pool.states.clone()
        call(0, turn)
        assert (pool.states != before).flatten(1).any(1).sum() == tokens


def test_an_engine_counts_in_its_best_form_and_on_like_work():
    deferred = {"cute, deferred": 1, "vLLM, deferred: together": 4, "vLLM, deferred: staggered": 3}
    case = {"seconds": deferred | {"geru": 1, "vLLM: packed": 5, "SGLang": 2}}
    assert engines_report.best_engine(case, defers=True) == "vLLM, deferred: staggered"
    assert engines_report.best_engine(case, defers=False) == "SGLang"
