import functools

import pytest

import geru
from geru_conformance._rig import Rig
from geru_wgpu import _device, _drivers
from geru_wgpu._place import WgpuPlace

#: The standard's defaults, for the limits that kernels come near.
DEFAULT_LIMITS = {
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16384,
}


@pytest.fixture
def driver():
    if reason := geru.backends()["wgpu"].reason:
        pytest.skip(reason)


@functools.cache
def _rig(name, limits):
    place = WgpuPlace()
    device = _drivers.adapters()[0].request_device_sync(label=name, required_limits=DEFAULT_LIMITS | dict(limits))
    place._gpu = _device.gpu_of(device)
    return Rig("wgpu", place, may_refuse=False)


@pytest.fixture
def rig_on(driver):
    """Gives the suite's rig on a device with no optional feature, and with the default limits or lower ones."""
    return lambda name, limits=(): _rig(name, tuple(dict(limits).items()))
