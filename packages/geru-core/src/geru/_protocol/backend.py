"""What a backend and an array adapter provide. `geru.plugin` is the public home of these names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from geru._ops.problem import Device, Operand, Problem

API_VERSION = 1

#: Each feature, as a refusal words it.
FEATURES = {
    "batches": "batch axes",
    "out": "out=",
    "array-scalars": "an array as alpha or beta",
    "mixed-types": "operands of different types",
    "lazy-bits": "torch's lazy conj and neg bits",
    "autograd": "calls that autograd records",
    "epilogue": "epilogues",
    "step": "the recurrent step",
}

#: One way to run a problem. It holds JSON values, because tuning stores it.
Config: TypeAlias = Mapping[str, int | str | bool]

#: `launch(stream, a, x, y, alpha, beta, out, *extras)`. See `Backend.takes`.
Launch: TypeAlias = Callable[..., object]


@dataclass(frozen=True, slots=True)
class Compiled:
    """A launch, and a function that gives the code behind it."""

    launch: Launch
    source: Callable[[], str]
    #: Bytes of memory that the launch needs while it runs. If any, they come as its last argument.
    workspace: int = 0


class Backend(ABC):
    """A way to run updates, registered in the entry-point group `geru.backends`.

    Importing and constructing one must be cheap and must not start a GPU runtime: core does both to
    every installed backend, also in processes that fork afterwards.
    """

    #: The version of this protocol that the backend was written for. Write the number itself.
    api_version: int
    #: Automatic choice tries higher priorities first.
    priority: int = 0
    #: The device kinds and array libraries that it serves; None means all.
    devices: frozenset[str] | None = None
    libraries: frozenset[str] | None = None
    #: Core refuses, on the backend's behalf, any call that needs a feature missing here.
    features: frozenset[str] = frozenset()
    #: The optional clauses of the spec that it keeps, and is then tested on. There is one: "batch-invariance".
    promises: frozenset[str] = frozenset()
    #: The systems, drivers and library versions that it supports. `geru info` and any failure to compile quote it.
    needs: str = ""
    #: Whether a launch gets the caller's arrays, or the addresses of their first elements. Either way
    #: a number is a float or a complex, `out` repeats `a` in place, and `stream` is the handle of the
    #: current stream. Nothing overlaps an output, except that a matrix may be exactly `out`.
    takes: Literal["arrays", "addresses"] = "arrays"

    def unavailable(self) -> str | None:
        """What is missing and how to install it, or None. Core itself checks that there is a GPU."""
        return None

    def configs(self, problem: Problem) -> Sequence[Config]:
        """The ways to run `problem`, best guess first. Raises `Unsupported` with the reason if none."""
        return [{}]

    @abstractmethod
    def compile(self, problem: Problem, config: Config) -> Compiled:
        """Build the launch. The problem's device is current here, and during each launch.

        Whatever can fail should fail here: automatic choice then moves on, which it cannot do after a launch.
        """

    def fingerprint(self) -> str:
        """A string that changes whenever timings could. Core adds the package's version."""
        return ""


@dataclass(frozen=True, slots=True, kw_only=True)
class ArrayInfo:
    """What an adapter knows about one array, before validation."""

    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    device: Device
    #: Of the first element.
    address: int
    writable: bool = True
    conj: bool = False
    neg: bool = False
    #: Whether autograd records operations on it just now.
    tracked: bool = False


