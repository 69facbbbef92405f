"""Benchmarks whose figures are all measured in one process.

asv gives each figure a process of its own, and importing, compiling or starting CUDA in each would take longer than
measuring. So `setup_cache` measures all of a class's figures at once, and its `track_` method looks them up.
"""

from typing import Any

#: By the benchmark's parameters, with spaces between them.
Figures = dict[str, Any]


def sampled(samples: list[float]) -> Figures:
    """In this form asv sees the spread, and reports no change that lies within it."""
    return {"samples": samples, "number": 1}


class Measured:
    unit = "seconds"
    timeout = 600

    def setup(self, figures: Figures, *parameters: object) -> None:
        if " ".join(map(str, parameters)) not in figures:
            raise NotImplementedError("the backend or its device is not available")
