"""Scheduling, shown with dct, whose every window must equal a fresh encode bit for bit."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentstore.errors import MediaError, UsageError
from latentstore.timeline import HEADS, valid_starts
from tests.encoders.driving import FPS, noise, run_clip, vae, window

MODES = st.fixed_dictionaries({"phases": st.sampled_from([1, 2, 4]), "heads": st.booleans()}) | st.fixed_dictionaries(
    {"mode": st.just("segments"), "length": st.sampled_from([1, 5, 9]), "hop": st.none() | st.integers(1, 12)}
)


@settings(max_examples=80)
@given(MODES, st.integers(1, 26), st.integers(1, 9), st.integers(1, 4), st.sampled_from([None, 2, 3]), st.booleans())
def test_every_stored_window_is_a_fresh_encode(mode, count, step, batch, mask_axes, mask_first_frame):
    frames = noise(max(count, mode.get("length", 1)), 8, 16)
    moving = noise(len(frames), 8, 16, seed=1)[..., 0] % 2
    keep = {None: None, 2: moving[0], 3: moving}[mask_axes]
    encoder = vae("dct", batch=batch, mask_first_frame=mask_first_frame, **mode)
    parts, timing = run_clip(encoder, frames, keep, step)
    assert sum(values.nbytes for values in parts.values()) == encoder.estimate_bytes(len(frames), FPS, (8, 16))
    assert valid_starts(timing, 1, len(frames), HEADS in parts)
    for length in (1, 5, 9):
        for start in valid_starts(timing, length, len(frames), HEADS in parts):
            cut = slice(start, start + length)
            fresh = encoder.encode_window(frames[cut], keep[cut] if mask_axes == 3 else keep)
            np.testing.assert_array_equal(window(parts, timing, start, length), fresh)


@pytest.mark.parametrize(("count", "starts"), [(81, (0,)), (100, (0, 19)), (162, (0, 81)), (170, (0, 81, 89))])
def test_segments_end_flush_with_the_clip(count, starts):
    assert run_clip(vae("dct", mode="segments"), noise(count, 8, 8))[1].first_frames == starts


def test_a_caller_may_reuse_its_buffer():
    frames, buffer, rows = noise(9), noise(1), []
    run = vae("dct", mode="segments", length=9).start(FPS)
    for frame in frames:
        buffer[0] = frame
        rows += run.push(buffer)
    np.testing.assert_array_equal((rows + run.finish())[0].values, vae("dct").encode_window(frames))


@pytest.mark.parametrize("mode", [{"phases": 2}, {"mode": "segments", "length": 9, "batch": 2}])
def test_memory_does_not_grow_with_the_clip(mode):
    def peak(pushes):
        run, frames = vae("dct", **mode).start(FPS), noise(8, 64, 64)
        tracemalloc.start()
        try:
            for _ in range(pushes):
                run.push(frames)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < 1.3 * peak(10)


def test_a_clip_shorter_than_a_segment_points_to_min_frames():
    with pytest.raises(MediaError, match=r"75 frames.*min_frames = 81"):
        run_clip(vae("dct", mode="segments"), noise(75))


def test_frames_that_cannot_be_encoded_are_refused():
    with pytest.raises(MediaError, match=r"\[241, 320\].*size = \[240, 320\] or \[248, 320\]"):
        run_clip(vae("dct"), noise(1, 241, 320))
    with pytest.raises(MediaError, match="no frames"):
        vae("dct").start(FPS).finish()
    with pytest.raises(MediaError, match="other than 0"):
        run_clip(vae("dct"), noise(1), np.full((16, 24), 255, np.uint8))
    with pytest.raises(MediaError, match=r"mask is \[8, 8\]"):
        run_clip(vae("dct"), noise(1), np.ones((8, 8), np.uint8))
    with pytest.raises(UsageError, match="uint8"):
        run_clip(vae("dct"), noise(1) / 255)
    with pytest.raises(UsageError, match="nearest are 5 and 9"):
        vae("dct").encode_window(noise(7))
    run = vae("dct").start(FPS)
    run.push(noise(2))
    with pytest.raises(MediaError, match=r"frame 2 is \(8, 8\)"):
        run.push(noise(1, 8, 8))
