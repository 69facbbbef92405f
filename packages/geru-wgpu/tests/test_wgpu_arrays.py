"""The device array, its memory, and the gathering of calls."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from pytest import mark

import geru
from geru._api.cli import main
from geru_wgpu import Array, _memory, asarray, wrap
from tests.plugins import python

needs_driver = mark.usefixtures("driver")


def ones(*shapes):
    return [asarray(np.ones(shape, np.float32)) for shape in shapes]


@needs_driver
@mark.parametrize("dtype", ["int8", "float16", "int32", "complex128"])
def test_views_are_read_and_assigned_as_in_numpy(dtype):
    host = (np.arange(105).reshape(3, 5, 7) - 50).astype(dtype)
    array = asarray(host)
    for view in [
        lambda a: a,
        lambda a: a[1, 1:],
        lambda a: a[1].T,
        lambda a: a.mT[-1, ::-2, None, 1:],
        lambda a: a[..., 2:2],
        lambda a: a[2, 3, 4, ...],
    ]:
        np.testing.assert_array_equal(np.asarray(view(array)), view(host), strict=True)
    for a in (host, array):
        a[0, 1:, ::2] = 7
        a[1] = np.arange(7)
        a[2, 1:] = a[2, :-1]
    assert array.tolist() == host.tolist()


@needs_driver
def test_bad_input():
    (A,) = ones((4, 4))
    buffer, device = A.buffer, A.device
    other = device.adapter.request_device_sync()
    mapped = device.create_buffer(size=16, usage="STORAGE", mapped_at_creation=True)
    for error, words, action in [
        (TypeError, "asarray", Array),
        (TypeError, "cannot have type bool", lambda: asarray([True])),
        (TypeError, "cannot have type >f4", lambda: asarray(np.ones(2, ">f4"))),
        (TypeError, "masked", lambda: asarray(np.ma.ones(2))),
        (TypeError, "device must be", lambda: asarray([1.0], device="cuda")),
        (TypeError, "not list", lambda: A[[0, 1]]),
        (TypeError, "np.asarray", lambda: pickle.dumps(A)),
        (IndexError, "out of bounds", lambda: A[4]),
        (ValueError, "broadcast", lambda: A.__setitem__(0, [1, 2, 3])),
        (ValueError, "without a copy", lambda: np.asarray(A, copy=False)),
        (TypeError, "buffer must be", lambda: wrap(A, device, (4,), "f4")),
        (ValueError, "STORAGE", lambda: wrap(device.create_buffer(size=16, usage="UNIFORM"), device, (4,), "f4")),
        (ValueError, "is mapped", lambda: wrap(mapped, device, (4,), "f4")),
        (ValueError, "another device", lambda: wrap(buffer, other, (4,), "f4")),
        (ValueError, "bytes 0 to 68", lambda: wrap(buffer, device, (17,), "f4")),
        (ValueError, "bytes -4 to 4", lambda: wrap(buffer, device, (2,), "f4", strides=(-4,))),
        (ValueError, "whole float32", lambda: wrap(buffer, device, (2,), "f4", offset=2)),
        (ValueError, "a stride for each", lambda: wrap(buffer, device, (2, 2), "f4", strides=(4,))),
        (TypeError, "^x must be a geru_wgpu array, not list", lambda: geru.geru(A, [1.0] * 4, A[0])),
        (TypeError, "^alpha must be a number or a geru_wgpu array, not str", lambda: geru.geru(A, A[0], A[0], "1")),
        (ValueError, "^x is on wgpu", lambda: geru.geru(A, asarray(A[0], device=other), A[0])),
    ]:
        with pytest.raises(error, match=words):
            action()
    assert (np.asarray(A) == 1).all()


def test_a_buffer_of_ones_own_is_updated_in_place_and_overlaps_are_seen(rig_on):
    device = rig_on("standard").place._gpu.device
    buffer = device.create_buffer_with_data(data=np.float32([9, 1, 2, 3, 4]), usage="STORAGE|COPY_SRC")
    A = wrap(buffer, device, (2, 2), np.float32, offset=4)
    x, y = (wrap(buffer, device, (2,), np.float32, offset=4, strides=(stride,)) for stride in (8, 4))
    geru.geru(A, x, y)
    assert np.frombuffer(device.queue.read_buffer(buffer), np.float32).tolist() == [9, 2, 4, 6, 10]
    unreadable = device.create_buffer_with_data(data=np.float16([1, 2]), usage="STORAGE")
    assert wrap(unreadable, device, (2,), np.float16).tolist() == [1, 2]


@needs_driver
def test_calls_are_in_order_with_the_programs_own_use_of_a_buffer():
    A, x, y = ones((2, 2), 2, 2)
    queue, buffer = A.device.queue, x.buffer
    geru.geru(A, y, y)  # which is gathered
    geru.geru(A, x, y, beta=10.0)
    queue.write_buffer(buffer, 0, np.float32([100, 200]))
    geru.geru(A, x, y)
    buffer.destroy()
    assert A.tolist() == [[121, 121], [221, 221]]


@needs_driver
def test_calls_are_gathered_and_each_keeps_its_numbers(monkeypatch):
    A, x, y = ones((4, 8), 4, 8)
    geru.geru(A, x, y, 0.0)
    submits, submit = [], A.device.queue.submit
    monkeypatch.setattr(A.device.queue, "submit", lambda commands: submits.append(submit(commands)))
    for alpha in range(1000):
        geru.geru(A, x, y, alpha)
    assert 0 < len(submits) <= 4
    assert (np.asarray(A) == 1 + sum(range(1000))).all()


@needs_driver
def test_a_dropped_array_frees_its_buffer():
    A, x, y = ones((1100, 1024), 1100, 1024)
    view, buffer = A[:2], weakref.ref(A._memory.buffer)
    geru.geru(view, x[:2], y)
    heap, key = A._layout.gpu.heap, list(A._layout.gpu.heap.bound)[-1]
    bind_group = weakref.ref(heap.bound[key][0].bind_group)
    del A
    assert (np.asarray(view) == 2).all()
    del view
    gc.collect()
    assert (buffer(), bind_group()) == (None, None)


@needs_driver
def test_gathered_calls_keep_few_dropped_arrays_alive(monkeypatch):
    """Each step's output has 8 MiB, and nothing here submits the calls."""
    monkeypatch.setattr(_memory, "_MAX_DROPPED_BYTES", 10 << 20)
    S, x, y = ones((2 << 20, 1), 2 << 20, 1)
    buffers = [weakref.ref(geru.step(S, x, y, query=y)._memory.buffer) for _ in range(6)]
    assert sum(buffer() is not None for buffer in buffers) <= 2
    assert S[-1].tolist() == [7]


