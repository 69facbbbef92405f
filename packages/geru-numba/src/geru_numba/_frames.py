"""The memory that each thread works in."""

import numpy as np

_FRAME_BYTES = 2 << 20


class Frame:
    """One thread's memory for one call. Only the pages that are used take up any."""

    __slots__ = ("address", "memory")

    def __init__(self, size: int) -> None:
        memory = np.empty(size + 64, np.uint8)
        aligned = memory[-memory.ctypes.data % 64 :]
        self.memory, self.address = aligned.data, aligned.ctypes.data


#: Frames of the usual size that no call is using.
_spare: list[Frame] = []


def take_frame(size: int) -> Frame:
    if size <= _FRAME_BYTES:
        try:
            return _spare.pop()
        except IndexError:
            pass
    return Frame(max(size, _FRAME_BYTES))


def give_back(frame: Frame, size: int) -> None:
    if size <= _FRAME_BYTES:
        _spare.append(frame)
