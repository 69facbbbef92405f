"""Streams, CUDA graphs, devices, threads and processes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytest import mark

import geru
from geru_conformance._processes import in_a_new_process

pytestmark = mark.clause("streams")

R = np.array([[3, 4, 5], [6, 8, 10]])


def base_case(rig):
    return rig.array(np.zeros((2, 3))), rig.array([1, 2]), rig.array([3, 4, 5])


@mark.required
def test_a_graph_holds_the_call(rig):
    rig.needs("graphs")
    rig.call(geru.geru, *base_case(rig))
    A, x, y = base_case(rig)
    replay = rig.place.capture(lambda: rig.call(geru.geru, A, x, y))
    assert not A.read().any()
    for _ in range(3):
        replay()
    assert (A.read() == 3 * R).all()


@mark.parametrize("kind", ["device alpha", "aliased", "long reduction", "step"])
def test_a_graph_reads_its_operands_when_it_is_replayed(rig, kind):
    rig.needs("graphs")
    A, x, y = rig.operands((2, 8, 20_000 if kind == "long reduction" else 64))
    check, op, args, kwargs = rig.update, geru.geru, (A, x, y, rig.random(2)), {}
    if kind == "aliased":
        args = A, A[..., 0], A[:, 0], 0.1
    elif kind == "long reduction":
        kwargs = {"steps": [("reduce", "sum", rig.output((2, 8)))]}
    elif kind == "step":
        check, op = rig.step, geru.step
        kwargs = {"probe": y, "query": y, "index": rig.array([1, -1], "int32"), "out": rig.output((2, 8))}
    graphs = []

    def through_a_graph(*args, **kwargs):
        if not graphs:
            graphs.append(rig.place.capture(lambda: op(*args, **kwargs, backend=rig.backend)))
        graphs[0]()
        return args[0] if op is geru.geru else kwargs["out"]

    check(*args, **kwargs)
    for _ in range(3):
        x.host[...] = rig.generator.standard_normal(x.host.shape)
        x.memory.push()
        check(*args, **kwargs, via=through_a_graph)


def test_a_graph_of_many_calls(rig):
    """Core traces a call again once its shape has come often, and that may fall within a capture."""
    rig.needs("graphs")
    A, x = rig.array(np.zeros((3, 11))), rig.array(np.ones(3))
    y, column = rig.array(np.ones(11)), A.native[:, 0]

    def work(count):
        for _ in range(count):
            rig.call(geru.geru, A, x, y)
            rig.call(geru.geru, A, column, y, 0.0)

    work(1)
    rig.place.capture(lambda: work(200))()
    assert (rig.place.download(A.native) == 201).all()


@mark.slow
@mark.required
def test_a_cold_call_is_captured_or_says_to_warm_up(rig):
    rig.needs("graphs")
    script = """
try:
    replay = rig.place.capture(lambda: rig.call(geru.geru, A, x, y))
except geru.Error as error:
    print("warm" in str(error))
else:
    replay()
    print(A.read().tolist() == [[3, 4, 5], [6, 8, 10]])
"""
    assert in_a_new_process(rig, "", script) == "True"


@mark.required
def test_work_queues_on_the_current_stream_and_the_host_goes_on(rig):
    rig.needs("streams")
    A, x, y = base_case(rig)
    rig.call(geru.geru, A, x, y)
    A.native[...] = 0
    rig.place.stall()
    rig.place.synchronize()
    with rig.place.side_stream():
        rig.place.stall()
        A.native[...] = 1  # would wipe out an update that did not wait for it
        rig.call(geru.geru, A, x, y)
    rig.place.synchronize()
    assert (A.read() == 1 + R).all()


def chained_calls(rig, record):
    """`record(work)` gives what does that work again."""
    p, q = rig.generator.integers(-9, 9, (2, 64, 4096))
    P, Q, ones = rig.array(p), rig.array(q), rig.array(np.ones(64))
    rounds = 25

    def chain():
        for _ in range(rounds):
            rig.call(geru.geru, P, ones, Q.native[-1], 1.0)
            rig.call(geru.geru, Q, ones, P.native[-1], -1.0)

    chain()
    record(chain)()
    for _ in range(2 * rounds):
        p += q[-1]
        q -= p[-1]
    assert (P.read() == p).all()
    assert (Q.read() == q).all()


@mark.required
def test_each_call_sees_what_the_one_before_it_wrote(rig):
    """In a graph the launches follow so closely that a kernel which starts early, and does not wait, is caught."""
    rig.needs("graphs")
    chained_calls(rig, rig.place.capture)


@mark.clause("repeatability")
@mark.required
def test_queued_calls_keep_their_order(rig):
    rig.only(rig.place.kind != "cpu", "a GPU")
    chained_calls(rig, lambda work: work)


def test_no_warm_call_synchronises(rig):
    rig.only(rig.place.name == "torch-cuda", "torch's sync debug mode")
    A, x, y = rig.operands((2, 8, 16))
    alpha, index, totals = rig.random(2), rig.array([1, -1], "int64"), rig.output((2, 8))
    column = A[..., 0]
    calls = [
        lambda: rig.call(geru.geru, A, x, y, 0.5, beta=2.0),
        lambda: rig.call(geru.geru, A, column, y, alpha),
        lambda: rig.call(geru.geru, A, x, y, epilogue=geru.Epilogue().bias(1.0).reduce("mean", totals.native)),
        lambda: rig.call(geru.step, A, x, y, alpha, decay=0.5, probe=y, query=y, index=index),
    ]
    for call in calls:
        call()
        rig.place.torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            rig.place.torch.cuda.set_sync_debug_mode("default")


@mark.required
def test_a_device_that_is_not_current(rig):
    rig.only(rig.place.name == "torch-cuda", "torch on a GPU")
    torch = rig.place.torch
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    A, x, y = (array.native.to("cuda:1") for array in base_case(rig))
    rig.call(geru.geru, A, x, y)
    assert torch.cuda.current_device() == 0
    assert (A.cpu().numpy() == R).all()


@mark.clause("concurrency")
@mark.required
def test_many_threads_cold_and_warm(rig):
    cases = [(rig.array(np.zeros((11, n))), rig.array(np.ones(11)), rig.array(np.arange(n))) for n in [44, 45, 600] * 3]

    def work(operands):
        for _ in range(10):
            rig.call(geru.geru, *operands)

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(work, cases))
    with ThreadPoolExecutor(1) as pool:  # a thread whose very first call is warm
        list(pool.map(work, cases))
    for A, _, y in cases:
        assert (A.read() == 20 * y.host).all()


@mark.clause("concurrency")
@mark.slow
@mark.required
def test_fork_after_listing_the_backends(rig):
    before = "geru.backends()\nif os.fork(): raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))"
    assert in_a_new_process(rig, before, "rig.call(geru.geru, A, x, y); print(A.read().sum())") == "36.0"


@mark.clause("errors")
@mark.slow
@mark.required
def test_errors_do_not_rest_on_assert(rig):
    script = "try: rig.call(geru.geru, A, y, x)\nexcept ValueError: print(A.read().sum())"
    assert in_a_new_process(rig, "", script, "-O") == "0.0"