@needs_driver
def test_small_buffers_are_used_again_but_not_one_that_the_program_holds():
    S, x, y = ones((4, 8), 4, 8)
    kept = geru.step(S, x, y, query=y).buffer
    assert len({geru.step(S, x, y, query=y)._address for _ in range(20)}) == 1
    assert np.frombuffer(S.device.queue.read_buffer(kept), np.float32).tolist() == [16] * 4


@needs_driver
def test_the_command_lists_adapters_and_runs(capsys):
    assert main(["info"]) == main(["run", "40x64", "--backend=wgpu"]) == 0
    out, info = capsys.readouterr().out, ones(1)[0].device.adapter.info
    assert (
        f"on {info['device']} through {info['backend_type']}" + ", software only" * (info["adapter_type"] == "CPU")
        in out
    )
    assert "backend: wgpu" in out
    assert float(out.partition("reference: ")[2].split()[0]) < 1e-6


@mark.skipif("sys.platform != 'linux'", reason="only Vulkan's drivers can be hidden")
def test_with_no_driver_it_says_what_to_install(tmp_path):
    script = "import geru, geru_wgpu; print(geru.backends()['wgpu'].reason); geru_wgpu.asarray([1.0])"
    done = python(tmp_path, "-c", script, VK_DRIVER_FILES="none.json", VK_ICD_FILENAMES="none.json")
    assert "apt install mesa-vulkan-drivers" in done.stdout
    assert "BackendUnavailable: no WebGPU adapter" in done.stderr
