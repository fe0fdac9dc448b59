import cv2
import numpy as np
import pytest

from latentstore.errors import MediaError, UsageError
from latentstore.media import Cut, Framing
from tests.support.clips import read_clip, write_video

SOURCE = np.random.default_rng(0).integers(1, 256, (1, 40, 80, 3), np.uint8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("geometry") / "a.mov", SOURCE, codec="png", pix_fmt="rgb24")


@pytest.mark.parametrize("size", [(17, 33), (100, 90)])
@pytest.mark.parametrize(("interpolation", "flag"), [("linear", cv2.INTER_LINEAR), ("cubic", cv2.INTER_CUBIC)])
def test_stretch_is_exactly_cv2_resize(path, size, interpolation, flag):
    frames, _ = read_clip(path, sizes=(size,), fit="stretch", interpolation=interpolation)
    assert np.array_equal(frames[0], cv2.resize(SOURCE[0], size[::-1], interpolation=flag))


def test_crop_keeps_the_middle_and_area_averages(path):
    frames, _ = read_clip(path, sizes=((10, 10),))
    assert np.abs(frames[0] - SOURCE[0, :, 20:60].reshape(10, 4, 10, 4, 3).mean(axis=(1, 3))).max() <= 0.5


def test_pad_centres_on_black(path):
    frames, _ = read_clip(path, sizes=((80, 80),), fit="pad")
    assert np.array_equal(frames, np.pad(SOURCE, ((0, 0), (20, 20), (0, 0), (0, 0))))


def test_a_manifest_crop_comes_before_the_fit(path):
    assert np.array_equal(read_clip(path, Cut(crop=(5, 3, 21, 9)))[0], SOURCE[:, 3:12, 5:26])
    assert np.array_equal(read_clip(path, Cut(crop=(5, 3, 21, 9)), sizes=((9, 9),))[0], SOURCE[:, 3:12, 11:20])
    with pytest.raises(MediaError, match="outside the 80x40 picture"):
        read_clip(path, Cut(crop=(60, 0, 21, 9)))


def test_of_several_sizes_the_nearest_in_shape_then_in_area_is_taken(path):
    sizes = ((56, 56), (8, 16), (32, 64), (128, 256), (64, 32))
    assert read_clip(path, sizes=sizes)[1].size == (32, 64)
    assert read_clip(path, Cut(crop=(0, 0, 22, 40)), sizes=sizes)[1].size == (64, 32)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Cut, {"start_seconds": -1}),
        (Cut, {"start_seconds": float("nan")}),
        (Cut, {"start_seconds": 2, "end_seconds": 2}),
        (Cut, {"crop": (0, 0, 0, 4)}),
        (Cut, {"crop": (0, 0, 4)}),
        (Framing, {"fit": "fill"}),
        (Framing, {"fps": 5000}),
        (Framing, {"sizes": ((20_000, 2),)}),
    ],
)
def test_bad_settings_fail_at_construction(kind, arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))[:4]):
        kind(**arguments)
