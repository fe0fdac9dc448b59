from fractions import Fraction

import pytest

import latentstore as ls
from latentstore.timeline import check_window, common_starts, exact_rate, pad_indices, timing_from_json


@pytest.mark.parametrize(
    ("given", "exact"),
    [(25, "25"), ("25", "25"), (12.5, "25/2"), (29.97, "30000/1001"), ("23.976", "24000/1001"), ("30000/1001",) * 2],
)
def test_rates_become_exact_fractions(given, exact):
    assert exact_rate(given) == Fraction(exact)


@pytest.mark.parametrize("given", [0, -1, "fast", "1/0", None, True, float("nan"), float("inf")])
def test_a_bad_rate_is_named(given):
    with pytest.raises(ls.UsageError, match="fps = "):
        exact_rate(given)


@pytest.mark.parametrize(
    ("timing", "heads", "start", "length", "message"),
    [
        (ls.Causal(4), True, 42, 9, "start 42 is not stored; the nearest are 40 and 44"),
        (ls.Causal(4), True, 0, 10, "length 10 is not stored; the nearest are 9 and 13"),
        (ls.Causal(4), False, 4, 9, "has no heads; the nearest is 0"),
        (ls.PerFrame(), False, 95, 9, "outside the clip's 100 frames; the nearest is 91"),
        (ls.PerFrame(), False, -1, 9, "the nearest is 0"),
        (ls.Causal(4), True, 0, 101, "the longest is 97"),
        (ls.Segments(17, [0, 17, 83], 4), False, 20, 17, "the nearest are 17 and 83"),
        (ls.Segments(17, [0, 17, 83], 4), False, 0, 9, "length 9 is not stored; the nearest is 17"),
        (ls.Segments(17, [0], 4, prefixes=True), False, 0, 21, "the nearest is 17"),
    ],
)
def test_an_invalid_window_names_the_nearest_valid_ones(timing, heads, start, length, message):
    with pytest.raises(ls.WindowError, match=message):
        check_window(timing, start, length, 100, heads)


def test_common_starts_is_the_intersection():
    choices = [range(0, 90, 4), range(0, 70, 6), range(80)]
    assert list(common_starts(choices)) == sorted(set.intersection(*map(set, choices)))
    assert common_starts([*choices, (0, 12, 13, 72)]) == (0, 12)


@pytest.mark.parametrize(
    "timing", [ls.PerFrame(), ls.Static(), ls.Ragged(), ls.Rate("100/3"), ls.Causal(8, 2), ls.Segments(5, [0, 3], 4)]
)
def test_timings_survive_json(timing):
    assert timing_from_json(timing.to_json()) == timing


def test_padding_holds_the_last_frame_or_plays_back_and_forth():
    assert pad_indices(3, 6, "repeat") == [0, 1, 2, 2, 2, 2]
    assert pad_indices(3, 8, "pingpong") == [0, 1, 2, 1, 0, 1, 2, 1]
    assert pad_indices(1, 3, "pingpong") == [0, 0, 0]