class Adapter(ABC):
    """An array library, registered in the entry-point group `geru.arrays`.

    The entry point's name is the top-level module that defines the array class. It is loaded when the
    first such array arrives. The defaults suit a library that lives on the host.
    """

    api_version: int
    array_type: type

    @abstractmethod
    def signature(self, array: Any) -> tuple[Hashable, int]:
        """A key and the address of the first element. This runs for every array of every call.

        Within one `mode`, arrays with equal keys have the same class, the same address modulo 16 and
        otherwise the same `describe`.
        """

    @abstractmethod
    def describe(self, array: Any) -> ArrayInfo:
        """The array's layout. Raises TypeError, saying what it is, if it is not plain strided memory."""

    @abstractmethod
    def copy(self, array: Any) -> Any:
        """The same values in new memory."""

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], temporary: bool = False) -> Any:
        """A new row-major array with the type and device of `like`, on a 16-byte boundary.

        A temporary one is dropped right after a launch, which a CUDA graph may have captured.
        """

    @abstractmethod
    def scratch(self, operand: Operand, device: Device) -> Any:
        """A new array with exactly this layout, for tuning: finite and random, or counting from 0 if int32 or int64."""

    def address(self, array: Any) -> int:
        """The second half of `signature`, where a library has a quicker way to it."""
        return self.signature(array)[1]

    def has_memory(self, array: Any) -> bool:
        """Whether its elements are still allocated, in a library that can free them under a live array.

        A warm call asks only about an address below 2⁴⁰, as a null pointer plus an offset would be.
        """
        return True

    def is_complex(self, array: Any) -> bool:
        return array.dtype.kind == "c"

    def number(self, array: Any) -> complex | None:
        """The value of a 0-d host array that autograd does not track, else None."""
        return None

    def mode(self) -> Hashable:
        """The global state that `describe` depends on."""
        return ()

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        """A quick test of whether its arguments, which may be anything, have the signatures of these arrays.

        It must hold no array, and be false in another `mode`. It need not look at addresses.
        """
        mode, classes, keys = (self.mode(), list(map(type, arrays)), [self.signature(array)[0] for array in arrays])
        return lambda *others: (
            list(map(type, others)) == classes
            and [self.signature(other)[0] for other in others] == keys
            and self.mode() == mode
        )

    def tracing(self) -> bool:
        """Whether a compiler is tracing the call."""
        return False

    def intercepts(self, operands: Sequence[Any]) -> bool:
        """Whether the library must see this call, though no compiler is tracing. A `matcher` is false for those."""
        return False

    def trace(self, recipe: str, operands: tuple[Any, ...], written: tuple[int, ...], backend: str | None) -> None:
        """Hand the library a call that is being traced or intercepted, which comes back through `replay`.

        Nothing is validated yet. `written` are the positions of the outputs; the first is that of `out`, or of `a`
        if `out` is None. `backend` is for `replay` alone to read.
        """
        raise TypeError(f"{type(self).__name__} does not support tracing")

    def differentiates(self, recipe: str) -> bool:
        """Whether `trace` itself gives such calls their gradients, so that any backend can run them."""
        return False

    def is_traced_number(self, value: Any) -> bool:
        """Whether `trace` can take this, which is no array of the library, as a number."""
        return True

    def traced_empty(self, recipe: str, matrix: Any, like: Any, shape: tuple[int, ...]) -> Any:
        """`empty` for the new result of a call on `matrix` that goes to `trace`."""
        return self.empty(like, shape)

    def traced_layout(self, array: Any) -> tuple[tuple[int, ...], tuple[int, ...], str, Device]:
        """Shape, strides in elements, type and device, in a way that a compiler can trace. Plans need it."""
        raise TypeError(f"{type(self).__name__} does not support plans while tracing")

    def has(self, device: Device) -> bool:
        """Whether this build of the library can make arrays there."""
        return device.kind == "cpu"

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def on_device(self, device: Device) -> AbstractContextManager[object]:
        """A context in which `device` is current."""
        return nullcontext()

    def stream(self, ordinal: int) -> int:
        """The handle of the library's current stream on that GPU."""
        return 0

    def mark_written(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Tell the library that the memory of these arrays was written behind its back."""

    def device_name(self, device: Device) -> str:
        """The model of the device, which keys tuning results."""
        return device.kind

    def architecture(self, device: Device) -> str:
        """The instruction set of a GPU, such as "sm_90" or "gfx942"."""
        return device.kind

    def stopwatch(self, work: Callable[[], object], device: Device) -> Callable[[], float]:
        """A function that does `work`, which is warm, and returns the seconds that the device took."""
        from timeit import timeit

        return lambda: timeit(work, number=1)
