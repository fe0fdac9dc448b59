import cv2
import numpy as np
import pytest

from latentstore.errors import MediaError, UsageError
from latentstore.media import Cut, Framing, open_lip_masks, open_video
from tests.support.clips import write_lossless, write_video


def face(nose_bottom, chin, left, right, size=40):
    labels = np.zeros((size, size), np.uint8)
    labels[2 : chin + 1, left : right + 1] = 1
    labels[nose_bottom - 2 : nose_bottom + 1, left + 1 : left + 3] = 2
    return labels


def lip_masks(tmp_path, labels, count=None, cut=None, scale=1.2, **framing):
    clip = write_video(tmp_path / "a.mp4", count or len(labels), size=(40, 40))
    path = write_lossless(tmp_path / "a.mkv", np.stack(labels))
    with open_video(clip, Framing(**framing), cut) as video, open_lip_masks(path, video, scale=scale) as side:
        masks = side.take(side.num_frames)
        side.finish()
    return masks


def boxes(masks):
    """Top, bottom, left and right of each mask, which must be a full rectangle."""
    found = [(rows.min(), rows.max(), columns.min(), columns.max()) for rows, columns in map(np.nonzero, masks)]
    assert [(b - t + 1) * (r - left + 1) for t, b, left, r in found] == masks.sum(axis=(1, 2)).tolist()
    return found


def test_boxes_grow_round_half_to_even_and_stay_in_the_picture(tmp_path):
    # Rows 20..29: 24.5 ± 6 is 18.5 and 30.5. Columns 11..30: 20.5 ± 12 is 8.5 and 32.5.
    labels = [face(20, 29, 11, 30), face(21, 30, 10, 29), face(30, 39, 0, 39)]
    assert boxes(lip_masks(tmp_path, labels)) == [(18, 30, 8, 32), (20, 32, 8, 32), (28, 39, 0, 39)]
    assert boxes(lip_masks(tmp_path, labels[:1], scale=2)) == [(14, 34, 0, 39)]


def test_frames_without_a_box_interpolate_and_hold(tmp_path):
    empty, noseless, nose_at_chin = np.zeros((40, 40), np.uint8), np.ones((40, 40), np.uint8), face(29, 29, 5, 30)
    labels = [empty, face(20, 29, 11, 30), noseless, nose_at_chin, empty, face(21, 30, 10, 29), empty]
    # The top goes 18, 18.5, 19, 19.5, 20.
    tops, bottoms = [18, 18, 18, 19, 20, 20, 20], [30, 30, 30, 31, 32, 32, 32]
    expected = [(top, bottom, 8, 32) for top, bottom in zip(tops, bottoms, strict=True)]
    assert boxes(lip_masks(tmp_path, labels)) == expected
    assert boxes(lip_masks(tmp_path, labels, cut=Cut(0.08, 0.2))) == expected[2:5]
    assert boxes(lip_masks(tmp_path, labels, count=4)) == expected[:4]
    assert boxes(lip_masks(tmp_path, labels, count=20)) == boxes(lip_masks(tmp_path, labels, count=8)) == expected


def test_masks_are_drawn_in_label_pixels_and_resized_by_nearest_neighbour(tmp_path):
    drawn = np.zeros((50, 50), np.uint8)
    drawn[18:31, 8:33] = 1
    masks = lip_masks(tmp_path, [face(20, 29, 11, 30, size=50)], sizes=((37, 91),), fit="stretch")
    assert np.array_equal(masks[0], cv2.resize(drawn, (91, 37), interpolation=cv2.INTER_NEAREST))


def test_a_clip_with_no_box_fails(tmp_path):
    with pytest.raises(MediaError, match=r"a\.mkv: no frame has a face"):
        lip_masks(tmp_path, [np.ones((40, 40), np.uint8)] * 3)
    with pytest.raises(UsageError, match="1 or more"):
        lip_masks(tmp_path, [face(20, 29, 11, 30)], scale=0.9)
