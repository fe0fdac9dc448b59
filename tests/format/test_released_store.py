"""A store written in format 1 must open, whole, in every later release.

`released/format1.zip` is never written again: a change that breaks this test needs a migration, not a new file.
`write_store` is how it was made, and `streams` says what it holds.
"""

import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import zarr

import latentstore as ls
from tests.support.cli import run
from tests.support.stores import BF16, same_bits

FPS, FRAMES = "30000/1001", 21
META = {"caption": "naïve “quotes”", "sync_c": 8.5, "tags": ["a", 1], "kept": True}


def counting(first, *shape, dtype=np.float32):
    return (first + np.arange(np.prod(shape)) % 100).reshape(shape).astype(dtype)


def streams():
    shades = np.broadcast_to(np.arange(20, 230, 10, dtype=np.uint8)[:, None, None, None], (FRAMES, 17, 19, 3))
    return {
        "frames": ls.Stream(shades, codec="h264"),
        "stills": ls.Stream(shades, codec="jpeg"),
        "masks": ls.Stream(counting(0, FRAMES, 4, 4, dtype=np.uint8) % 2),
        "raw": ls.Stream(counting(1, FRAMES, 3, dtype=np.int16), compress=False, chunk_rows=4),
        "wide": ls.Stream(counting(2, FRAMES, 300, dtype=np.float16)),
        "audio": ls.Stream(counting(3, 700), ls.Rate(1000)),
        "text": ls.Stream(np.pad(counting(4, 3, 4), ((0, 5), (0, 0))).astype(BF16), ls.Static()),
        "boxes": ls.Stream([counting(frame, frame % 3, 4) for frame in range(FRAMES)], ls.Ragged()),
        "latents": ls.Stream(
            [counting(5, 6, 2, 1, 1, dtype=BF16), counting(50, 5, 2, 1, 1, dtype=BF16)],
            ls.Causal(4, phases=2),
            heads=counting(100, 11, 2, 1, 1, dtype=BF16),
            provenance={"model": "one"},
        ),
        "segments": ls.Stream(counting(6, 6, 2, dtype=np.float64), ls.Segments(9, [0, 12], 4, prefixes=True)),
    }


def write_store(url):
    with ls.Writer(url) as writer:
        writer.add("all/timings", streams(), fps=FPS, meta=META)
        for clip_id in ("updated", "removed"):
            writer.add(clip_id, {"old": ls.Stream(counting(0, 3), provenance={"model": "one"})}, fps=25)
    run("tag", url, "first")
    run("rm", url, "removed")
    with ls.Writer(url, replace=["old"]) as writer:
        writer.add("updated", {"old": ls.Stream(counting(7, 3), provenance={"model": "two"})}, mode="update")
    run("compact", url)


@pytest.fixture
def url(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("released") / "format1.zip", tmp_path)
    return tmp_path


def check_whole(store):
    assert store.ids == ["all/timings", "updated"]
    assert store["updated"].read()["old"].tolist() == [7, 8, 9]
    clip, written = store["all/timings"], streams()
    assert (clip.fps, clip.num_frames, clip.meta) == (Fraction(FPS), FRAMES, META)
    assert {name: info.timing for name, info in clip.streams.items()} == {n: s.timing for n, s in written.items()}

    whole = clip.read(streams=set(written) - {"segments"})
    for name in ("masks", "raw", "wide", "audio", "text"):
        assert same_bits(whole[name], written[name].data), name
    for name in ("frames", "stills"):
        assert np.abs(whole[name].astype(int) - written[name].data).max() <= 2
        assert same_bits(zarr.open_array(clip.url(name), mode="r")[...], whole[name])
    assert whole["text_mask"].tolist() == [True] * 3 + [False] * 5
    assert same_bits(whole["boxes"], np.concatenate(written["boxes"].data))
    assert np.diff(whole["boxes_offsets"]).tolist() == [frame % 3 for frame in range(FRAMES)]
    passes, heads = written["latents"].data, written["latents"].heads
    for start in range(0, FRAMES, 2):
        rows = passes[start % 4 // 2][start // 4 :]
        expected = rows if start < 4 else np.concatenate([heads[start // 2 :][:1], rows[1:]])
        assert same_bits(clip.read(start, 4 * len(rows) - 3, "latents")["latents"], expected)
    for start, rows in ((0, slice(0, 3)), (12, slice(3, 6))):
        assert same_bits(clip.read(start, 9, "segments")["segments"], written["segments"].data[rows])

    assert store.table("sync_c > 8 and kept")["id"].tolist() == ["all/timings"]
    assert store.stats("wide")["max"].tolist() == written["wide"].data.max(axis=0).tolist()


def test_it_reads_whole_at_its_latest_and_its_tagged_version(url):
    check_whole(ls.open(url))
    first = ls.open(url, version="first")
    assert (len(first), first["updated"].read()["old"].tolist()) == (3, [0, 1, 2])
    run("verify", url, "--deep")


def test_it_takes_new_clips_from_the_same_encoders(url):
    with ls.Writer(url) as writer:
        writer.add("new", streams(), fps=FPS)
    store = ls.open(url)
    assert store["new"].url("text") == store["all/timings"].url("text")


def test_its_catalog_can_be_rebuilt(url):
    shutil.rmtree(url / "catalog")
    run("repair", url)
    check_whole(ls.open(url))


def test_a_store_written_today_holds_the_same(tmp_path):
    write_store(tmp_path)
    check_whole(ls.open(tmp_path))
