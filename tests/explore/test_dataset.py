import asyncio
import pickle
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import latentstore as ls
from tests.explore.samples import FRAMES, PULSE_FRAME, talk, timings
from tests.support.clips import frame_numbers
from tests.support.stores import flip_byte, shard_file, write_rows

WRITTEN = talk()


def test_every_stream_has_the_values_that_were_written(samples):
    data = samples["talk"].to_xarray()
    for name, stream in talk().items():
        expected = stream.data.astype(np.float32) if name == "latents" else stream.data
        np.testing.assert_array_equal(data[name].values, expected, strict=True)
    np.testing.assert_array_equal(data.latents_heads.values, talk()["latents"].heads.astype(np.float32), strict=True)
    assert data.text_emb_mask.values.tolist() == [True] * 5 + [False] * 11


@pytest.mark.parametrize("name", ["phased", "phased_heads", "phased_phase3", "headless", "segments", "boxes", "time"])
def test_a_row_is_at_the_time_of_its_last_frame(samples, name):
    variable = samples["timings"].to_xarray()[name]
    stamps = variable.values.reshape(len(variable), -1)[:, 0]
    assert variable[variable.dims[0]].values.tolist() == [frame / 25 for frame in stamps.tolist()]


def test_sound_and_pictures_share_one_clock(samples):
    data = samples["talk"].to_xarray()
    onset = float((abs(data.audio) > 0.25).idxmax())
    assert frame_numbers([data.frames.sel(time=onset, method="nearest").values]) == [PULSE_FRAME]
    assert samples["sound"].to_xarray().audio_time.values[8000] == 0.5


def test_equal_axes_line_up_and_a_stream_may_be_called_time(samples):
    data = samples["talk"].to_xarray()
    assert (data.frames * data.masks).shape == data.frames.shape
    assert data.latents.dims == ("latents_time", "latents_channel", "latents_y", "latents_x")
    np.testing.assert_array_equal(samples["timings"].to_xarray()["time"].values, timings()["time"])


def test_one_call_cuts_every_stream_to_the_window_that_read_gives(samples):
    clip = samples["talk"]
    cut, window = clip.to_xarray().latentstore.between(28 / 25, 28 / 25 + 17 / 25), clip.read(28, 17)
    for name in ("frames", "masks", "audio", "audio_emb", "text_emb"):
        np.testing.assert_array_equal(cut[name].values, window[name])
    assert cut.latents.values[:, 0, 0, 0].tolist() == [28, 32, 36, 40, 44]
    assert cut.audio.latentstore.between(9, 10).values.shape == (0,)


def test_a_span_takes_rows_from_each_overlapping_segment_and_each_ragged_frame(samples):
    cut = samples["timings"].to_xarray().latentstore.between(11 / 25, 15 / 25)
    assert cut.segments.values[:, :2, 0, 0].tolist() == [[12, 0], [12, 12]]
    assert cut.segments_segment.values.tolist() == [0, 12]
    assert cut.boxes.values[:, 0].tolist() == [11, 11, 13, 14, 14]


@pytest.mark.parametrize("span", [(2, 1), ("1", 2), (float("nan"), 1)])
def test_a_span_must_be_two_numbers_in_order(samples, span):
    with pytest.raises(ls.UsageError, match="not a span"):
        samples["talk"].to_xarray().latentstore.between(*span)


def indexers(size):
    index = st.integers(-size, size - 1)
    # xarray itself fails on an empty slice that runs backwards.
    slices = st.slices(size).filter(lambda key: (key.step or 1) > 0 or range(size)[key])
    return index | slices | st.lists(index, min_size=1, max_size=6)


@settings(max_examples=120)
@given(data=st.data(), name=st.sampled_from(["frames", "text_emb", "audio"]))
def test_any_indexing_equals_that_of_an_array_in_memory(samples, data, name):
    lazy = samples["talk"].to_xarray()[name].variable
    key = tuple(data.draw(indexers(size)) for size in lazy.shape)
    expected = xr.Variable(lazy.dims, WRITTEN[name].data)[key].values
    np.testing.assert_array_equal(lazy[key].values, expected, strict=True)


