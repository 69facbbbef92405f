"""How a driver uses the freedom that WGSL gives it. Kernels do on the bits whatever it gets wrong."""

from typing import Any, NamedTuple

import numpy as np

from geru.plugin import uninterrupted
from geru_wgpu._templates import render

#: The name of the feature for subgroups, in wgpu and in the standard.
SUBGROUPS = {"subgroup", "subgroups"}
#: The probe runs a loop of this length, to see whether the driver ends it early.
_ITERATIONS = 1 << 16
#: The most that the standard lets a subgroup have.
_SUBGROUP_THREADS = 128
#: Ties in both directions, values just past them, subnormal numbers, and what overflows.
_SINGLES = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-23, -1 - 3 * 2**-11, 2**-24, 3 * 2**-25, 2**-25, -(2**-20)]
_SINGLES += [65519, 65520, -1e30, np.inf, np.nan, 0]


class Quirks(NamedTuple):
    fuses_fma: bool
    keeps_subnormals: bool
    #: Whether `pack2x16float` and `unpack2x16float` follow IEEE rules.
    converts_float16: bool
    #: After how many iterations it silently ends a kernel's loops, if it does.
    most_iterations: int | None
    has_int64: bool
    #: How many neighbouring threads can exchange values with no shared memory, or 0.
    subgroup_threads: int


def quirks_of(device: Any) -> Quirks:
    singles = np.array(_SINGLES, np.float32)
    with np.errstate(over="ignore"):
        halves = singles.astype(np.float16)
    fields = [("factor", "f4"), ("addend", "f4"), ("subnormal", "f4"), ("iterations", "u4")]
    layout = np.dtype([*fields, ("singles", "f4", len(singles)), ("halves", "f2", len(halves)), ("padding", "u4")])
    trial = np.array((1 + 2**-12, -1 - 2**-11, 2.0**-130, _ITERATIONS, singles, halves, 0), layout)
    found = np.frombuffer(_run(device, render("probe", pairs=len(singles) // 2), trial.tobytes()), layout)[0]
    return Quirks(
        fuses_fma=bool(found["addend"] == 2**-24),
        keeps_subnormals=bool(found["subnormal"] > trial["subnormal"]),
        converts_float16=all(np.array_equal(found[name], halves, equal_nan=True) for name in ("singles", "halves")),
        most_iterations=None if found["iterations"] == _ITERATIONS else int(found["iterations"]),
        has_int64="shader-int64" in device.features,
        subgroup_threads=_subgroup_threads(device),
    )


def _subgroup_threads(device: Any) -> int:
    if not SUBGROUPS & device.features:
        return 0
    sizes = _run(device, render("subgroup_probe", threads=_SUBGROUP_THREADS), bytes(4 * _SUBGROUP_THREADS))
    return int(np.frombuffer(sizes, np.uint32).min())


@uninterrupted
def _run(device: Any, code: str, data: bytes) -> Any:
    buffer = device.create_buffer_with_data(data=data, usage="STORAGE|COPY_SRC")
    module = device.create_shader_module(code=code)
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module, "entry_point": "main"})
    entries = [{"binding": 0, "resource": buffer}]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, group)
    compute.dispatch_workgroups(1)
    compute.end()
    device.queue.submit([encoder.finish()])
    return device.queue.read_buffer(buffer)
