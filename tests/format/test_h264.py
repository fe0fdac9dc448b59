import io
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import zarr
from zarr.codecs import Crc32cCodec

from latentstore.errors import CorruptDataError, FormatError, UsageError
from latentstore.format import h264
from latentstore.format.zarr_codec import H264Codec
from tests.support.clips import frame_numbers, numbered_frames

REAL = ["grid_bbaf2n.mpg", "grid_lbax4n.mpg", "grid_swiz3n.mpg", "bbb_720p.mp4", "nasa_13013.mp4", "mdn_friday.mp4"]


def decode(data, size, wanted):
    out = np.full((len(wanted), *size, 3), 7, np.uint8)
    h264.decode_into(data, out, wanted)
    return out


def noise(count=16, size=(48, 64)):
    return np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 9), (17, 1), (33, 47), (361, 641), (2, 4096)])
def test_any_size_keeps_its_colour(size):
    colours = np.array([[200, 30, 60], [0, 0, 0], [255, 255, 255], [10, 240, 128]], np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (4, *size, 3))
    assert np.abs(decode(h264.encode(frames, 12), size, range(4)).astype(int) - frames).max() <= 3


@pytest.mark.parametrize("wanted", [range(1), range(15, 16), range(3, 9), range(1, 16, 5), range(14, 2, -3), range(0)])
def test_pixels_do_not_depend_on_the_range_asked(wanted):
    data = h264.encode(noise(), 12)
    whole = decode(data, (48, 64), range(16))
    assert np.array_equal(decode(np.frombuffer(data, np.uint8), (48, 64), wanted), whole[list(wanted)])


def test_writes_into_a_strided_view():
    out = np.zeros((8, 32, 32, 3), np.uint8)
    h264.decode_into(memoryview(h264.encode(numbered_frames(16, (32, 32)), 12)), out[::2], range(5, 9))
    assert frame_numbers(out[::2]) == [5, 6, 7, 8]
    assert not out[1::2].any()


def test_a_chunk_is_a_tagged_closed_group_that_ffmpeg_plays():
    frames = numbered_frames(40) // np.array([1, 2, 3], np.uint8)
    with av.open(io.BytesIO(h264.encode(frames, 12)), format="h264") as container:
        played = list(container.decode())
    assert [frame.key_frame for frame in played] == [True] + [False] * 39
    assert (played[0].colorspace, played[0].color_range) == (6, 1)
    assert np.abs(np.stack([frame.to_ndarray(format="rgb24") for frame in played]).astype(int) - frames).mean() < 2


@pytest.mark.parametrize("size", [(48, 64), (50, 70), (17, 130)])
def test_threads_get_the_same_bytes_and_pixels(size):
    def round_trip(_):
        data = h264.encode(noise(16, size), 12)
        return data, decode(data, size, range(16)).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(round_trip, range(8)))) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")
def test_no_thread_pool_is_started_that_a_fork_could_inherit():
    script = """
import os, av, cv2, numpy as np
from latentstore.format import h264
cv2.setNumThreads(4)
frames = np.zeros((2, 720, 1280, 3), np.uint8)
before = len(os.listdir("/proc/self/task"))
h264.decode_into(h264.encode(frames, 12), frames, range(2))
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0\n"


def test_what_cannot_be_decoded_is_an_error():
    data = h264.encode(noise(), 12)
    for damaged in (b"", b"not video", data[: len(data) // 2], data[:-200], data[40:]):
        with pytest.raises(CorruptDataError):
            decode(damaged, (48, 64), range(16))
    with pytest.raises(CorruptDataError, match="ends after 16 frames"):
        decode(data, (48, 64), range(17))
    with pytest.raises(CorruptDataError, match="64x48"):
        decode(data, (32, 32), range(1))


def test_decoding_stops_at_the_last_wanted_frame():
    data = h264.encode(noise(), 12)
    assert np.array_equal(decode(data[: len(data) // 2], (48, 64), range(4)), decode(data, (48, 64), range(4)))


def test_wrong_input_is_refused():
    with pytest.raises(UsageError, match="float32"):
        h264.encode(noise().astype(np.float32), 12)
    with pytest.raises(UsageError, match="crf = 52"):
        H264Codec(52)
    with pytest.raises(FormatError, match="upgrade"):
        H264Codec.from_dict({"configuration": {"crf": 12, **h264.COLOUR, "matrix": "bt2020"}})


def test_stock_zarr_reads_shards_through_the_entry_point(tmp_path):
    frames = numbered_frames(20, (31, 33))
    shape = frames.shape[1:]
    zarr.create_array(
        tmp_path,
        data=frames,
        chunks=(8, *shape),
        shards=(32, *shape),
        serializer=H264Codec(14),
        compressors=Crc32cCodec(),
    )
    inner = json.loads((tmp_path / "zarr.json").read_text())["codecs"][0]["configuration"]["codecs"]
    assert inner[0] == {"name": "latentstore.h264", "configuration": {"crf": 14, **h264.COLOUR}}
    assert frame_numbers(zarr.open_array(tmp_path)[5:19]) == list(range(5, 19))


def test_stock_zarr_pads_a_short_last_chunk_with_black(tmp_path):
    shape = (8, 32, 32, 3)
    array = zarr.create_array(
        tmp_path, shape=shape, chunks=shape, dtype="uint8", serializer=H264Codec(), compressors=None
    )
    (tmp_path / "c/0/0/0").mkdir(parents=True)
    (tmp_path / "c/0/0/0/0").write_bytes(h264.encode(numbered_frames([4, 5, 6], (32, 32)), 12))
    assert frame_numbers(array[:3]) == [4, 5, 6]
    assert not array[3:].any()


@pytest.mark.parametrize("name", REAL)
def test_real_clips_reach_40_db(media, name):
    errors = []
    with av.open(media / name) as container:
        source = (frame.to_ndarray(format="rgb24") for frame in container.decode(container.streams.best("video")))
        while chunk := list(itertools.islice(source, 16)):
            back = decode(h264.encode(np.stack(chunk), 12), chunk[0].shape[:2], range(len(chunk)))
            errors += [np.square(a.astype(np.float32) - b).mean() for a, b in zip(chunk, back, strict=True)]
    assert 10 * np.log10(255**2 / np.mean(errors)) >= 40
