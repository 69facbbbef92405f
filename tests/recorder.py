"""A kernel backend for host arrays that runs nothing, and notes each launch."""

from geru.plugin import perform
from geru.toolkit import Kernel, KernelBackend, LaunchArgs


class Noted(Kernel):
    def __init__(self, spec, launches):
        self.spec, self.launches = spec, launches

    def bind(self, args):
        sizes = args.blocks, args.bounds, args.divisors, args.strides
        return lambda stream, *operands: perform(self.note, sizes, operands)

    def note(self, sizes, operands):
        self.launches.append((self.spec, LaunchArgs(*sizes), operands))

    def source(self):
        return ""


class Recorder(KernelBackend):
    api_version = 2
    devices = frozenset({"cpu"})
    families = frozenset({"ger", "recurrent", "rank_k", "chunk"})
    symbolic_sizes = True

    def __init__(self):
        super().__init__()
        self.launches = []

    def kernel(self, spec, architecture):
        return Noted(spec, self.launches)

    def toolchain(self):
        return "none"
