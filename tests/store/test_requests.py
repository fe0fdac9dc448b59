"""What reading costs, counted by a proxy in front of a real S3 server."""

import pickle
import threading

import numpy as np
import pytest

import latentstore as ls
from latentstore.format import plan
from tests.support.proxy import Proxy
from tests.support.stores import same_bits, talking_clip, write_rows


@pytest.fixture
def proxy(s3):
    with ls.Writer(s3.url, storage_options=s3.options) as writer:
        for seed in range(3):
            writer.add(f"c{seed}", talking_clip(seed, 101, compress=False), fps=25)
    with Proxy(s3) as proxy:
        yield proxy


def opened(proxy, **options):
    store = ls.open(proxy.url, storage_options=proxy.options | {"hedge": False}, **options)
    store["c0"].read(0, 1)
    proxy.clear()
    return store


def test_a_window_is_one_get_per_shard_and_only_its_chunks_bytes(proxy):
    opened(proxy)["c2"].read(40, 17)
    assert [(request.method, request.status) for request in proxy.requests] == [("GET", 206)] * 5
    fetched = {request.path.split("/c/")[0].rsplit("/", 1)[1]: request.bytes for request in proxy.requests}
    assert 0 < fetched.pop("text_emb") <= 5 * 8 * 4 + 20
    assert fetched == {
        "audio_emb": 2 * (16 * 300 * 4 + 4),  # frames 40..56 lie in two chunks of 16
        "audio": 2 * (8192 * 4 + 4),
        "latents": 16 * 512 + 4,
        "latents_heads": 512 + 4,
    }


@pytest.mark.parametrize("step", [1, 3, 40])
def test_a_long_range_is_split_at_chunks_and_gives_the_same_rows(proxy, monkeypatch, step):
    clip, chunk = opened(proxy)["c2"], 16 * 300 * 4 + 4
    whole = clip.read(5, streams="audio_emb", step=step)["audio_emb"]
    monkeypatch.setattr(plan, "RANGE_BYTES", 2 * chunk + 1)
    proxy.clear()
    assert same_bits(clip.read(5, streams="audio_emb", step=step)["audio_emb"], whole)
    expected = {1: [1, 2, 2, 2], 3: [1, 2, 2, 2], 40: [1, 1, 1]}[step]
    assert sorted(request.bytes / chunk for request in proxy.requests) == expected


def test_a_window_from_the_start_of_a_pass_needs_no_head(proxy):
    opened(proxy)["c1"].read(0, 17, ["latents"])
    assert len(proxy.requests) == 1


def test_a_windows_ranges_are_in_flight_together(proxy):
    store = opened(proxy)
    proxy.delay = 0.3
    store["c1"].read(40, 17)
    assert proxy.peak_in_flight == 5


def test_requests_in_flight_take_no_thread_each(proxy):
    loader = ls.WindowLoader(ls.WindowDataset(opened(proxy), 17, epoch_size=16), batch_size=8)
    proxy.delay, before = 0.3, set(threading.enumerate())
    assert len(list(loader)) == 2
    assert proxy.peak_in_flight > 40
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("latentstore-read")]


def test_opening_lists_only_the_log(proxy):
    ls.open(proxy.url, storage_options=proxy.options)["c1"].read(0, 5)
    assert all("catalog%2Flog" in request.query for request in proxy.requests if request.is_list)
    assert not [request for request in proxy.requests if request.method == "HEAD"]


def test_cached_chunks_cost_no_request_and_only_missing_ones_are_fetched(proxy, tmp_path):
    store, expected = opened(proxy, cache_dir=tmp_path), talking_clip(1, 101)["audio_emb"].data
    store["c1"].read(0, 32, ["audio_emb"])
    proxy.clear()
    again = pickle.loads(pickle.dumps(store))["c1"].read(3, 20, ["audio_emb"])
    assert same_bits(again["audio_emb"], expected[3:23])
    assert not proxy.requests
    assert same_bits(store["c1"].read(10, 30, ["audio_emb"])["audio_emb"], expected[10:40])
    assert [request.bytes for request in proxy.requests] == [16 * 300 * 4 + 4]


def test_a_damaged_cache_is_refilled(proxy, tmp_path):
    store = opened(proxy, cache_dir=tmp_path)
    first = store["c1"].read(0, 32, ["audio_emb"])["audio_emb"]
    for path in tmp_path.rglob("*"):
        if path.is_file() and path.stat().st_size > 30_000:
            path.write_bytes(b"\1" * path.stat().st_size)
    proxy.clear()
    assert same_bits(store["c1"].read(0, 32, ["audio_emb"])["audio_emb"], first)
    assert len(proxy.requests) == 1


def test_a_commit_whose_reply_was_lost_is_recognised_as_its_own(s3):
    with Proxy(s3) as proxy, ls.Writer(proxy.url, storage_options=proxy.options) as writer:
        proxy.inject(0.4, kinds=["lost reply"], methods=["PUT"])
        for number in range(6):
            writer.add(f"c{number}", {"x": np.arange(3)}, fps=25)
            assert writer.commit() == number + 1
        assert any(request.fault and "/log/" in request.path for request in proxy.requests)
    assert len(ls.open(s3.url, storage_options=s3.options)) == 6


def test_credentials_come_from_the_usual_variables(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    write_rows(s3.url, ["a"], 7)
    assert ls.open(s3.url)["a"].read()["x"][0, 0] == 7
