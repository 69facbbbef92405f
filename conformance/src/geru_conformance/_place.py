"""What the suite needs of an array library."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its types)
import numpy as np
from numpy.typing import NDArray


class Place(ABC):
    """Where arrays live: a library and a kind of device. Register a subclass in the entry-point group `geru.places`.

    Tests describe arrays in NumPy, and a place mirrors them. Its arrays must have `shape` and `T`, give views when
    they are sliced, and take `array[...] = number`. It is made anew for each test.

    Attributes:
        library, kind: As in `Backend.libraries` and `Backend.devices`.
        capabilities: Any of "streams" and "graphs". The tests that need another are left out.
        negative_strides: Whether its arrays can have them.
        name: The name of its entry point, which `--on` takes. The suite sets it.
    """

    library: str
    kind: str
    capabilities: frozenset[str] = frozenset()
    negative_strides: bool = True
    name: str

    @classmethod
    def exists(cls) -> bool:
        """Whether this machine has it. The suite asks only if the backend serves it, and is available."""
        return True

    def has(self, dtype: Any) -> bool:
        """Whether arrays of this type can be used here. Cases that need another are left out, required ones too."""
        return True

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """An array of so many uint8, which starts on a 16-byte boundary."""

    @abstractmethod
    def upload(self, memory: Any, data: NDArray[np.uint8]) -> None:
        """Fill what `allocate` gave."""

    def download(self, array: Any) -> NDArray[Any]:
        """A copy on the host of any array, once all calls so far are done."""
        return np.array(array)

    @abstractmethod
    def view(self, memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        """An array inside what `allocate` gave. `strides` and `offset` are in bytes."""

    def free_bytes(self) -> int:
        """The large cases run if this is twice what they need. The default is the host's free memory."""
        return (
            os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if "SC_AVPHYS_PAGES" in os.sysconf_names else 0
        )

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all calls so far."""

    def stop_caching(self) -> None:  # noqa: B027
        """Make each array an allocation of its own, for `--tight`."""

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """For "graphs": capture `work` without running it, and return what replays it."""
        raise NotImplementedError

    def side_stream(self) -> AbstractContextManager[Any]:
        """For "streams": a context in which the current stream does not wait for the default one."""
        raise NotImplementedError

    def stall(self) -> None:
        """For "streams": keep the current stream busy for some tens of milliseconds."""
        raise NotImplementedError
