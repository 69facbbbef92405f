"""Seeded samples of large matrices of cases. With `ALL_CASES=1` in the environment, every sample is the whole matrix.

It is also a pytest plugin that samples a conformance suite, so it imports nothing from the other tests.
"""

import os
import random
import re
from collections import defaultdict

import pytest

from geru.toolkit import supports_pdl

#: The kernels of `tests/kernels.py` that stand for the rest on cards whose launches do not overlap.
ON_OLDER_CARDS = ("odd", "view", "step", "packed scan", "every step", "e4m3", "e5m2")


def sample(cases, seed, features_of=enumerate):
    """Few of the cases, in their order, that between them have every feature. By default that is a value in a tuple."""
    if os.environ.get("ALL_CASES"):
        return cases
    features = [set(features_of(case)) for case in cases]
    order, missing, chosen = random.Random(seed).sample(range(len(cases)), len(cases)), set().union(*features), []
    while missing:
        chosen.append(max(order, key=lambda k: len(features[k] & missing)))
        missing -= features[chosen[-1]]
    return [cases[k] for k in sorted(chosen)]


def features_of_kernel(case):
    """Each kernel is compiled for a card that overlaps launches, since more is checked there."""
    name, architecture = case
    if supports_pdl(architecture):
        return [architecture, name]
    return [architecture, (name, "older")] if name in ON_OLDER_CARDS else [architecture]


def features_of_test(item):
    """Its row in each `parametrize`, so that only their product is thinned. A generated call has its own features."""
    values = item.callspec.params
    if item.originalname == "test_every_pair_of_features":
        return [(values["kind"], *choice) for choice in item.module.COVERING[values["kind"]][values["number"]].items()]
    axes = [mark.args[0] for mark in item.iter_markers("parametrize")]
    axes += ["config_number"] * ("config_number" in values)
    axes = [names.replace(",", " ").split() if isinstance(names, str) else names for names in axes]
    rows = [repr([(name, values[name]) for name in names]) for names in axes]
    # A case that is refused for its type exercises none of its other rows.
    refused = [row for row in rows if os.environ.get("TRITON_INTERPRET") and re.search("bfloat16|float8", row)]
    return refused or rows or [item.name]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each place gets the same cases, since it reuses the kernels of the place before."""
    matrices = defaultdict(list)
    for item in items:
        matrices[item.path.name, item.originalname, item.callspec.params["rig"]].append(item)
    kept = {item for (_, name, _), cases in matrices.items() for item in sample(cases, name, features_of_test)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
