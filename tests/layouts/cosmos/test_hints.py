import collections

import numpy as np
import pytest

from latentstore.layouts.cosmos import hints, rle, segments, sizes
from latentstore.layouts.cosmos.skeletons import draw_skeletons
from latentstore.training.draws import Draws, mix
from tests.layouts.cosmos import reference as ref


def draws(make, count=4000):
    return [make(Draws(mix(seed))) for seed in range(count)]


def shares(values):
    return {key: count / len(values) for key, count in collections.Counter(values).items()}


def test_random_settings_fill_their_ranges_and_stay_inside():
    edges, blurs = draws(hints.Edge.drawn), draws(hints.Vis.drawn)
    assert {edge.low for edge in edges} == set(range(20, 100))
    assert {edge.high - edge.low for edge in edges} == set(range(50, 150))
    assert {blur.shrink for blur in blurs} == {1, 2, 3, 4} and {blur.down for blur in blurs} == set(range(4, 18))
    bilateral = np.array([blur.bilateral for blur in blurs if blur.bilateral])
    assert (bilateral.min(0).tolist(), bilateral.max(0).tolist()) == ([15, 100, 50, 1], [49, 299, 149, 3])
    kernels, sigmas = zip(*(blur.gaussian for blur in blurs if blur.gaussian), strict=True)
    assert set(kernels) == {21, 23, 25, 27, 29} and 10.5 <= min(sigmas) < 10.6 and 14.4 < max(sigmas) <= 14.5
    kinds = shares([(bool(blur.bilateral), bool(blur.gaussian)) for blur in blurs])
    assert kinds == pytest.approx({(True, False): 0.5, (False, True): 0.3, (True, True): 0.2}, abs=0.03)
    downs = shares([each.down for each in draws(hints.Upscale.drawn)])
    assert downs == pytest.approx({6: 0.3, 3: 0.5, 2: 0.2}, abs=0.03)


def test_a_random_crop_lies_anywhere_in_the_picture():
    frames = np.zeros((1, 706, 1283, 3), np.uint8)
    frames[0, :3, :4, 0] = np.arange(12).reshape(3, 4)
    crops = [each.crop(frames) for each in draws(hints.Upscale.drawn, 300)]
    assert {(crop.shape, crop[0, 0, 0, 0]) for crop in crops} == {((1, 704, 1280, 3), n) for n in range(12)}


def test_from_none_to_a_hundred_objects_are_drawn_and_none_is_black():
    assert {len(chosen) for chosen in draws(lambda rng: segments.drawn_objects(3, rng), 100)} == {0, 1, 2, 3}
    many = draws(lambda rng: segments.drawn_objects(130, rng), 600)
    assert (min(map(len, many)), max(map(len, many))) == (0, 100) and set().union(*many) == set(range(130))
    assert min(max(colour) for chosen in many for colour in chosen.values()) >= 50
    assert len(set(segments.all_objects(130).values())) == 130


def test_every_target_size_is_the_layouts():
    for resolution in ref.SIZES:
        for size in [(100, width) for width in range(20, 300, 7)]:
            label = sizes.aspect_label(size)
            assert (label, *sizes.target_size(resolution, label)) == ref.target(resolution, *size)
    assert sizes.fitted((5, 128), (192, 320)) == (13, 320)


@pytest.mark.parametrize("size", [(3, 10), (4, 10), (9, 3), (9, 7)])
def test_padding_reflects_unless_it_is_too_large_to(size):
    frames = np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)
    np.testing.assert_array_equal(sizes.padded(frames, (9, 10)).transpose(3, 0, 1, 2), ref.finish(frames, *size, 9, 10))


@pytest.mark.parametrize("density", [0, 0.002, 0.5, 0.998, 1])
def test_run_lengths_survive_the_cut_into_frames(density):
    flat = np.random.default_rng(1).random(40 * 150) < density
    frames, firsts, lengths = rle.frame_runs(rle.decode_counts(ref.rle_text(flat)), 150)
    masks = np.zeros((40, 150), bool)
    for frame, first, length in zip(frames, firsts, lengths, strict=True):
        masks[frame, first : first + length] = True
    np.testing.assert_array_equal(masks.ravel(), flat)
    assert rle.encode_counts(rle.counts_of(frames * 150 + firsts, lengths, flat.size)) == ref.rle_text(flat)


def test_each_bone_joins_the_right_points():
    rng = np.random.default_rng(2)
    for _ in range(20):
        person = rng.random((133, 3)).astype(np.float32) * np.float32([1.2, 1.2, 2]) - np.float32(0.1)
        [drawing] = draw_skeletons(person[None], np.array([0, 1]), (500, 700))
        np.testing.assert_array_equal(drawing.any(2), ref.skeleton_pixels([{"body-keypoints": person}], 500, 700))
