"""An error about a shape says where the wanted shape comes from, and how to get it."""

import re

import numpy as np
import pytest

import geru

POOL, SLOTS = np.zeros((8, 4, 16, 32)), np.array([5, 1])


def test_vectors_for_too_many_entries_name_the_index():
    with pytest.raises(ValueError, match=r"x has shape \(3, 4, 16\).* and an index of 2 slots"):
        geru.step(POOL, np.ones((3, 4, 16)), np.ones((3, 4, 32)), index=SLOTS)


def test_a_decay_of_the_batch_shape_shows_how_to_give_one_to_each_matrix():
    with pytest.raises(ValueError, match=re.escape("pass decay[..., None, None]")):
        geru.step(POOL, np.ones((2, 4, 16)), np.ones((2, 4, 32)), decay=np.ones((2, 4)), index=SLOTS)
