from fractions import Fraction

import av
import numpy as np
import pytest

from latentstore.errors import MediaError
from latentstore.media import Cut, open_video
from tests.support.clips import frame_numbers, numbered_frames, read_clip, write_video

COLOUR = np.array([200, 60, 110])
WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}  # Of red and blue, by H.273's numbers.


def write_flat(path, rgb, matrix, full=False, bits=8, size=(32, 32), **tags):
    """One frame of the signal `rgb` (0..1), made YUV by the standard's own formula."""
    red, blue = WEIGHTS[matrix]
    luma = np.dot(rgb, [red, 1 - red - blue, blue])
    chroma = np.array([(rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    codes = np.array([luma * 255, *(chroma * 255 + 128)] if full else [luma * 219 + 16, *(chroma * 224 + 128)])
    pix_fmt = "yuv420p" if bits == 8 else "yuv420p10le"
    frame = av.VideoFrame(size[1], size[0], pix_fmt)
    for plane, code in zip(frame.planes, codes * 2 ** (bits - 8), strict=True):
        np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = round(code)

    def configure(stream):
        for tag, value in tags.items():
            setattr(stream.codec_context, tag, value)

    return write_video(path, [frame], pix_fmt=pix_fmt, options={"qp": "0"}, configure=configure)


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("matrix", WEIGHTS)
def test_tagged_matrices_and_ranges_give_the_true_colour(tmp_path, matrix, full, bits):
    path = write_flat(tmp_path / "a.mp4", COLOUR / 255, matrix, full, bits, colorspace=matrix, color_range=1 + full)
    assert np.abs(read_clip(path)[0] - COLOUR).max() <= 3


@pytest.mark.parametrize("tags", [{}, {"colorspace": 3}])
@pytest.mark.parametrize("size", [(32, 32), (720, 1280)])
def test_untagged_files_are_limited_range_bt601_at_any_size(tmp_path, size, tags):
    assert np.abs(read_clip(write_flat(tmp_path / "a.mp4", COLOUR / 255, 6, size=size, **tags))[0] - COLOUR).max() <= 3


@pytest.mark.parametrize("name", ["tc_601_full.mp4", "tc_709_full.mp4"])
def test_real_full_range_files_follow_their_matrix(media, name):
    with av.open(media / "awkward" / name) as container:
        frame = next(container.decode())
    y, u, v = (np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width].astype(float) for p in frame.planes)
    red, blue = WEIGHTS[6 if "601" in name else 1]
    r, b = y[::2, ::2] + (2 - 2 * red) * (v - 128), y[::2, ::2] + (2 - 2 * blue) * (u - 128)
    expected = np.dstack([r, (y[::2, ::2] - red * r - blue * b) / (1 - red - blue), b]).clip(0, 255)
    ours = read_clip(media / "awkward" / name, Cut(end_seconds=0.03))[0][0, ::2, ::2]
    assert np.abs(ours - expected).mean() < 1


@pytest.mark.parametrize(
    ("transfer", "signals"),
    # Black, 26 nits (18% grey), 203 nits (white) and 1000 nits, from the tables of BT.2408.
    [(16, [0, 0.38, 0.58, 0.75]), (18, [0, 0.38, 0.75, 1])],
)
def test_hdr_keeps_midtones_and_rolls_off_highlights(tmp_path, transfer, signals):
    levels = []
    for signal in signals:
        tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
        frames, video = read_clip(write_flat(tmp_path / "a.mp4", np.full(3, signal), 9, bits=10, **tags))
        assert np.ptp(frames) <= 2
        assert "HDR" in video.notes[0]
        levels.append(frames.mean())
    assert levels[:2] == pytest.approx([0, 255 * (26 / 203) ** (1 / 2.4)], abs=3)
    assert 215 < levels[2] < levels[3] - 10 < 245


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_and_flip_tags_are_applied(tmp_path, turns, flip):
    stored = numbered_frames([0b10111], (32, 64))
    path = write_video(tmp_path / "a.mp4", stored, configure=lambda s: s.set_display_rotation(90 * turns, hflip=flip))
    expected = np.rot90(stored, turns, axes=(1, 2))[:, :, :: -1 if flip else 1]
    frames, video = read_clip(path, Cut(crop=(0, 8, 24, 16)))
    assert video.source_size == expected.shape[1:3]
    assert np.abs(frames.astype(int) - expected[:, 8:24, :24]).max() < 12
    pytest.importorskip("decord")
    if flip:
        with pytest.raises(MediaError, match="flip tag"):
            read_clip(path, decoder="decord")
    else:
        assert frame_numbers(read_clip(path, decoder="decord")[0]) == frame_numbers(expected)


@pytest.mark.parametrize(("aspect", "degrees", "size"), [(2, 0, (32, 96)), ("2/3", 0, (32, 32)), (2, 90, (96, 32))])
def test_pixels_are_made_square(tmp_path, aspect, degrees, size):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_rotation(degrees)

    frames, _ = read_clip(write_video(tmp_path / "a.mp4", 5, size=(32, 48), configure=configure))
    assert frames.shape[1:3] == size
    assert frame_numbers(np.rot90(frames, -degrees // 90, axes=(1, 2))) == list(range(5))


def test_grey_with_odd_sides_keeps_its_levels(tmp_path):
    grey = np.arange(2 * 15 * 17, dtype=np.uint8).reshape(2, 15, 17)
    frames, _ = read_clip(write_video(tmp_path / "a.mkv", grey, codec="ffv1", pix_fmt="gray"))
    assert np.array_equal(frames, np.repeat(grey[..., None], 3, axis=3))


@pytest.mark.parametrize(("name", "codec", "pix_fmt"), [("a.mov", "png", "rgba"), ("a.webm", "libvpx-vp9", "yuva420p")])
def test_transparency_is_laid_over_black(tmp_path, name, codec, pix_fmt):
    rgba = np.full((32, 48, 4), 200, np.uint8)
    rgba[..., 3] = np.repeat([0, 128, 255], 16)
    frame = av.VideoFrame.from_ndarray(rgba, format="rgba")
    frames, video = read_clip(write_video(tmp_path / name, [frame], codec=codec, pix_fmt=pix_fmt))
    assert frames[0, 16, 8::16, 0].tolist() == pytest.approx([0, 100, 200], abs=4)
    assert "alpha" in video.notes[0]


def test_a_size_change_keeps_the_first_size(tmp_path):
    parts = [(range(5), (32, 32)), (range(5, 10), (96, 64))]
    data = [write_video(tmp_path / "a.h264", numbered_frames(*part)).read_bytes() for part in parts]
    (tmp_path / "b.h264").write_bytes(b"".join(data))
    frames, video = read_clip(tmp_path / "b.h264")
    assert frames.shape == (10, 32, 32, 3)
    assert frame_numbers(frames) == list(range(10))
    assert "size changes" in video.notes[0]


def test_a_frame_past_the_size_limit_is_refused_when_opened(tmp_path):
    path = write_video(tmp_path / "a.mkv", np.zeros((1, 2, 16_386), np.uint8), codec="ffv1", pix_fmt="gray")
    with pytest.raises(MediaError, match="16386x2 is past the limit"):
        open_video(path)
