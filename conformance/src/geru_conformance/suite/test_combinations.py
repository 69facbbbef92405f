"""Features in combination: a generated set of calls in which every pair meets, and random calls for `--fuzz`."""

import random

from pytest import mark

from geru_conformance._calls import Call
from geru_conformance._features import FEATURES, completed, covering

pytestmark = mark.clause("properties")

COVERING = {kind: covering(kind) for kind in FEATURES}


@mark.parametrize(("kind", "number"), [(kind, k) for kind, calls in COVERING.items() for k in range(len(calls))])
def test_every_pair_of_features(rig, kind, number):
    print(COVERING[kind][number])  # shown if it fails
    getattr(Call(rig, COVERING[kind][number], number), kind)()


def test_fuzz(rig, seed):
    generator = random.Random(seed)
    kind = generator.choice(list(FEATURES))
    choices = completed(kind, {}, set(), generator)
    print(kind, choices)
    for size_seed in range(3):  # other sizes mostly reuse the kernel, and what core decided for the first
        getattr(Call(rig, choices, seed, size_seed), kind)()
