import collections
import itertools
import pickle

import pytest
from scipy.stats import chisquare

from latentstore.training.draws import Draws, mix, permuted


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 100, 1025])
def test_a_shuffle_has_every_item_once(size):
    assert sorted(permuted(at, size, mix(size)) for at in range(size)) == list(range(size))


def test_all_shuffles_of_a_small_range_are_equally_likely():
    seen = collections.Counter(tuple(permuted(at, 4, mix(key)) for at in range(4)) for key in range(2400))
    assert set(seen) == set(itertools.permutations(range(4)))
    assert chisquare(list(seen.values())).pvalue > 0.001


def test_the_generator_gives_the_published_splitmix64_sequence():
    draws = Draws(1234567)
    assert [draws.getrandbits(64) for _ in range(2)] == [6457827717110365317, 3203168211198807973]
    assert pickle.loads(pickle.dumps(draws)).random() == draws.random()


def test_seeds_and_epochs_never_trade_places():
    assert len({mix(seed, epoch) for seed in range(50) for epoch in range(50)}) == 2500
