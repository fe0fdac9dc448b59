import pytest

from latentstore.layouts.speakervid.scores import sync_scores


@pytest.mark.parametrize(
    ("sync", "person", "entry", "wanted"),
    [
        ({"1": [[1, 2]], "0": [[3, 4, 0], [5, 6]]}, "0", 0, (3, 4)),
        ({"0": [[3, 4], ["5", "6.5"]]}, "0", 1, (5, 6.5)),
        ({"0": [3, 4], "1": [1, 2]}, "1", 7, (1, 2)),
        ([3, 4, 9], "5", 2, (3, 4)),
        ([[3, 4], [5, 6]], "0", 1, (5, 6)),
        ({"2": [], "3": [["x", 1], [7, 7]], "4": [[1, 2], [8, 8]]}, "0", 1, (1, 2)),
        ({"1": [1, 2], "0": [[3, 4]]}, "0", 1, (1, 2)),
        ([[3, 4]], "0", 1, (7.5, None)),
        ({"0": [[3]]}, "0", 0, (7.5, None)),
        ([3, None], "0", 0, (7.5, None)),
        (None, "0", 0, (7.5, None)),
    ],
)
def test_the_pair_is_the_named_one_then_the_first_usable_one_then_conf(sync, person, entry, wanted):
    assert sync_scores(sync, "7.5", person, entry) == wanted
