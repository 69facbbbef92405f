"""The sizes of a survey, drawn from a seed."""

import math
from random import Random
from typing import NamedTuple

SCALES = ("small", "large")
#: A large matrix has one to two times so many elements, which in float32 is more than the device's cache holds.
LARGE = {"cpu": 8 << 20, "cuda": 32 << 20}


class Sizes(NamedTuple):
    #: Of one matrix.
    m: int
    n: int
    #: Of a batch of states with about as many elements: the batch, the heads, the rows and the columns.
    states: tuple[int, int, int, int]
    low_rank: int
    high_rank: int
    tokens: int


def draw(seed: int, feature: str, scale: str, device: str) -> Sizes:
    """A feature's sizes do not depend on which others are surveyed."""
    random = Random(f"{seed} {feature} {scale}")
    elements = int(random.uniform(120, 180) ** 2 if scale == "small" else LARGE[device] * random.uniform(1, 2))
    m = int(math.sqrt(elements) * random.uniform(0.8, 1.25))
    heads, sides = (2, (48, 64, 80, 96)) if scale == "small" else (random.choice((8, 16, 24)), (64, 96, 128))
    rows, columns = random.choices(sides, k=2)
    states = max(1, round(elements / (heads * rows * columns))), heads, rows, columns
    return Sizes(m, elements // m, states, random.randint(4, 16), random.randint(48, 128), random.randint(3, 8))
