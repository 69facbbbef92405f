"""Benchmarks whose figures are all measured in one process.

asv gives each figure a process of its own, and importing, compiling or starting CUDA in each would take longer than
measuring. So `setup_cache` measures all of a class's figures at once, and its `track_` method looks them up.
"""

import functools
from collections.abc import Callable
from typing import Any

#: Seconds, by the benchmark's parameters with spaces between them.
Figures = dict[str, float]
ROUNDS = 5


def in_rounds(track: Callable[..., float]) -> Callable[..., dict[str, Any]]:
    """For a figure that depends on the host, whose speed can drift by a fifth from one minute to the next.

    asv then measures the commits in turns, and reports no change that lies within the spread of the rounds. A round
    gives just one sample, because samples from the same few seconds agree too well to show that spread.
    """

    @functools.wraps(track)
    def sample(*arguments: object) -> dict[str, Any]:
        return {"samples": [track(*arguments)], "number": 1}

    vars(sample)["rounds"] = ROUNDS  # asv reads this from the function
    return sample


class Measured:
    unit = "seconds"
    timeout = 600

    def setup(self, figures: Figures, *parameters: object) -> None:
        if " ".join(map(str, parameters)) not in figures:
            raise NotImplementedError("the backend or its device is not available")
