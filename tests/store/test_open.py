from pathlib import Path

import numpy as np
import pytest

import latentstore as ls


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ls.Writer("store") as writer:
        writer.add("a", {"x": np.arange(3)}, fps=1)
    return "store"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("cache_dir", value)
            for value in (True, False, 3, b"cache", "", "a\0b", "memory://cache", "~no-such-user/c")
        ),
        *(("version", value) for value in (True, 1.0, -1, [1])),
        *(("storage_options", value) for value in (True, "anon=true", [])),
        ("cache_size", "1GB"),
    ],
)
def test_a_wrong_argument_is_named_and_makes_no_folder(url, name, value):
    before = set(Path().iterdir())
    with pytest.raises(ls.UsageError, match=name):
        ls.open(url, **{name: value})
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("value", [True, -1, "lots", [1]])
def test_a_wrong_cache_size_is_named(url, value):
    with pytest.raises(ls.UsageError, match="cache_size"):
        ls.open(url, cache_dir="cache", cache_size=value)


@pytest.mark.parametrize("value", [None, 3, b"store", "", ["store"]])
def test_what_is_no_url_is_refused(value):
    with pytest.raises(ls.UsageError, match="is not a path or URL"):
        ls.open(value)
