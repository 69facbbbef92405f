"""A kernel backend for host arrays that runs nothing, and notes each launch."""

from geru.toolkit import Kernel, KernelBackend


class Noted(Kernel):
    def __init__(self, variant, launches):
        self.variant, self.launches = variant, launches

    def bind(self, geometry):
        return lambda stream, *operands: self.launches.append((self.variant, geometry, operands))

    def source(self):
        return ""


class Recorder(KernelBackend):
    api_version = 2
    devices = frozenset({"cpu"})
    walks = frozenset({"tiles", "flat", "lines"})

    def __init__(self):
        super().__init__()
        self.launches = []

    def kernel(self, variant, architecture):
        return Noted(variant, self.launches)

    def toolchain(self):
        return "none"
