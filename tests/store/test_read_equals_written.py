"""Every window of every timing against slices worked out here, from the definitions alone."""

import math
import uuid
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import latentstore as ls
from latentstore.format import shards
from latentstore.format.dtypes import SUPPORTED, numpy_dtype
from tests.support.stores import random_bits, same_bits


def per_frame(draw, make, frames, fps):
    values = make(frames)
    return values, ls.PerFrame(), {}, lambda start, length: values[start : start + length]


def rate(draw, make, frames, fps):
    hz = draw(st.sampled_from([7, 100, 441, Fraction(125, 2)]))
    values = make(math.floor(frames * hz / fps))

    def window(start, length):
        return values[math.floor(start * hz / fps) :][: math.floor(length * hz / fps)]

    return values, ls.Rate(hz), {}, window


def static(draw, make, frames, fps):
    values = make(draw(st.integers(1, 9)))
    values[draw(st.integers(0, len(values))) :] = 0
    return values, ls.Static(), {}, lambda start, length: values


def ragged(draw, make, frames, fps):
    items = [make(draw(st.integers(0, 3))) for _ in range(frames)]
    return items, ls.Ragged(), {}, lambda start, length: np.concatenate(items[start : start + length])


def causal(draw, make, frames, fps):
    phases, way = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from(["heads", "slices", "neither"]))
    hop = 4 // phases
    passes = {offset: make(len(range(offset, frames, 4))) for offset in range(0, 4, hop)}
    heads = make(len(range(0, frames, hop)))

    def window(start, length):
        if start % hop or length % 4 != 1 or (start >= 4 and way == "neither"):
            return None
        rows = passes[start % 4][start // 4 :][: 1 + length // 4].copy()
        if way == "heads" and start >= 4:
            rows[0] = heads[start // hop]
        return rows

    data = list(passes.values()) if phases > 1 else passes[0]
    return data, ls.Causal(4, phases, way == "slices"), {"heads": heads} if way == "heads" else {}, window


def segments(draw, make, frames, fps):
    size, prefixes = 1 + 4 * draw(st.integers(0, (frames - 1) // 4)), draw(st.booleans())
    starts = sorted(draw(st.sets(st.integers(0, frames - size), min_size=1, max_size=4)))
    stored = {start: make(1 + size // 4) for start in starts}

    def window(start, length):
        served = length == size or (prefixes and length < size and length % 4 == 1)
        return stored[start][: 1 + length // 4] if served and start in stored else None

    return np.concatenate(list(stored.values())), ls.Segments(size, starts, 4, prefixes), {}, window


@pytest.mark.parametrize("dtype", SUPPORTED)
@pytest.mark.parametrize("case", [per_frame, rate, static, ragged, causal, segments])
@settings(max_examples=5)
@given(data=st.data())
def test_every_window_is_the_plain_slice_and_stock_readers_see_the_same_bits(case, dtype, tmp_path, data):
    draw, url = data.draw, tmp_path / uuid.uuid4().hex
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    row_shape = draw(st.sampled_from([(3,), (), (2, 1, 3)]))
    frames = draw(st.sampled_from([14, 9, 1, 2, 17]))
    fps = draw(st.sampled_from([Fraction(30000, 1001), Fraction(25)]))
    values, timing, extra, window = case(
        draw, lambda rows: random_bits(rng, (rows, *row_shape), numpy_dtype(dtype)), frames, fps
    )
    options = {"compress": draw(st.booleans()), "chunk_rows": draw(st.sampled_from([3, 1, None]))}
    with mock.patch.object(shards, "SHARD_BYTES", draw(st.sampled_from([60, 1 << 20]))), ls.Writer(url) as writer:
        writer.add("c", {"x": ls.Stream(values, timing, **extra, **options)}, fps=fps, num_frames=frames)

    clip = ls.open(url)["c"]
    for length in range(1, frames + 1):
        expected = {start: window(start, length) for start in range(frames - length + 1)}
        assert clip.starts(length) == [start for start, rows in expected.items() if rows is not None]
        for start, rows in expected.items():
            if rows is None:
                with pytest.raises(ls.WindowError, match="clip 'c', stream 'x'"):
                    clip.read(start, length)
            else:
                assert same_bits(clip.read(start, length)["x"], rows)

    main = values if isinstance(values, np.ndarray) else np.concatenate(values) if case is ragged else values[0]
    by_zarr = zarr.open_array(clip.url("x"), mode="r")[...]
    by_xarray = xr.open_zarr(clip.url("x").removesuffix("/x"), chunks=None)["x"].values
    assert by_zarr.dtype == by_xarray.dtype == ("uint16" if dtype == "bfloat16" else dtype)
    assert by_zarr.tobytes() == by_xarray.tobytes() == main[: len(by_zarr)].tobytes()
    assert not main[len(by_zarr) :].tobytes().strip(b"\0")


@pytest.mark.parametrize("compress", [True, False])
def test_a_step_skips_frames_and_keeps_the_sound_of_the_whole_span(tmp_path, compress):
    rows, wave = np.arange(60).reshape(30, 2), np.arange(120, dtype=np.float32)
    streams = {"x": ls.Stream(rows, chunk_rows=4, compress=compress), "audio": ls.Stream(wave, ls.Rate(100))}
    with mock.patch.object(shards, "SHARD_BYTES", 100), ls.Writer(tmp_path) as writer:
        writer.add("c", streams, fps=25)
    clip = ls.open(tmp_path)["c"]
    for step in (2, 3, 9):
        assert clip.starts(3, step=step) == list(range(30 - 2 * step))
        for start in clip.starts(3, step=step):
            window = clip.read(start, 3, step=step)
            assert same_bits(window["x"], rows[start::step][:3])
            assert same_bits(window["audio"], wave[4 * start : 4 * (start + 2 * step + 1)])


def test_ragged_offsets_count_from_the_window(tmp_path):
    with ls.Writer(tmp_path) as writer:
        writer.add("c", {"boxes": ls.Stream(np.arange(6.0), ls.Ragged(), offsets=[0, 1, 1, 4, 6])}, fps=25)
    window = ls.open(tmp_path)["c"].read(1, 3)
    assert window["boxes"].tolist() == [1, 2, 3, 4, 5]
    assert window["boxes_offsets"].tolist() == [0, 0, 3, 5]


def test_text_drops_zero_padding_keeps_other_padding_and_comes_with_a_mask(tmp_path):
    text = np.ones((512, 64), np.float32)
    zero_padded = np.where(np.arange(512)[:, None] < 7, text, np.float32(0))
    with ls.Writer(tmp_path) as writer:
        writer.add("zero", {"text": ls.Stream(zero_padded, ls.Static())}, fps=25, num_frames=1)
        writer.add("other", {"text": ls.Stream(text, ls.Static(), tokens=7)}, fps=25, num_frames=1)
    store = ls.open(tmp_path)
    for clip_id, values, stored_rows in (("zero", zero_padded, 7), ("other", text, 512)):
        window = store[clip_id].read()
        assert same_bits(window["text"], values)
        assert window["text_mask"].tolist() == [True] * 7 + [False] * 505
        assert zarr.open_array(store[clip_id].url("text"), mode="r").shape == (stored_rows, 64)
