"""Arrays on a WebGPU device, which geru's calls send to the `wgpu` backend."""

from geru_wgpu._array import Array, asarray, wrap
from geru_wgpu._device import flush

__all__ = ["Array", "asarray", "flush", "wrap"]
