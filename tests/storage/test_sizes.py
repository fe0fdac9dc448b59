import pytest

from latentstore.errors import UsageError
from latentstore.storage.sizes import format_size, parse_size


def test_sizes_are_decimal_unless_they_say_otherwise():
    given = [7, 2e9, "512", "20GB", "1.5 gib", "0.3k", "10 B"]
    assert [parse_size(value, "size") for value in given] == [7, 2 * 10**9, 512, 20 * 10**9, 3 << 29, 300, 10]


@pytest.mark.parametrize("value", ["", "big", "-1GB", "1,5GB", -1, True, None, float("nan"), float("inf")])
def test_a_bad_size_names_its_parameter(value):
    with pytest.raises(UsageError, match="cache_size"):
        parse_size(value, "cache_size")


def test_rounding_carries_into_the_next_unit():
    assert [format_size(n) for n in (0, 999, 1000, 999_960, 94e11)] == ["0 B", "999 B", "1.0 KB", "1.0 MB", "9.4 TB"]
