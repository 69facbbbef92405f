"""A third party's arrays, on a kind of device that core does not know and that has no float64."""

from dataclasses import replace

import numpy as np

import geru
from geru._numpy.adapter import NumpyAdapter
from geru.plugin import Backend, Compiled, Device
from geru_conformance import Place


class Boxed(np.ndarray):
    pass


class BoxedAdapter(NumpyAdapter):
    array_type = Boxed

    def describe(self, array):
        return replace(super().describe(array), device=Device("box"))

    def has(self, device):
        return device.kind == "box"

    def scratch(self, operand, device):
        return super().scratch(operand, device).view(Boxed)


class BoxedBackend(Backend):
    api_version = 1
    libraries, devices = frozenset({"boxed"}), frozenset({"box"})

    def compile(self, problem, config):
        assert problem.arithmetic in ("float32", "complex64")
        update = geru.reference.gerc if problem.conjugate else geru.reference.geru

        def launch(stream, a, x, y, alpha, beta, out):
            out[...] = update(np.asarray(a), np.asarray(x), np.asarray(y), alpha, beta=beta)

        return Compiled(launch, source=lambda: "the reference")


class BoxedPlace(Place):
    library, kind = "boxed", "box"

    def has(self, dtype):
        return np.dtype(dtype) not in (np.float64, np.complex128)

    def allocate(self, size):
        return np.empty(size, np.uint8)

    def upload(self, memory, data):
        memory[:] = data

    def view(self, memory, dtype, shape, strides, offset):
        return Boxed(shape, dtype, memory, offset, strides)
