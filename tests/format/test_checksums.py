import random

import google_crc32c
import pytest

from latentstore.format.checksums import joined_crc32c


@pytest.mark.parametrize("size", [1, 7, 4096, 65_536, 65_537, 200_001])
@pytest.mark.parametrize("count", [1, 2, 9])
def test_joined_checksums_equal_the_checksum_of_the_whole(size, count):
    rng = random.Random(size)
    pieces = [rng.randbytes(size) for _ in range(count)]
    assert joined_crc32c([*map(google_crc32c.value, pieces)], size) == google_crc32c.value(b"".join(pieces))
