import os

from latentstore.storage.location import Location
from latentstore.storage.scatter import cut


def test_a_read_is_right_however_much_of_it_the_page_cache_holds(tmp_path, blob, monkeypatch):
    location, preadv = Location(tmp_path), os.preadv
    location.put("blob", blob)

    def partly_cached(descriptor, buffers, offset, flags=0):
        if flags and not cached:
            raise BlockingIOError
        return preadv(descriptor, cut(buffers, 0, cached) if flags else buffers, offset)

    monkeypatch.setattr(os, "preadv", partly_cached)
    monkeypatch.setattr(os, "RWF_NOWAIT", 8, raising=False)
    for cached in (0, 1, 10, 15, 20, 19):
        for _ in range(40):
            buffers = [bytearray(10), bytearray(10)]
            location.read_into("blob", 3, buffers)
            assert b"".join(buffers) == blob[3:23]
        assert location.in_memory == (cached == 20)
