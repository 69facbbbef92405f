"""The rank-1 update in WGSL, on buffers of float32. The matrix is row-major, and must fit in one binding."""

import functools
import struct
from pathlib import Path

import wgpu


# rung: vectors
@functools.cache
def pipeline_on(device: wgpu.GPUDevice) -> wgpu.GPUComputePipeline:
    module = device.create_shader_module(code=Path(__file__).with_name("ladder.wgsl").read_text())
    return device.create_compute_pipeline(layout="auto", compute={"module": module, "entry_point": "update"})


def vectors(device: wgpu.GPUDevice, buffers: list[wgpu.GPUBuffer], m: int, n: int, alpha: float) -> None:
    """The buffers hold A, x and y."""
    if n % 4:
        raise ValueError("this rung needs rows of whole vectors")
    pipeline = pipeline_on(device)
    numbers = device.create_buffer_with_data(data=struct.pack("If", n // 4, alpha), usage="UNIFORM")
    entries = [{"binding": k, "resource": {"buffer": buffer}} for k, buffer in enumerate([*buffers, numbers])]

    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
    compute.dispatch_workgroups(-(-n // (4 * 256)), m)
    compute.end()
    device.queue.submit([encoder.finish()])


# rung: end
RUNGS = {"update": [vectors]}
