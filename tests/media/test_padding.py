import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentstore.media import padded

TARGETS = {
    "at least 81": lambda count: max(count, 81),
    "exactly 700": lambda count: 700,
    "1 + 4k": lambda count: count + (1 - count) % 4,
    "whole segments": lambda count: count + -count % 300,
}


@pytest.mark.parametrize("mode", ["repeat", "pingpong"])
@given(count=st.integers(1, 900), batch=st.integers(16, 200), rule=st.sampled_from(sorted(TARGETS)))
def test_padding_holds_the_last_frame_or_plays_back_and_forth(mode, count, batch, rule):
    frames = np.arange(count * 6, dtype=np.uint16).reshape(count, 2, 3)
    batches = (frames[first : first + batch] for first in range(0, count, batch))
    after = itertools.repeat(count - 1)
    if mode == "pingpong" and count > 1:
        after = itertools.cycle([*range(count - 2, -1, -1), *range(1, count)])
    order = [*range(count), *itertools.islice(after, max(0, TARGETS[rule](count) - count))]
    assert np.array_equal(np.concatenate(list(padded(batches, TARGETS[rule], mode))), frames[order])


def test_long_padding_comes_in_bounded_batches():
    batches = padded([np.zeros((2, 1024, 1024), np.uint8)], lambda count: 50, "pingpong")
    assert [len(batch) for batch in batches] == [2, 16, 16, 16]
