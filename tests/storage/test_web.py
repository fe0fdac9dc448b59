import functools
import pickle
import threading
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs

from latentstore.errors import CorruptDataError, NotFoundError, StorageError
from latentstore.storage.location import Location, locate


def test_signed_urls_work_and_are_never_shown(s3, proxy, blob, tmp_path):
    key = "a b+c (1)%.mp4"
    Location(s3.url, s3.options).put(key, blob)
    signer = s3fs.S3FileSystem(**proxy.options, config_kwargs={"signature_version": "s3v4"}, skip_instance_cache=True)
    location, name = pickle.loads(pickle.dumps(locate(signer.url(f"{s3.url}/{key}"))))
    assert name == key
    proxy.fail_next("503", "cut")
    assert location.get(name) == blob
    assert location.stat(name).size == len(blob)
    assert location.get_range(name, 5, 10) == blob[5:15]
    proxy.fail_next("cut")
    location.download(name, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == blob
    proxy.inject(1, kinds=["403"])
    for use in (location.get, location.stat):
        with pytest.raises(StorageError, match="denied") as caught:
            use(name)
        assert "X-Amz" not in "".join(
            [*traceback.format_exception(caught.value), repr(location), location.url_of(name)]
        )


def test_a_plain_web_server_that_ignores_ranges_gives_the_right_bytes(tmp_path):
    (tmp_path / "sub folder").mkdir()
    (tmp_path / "sub folder" / "a#b").write_bytes(b"0123456789")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        try:
            location = Location(f"http://127.0.0.1:{web.server_port}")
            assert location.get_range("sub folder/a#b", 3, 4) == b"3456"
            with pytest.raises(CorruptDataError):
                location.get_range("sub folder/a#b", 3, 10)
            assert [(info.key, info.size) for info in location.walk()] == [("sub folder/a#b", 10)]
            assert location.stat("gone") is None
            with pytest.raises(NotFoundError):
                location.get("gone")
            with pytest.raises(StorageError):
                location.put("key", b"")
        finally:
            web.shutdown()