def test_opening_fetches_no_chunk_and_a_slice_only_its_own(watched):
    _, proxy = watched
    data = xr.open_dataset(
        proxy.url, engine="latentstore", clip="talk", storage_options=proxy.options | {"hedge": False}
    )
    cut = data.latentstore.between(1, 2)
    assert repr(cut) and cut._repr_html_()
    assert proxy.requests and not [request for request in proxy.requests if "/c/" in request.path]
    chunk = 4 * 64 * 64 * 3 + 4
    for rows, expected in ((slice(8, 16), [2 * chunk]), (slice(0, None, 50), [chunk] * 3), ([99, 1, 2], [chunk] * 2)):
        proxy.clear()
        assert frame_numbers(data.frames[rows].values) == np.arange(FRAMES)[rows].tolist()
        assert [request.bytes for request in proxy.requests] == expected


def test_reading_works_inside_a_running_event_loop(watched):
    async def cell():
        data = xr.open_dataset(proxy.url, engine="latentstore", clip="talk", storage_options=proxy.options)
        return float(data.latents[:, 0].mean())

    _, proxy = watched
    assert asyncio.run(cell()) == 50


def test_dask_follows_the_stored_chunks_and_survives_pickling(samples):
    data = xr.open_dataset(samples.url, engine="latentstore", clip="talk", chunks={})
    assert data.chunks["time"] == (16,) * 6 + (5,)  # whole chunks of the frames (4 rows) and of audio_emb (16)
    assert float(pickle.loads(pickle.dumps(data.frames.mean())).compute()) == WRITTEN["frames"].data.mean()
    assert samples["talk"].to_xarray(chunks={"time": 48}).masks.chunks[0] == (48, 48, 5)


def test_dask_does_not_mistake_one_version_of_a_clip_for_another(tmp_path):
    write_rows(tmp_path, ["a"], 1)
    old = ls.open(tmp_path)["a"].to_xarray(chunks={})
    write_rows(tmp_path, ["a"], 5, mode="replace")
    assert int((ls.open(tmp_path)["a"].to_xarray(chunks={}).x - old.x).max()) == 4
    assert int(xr.open_dataset(tmp_path, engine="latentstore", clip="a", version=1).x.max()) == 1


def test_attributes_hold_provenance_and_bfloat16_plots(samples):
    data = samples["talk"].to_xarray()
    assert data.latents.attrs["provenance.model.name"] == "someone/vae"
    assert (data.latents.attrs["stored_dtype"], data.attrs["meta.sync_c"], data.attrs["fps"]) == ("bfloat16", 8.5, "25")
    [line] = data.latents[:, 0].mean(["latents_y", "latents_x"]).plot(ax=Figure().subplots())
    np.testing.assert_allclose(line.get_ydata(), line.get_xdata() * 25)


def test_the_engine_asks_for_a_clip_and_drops_variables(samples):
    with pytest.raises(ls.UsageError, match="holds 4; pass its id, such as clip="):
        xr.open_dataset(samples.url, engine="latentstore")
    assert "frames" not in xr.open_dataset(samples.url, engine="latentstore", clip="talk", drop_variables="frames")


def test_damage_is_an_error_and_not_a_fill_value(tmp_path):
    write_rows(tmp_path, ["a"], 1)
    clip = ls.open(tmp_path)["a"]
    flip_byte(shard_file(clip, "x"), 3)
    with pytest.raises(ls.CorruptDataError):
        clip.to_xarray().load()


def test_listing_xarrays_engines_does_not_load_the_store():
    code = "import sys, xarray; assert 'latentstore' in xarray.backends.list_engines(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"latentstore.store", "matplotlib", "torch"} & set(loaded)
