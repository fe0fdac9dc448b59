import collections

import numpy as np
import pytest
from scipy.stats import chisquare

import latentstore as ls
from latentstore.format import segment_writer
from tests.training.numbered import check_sample, windows, write_numbered


def epochs(dataset, count):
    for epoch in range(count):
        dataset.set_epoch(epoch)
        yield from dataset.__getitems__(range(len(dataset)))


def ids(dataset):
    return {sample["clip_id"] for sample in dataset}


def test_a_clips_valid_starts_are_equally_likely(store):
    dataset = ls.WindowDataset(store, 9, ["x", "latents"], where="num_frames = 41")
    seen = collections.Counter(sample["start"] for sample in epochs(dataset, 360))
    assert sorted(seen) == list(range(0, 33, 4))
    assert chisquare(list(seen.values())).pvalue > 0.001


def test_sampling_by_window_serves_each_once_an_epoch(two_sizes, store):
    for source in (two_sizes, store):
        dataset = ls.WindowDataset(source, 21, ["latents"], sampling="window")
        first, every = windows(dataset), [(each, at) for each in source for at in source[each].starts(21, "latents")]
        assert sorted(first) == every
        dataset.set_epoch(1)
        assert windows(dataset) != first


def test_short_epochs_go_through_all_clips_before_any_comes_again(store):
    dataset = ls.WindowDataset(store, 9, "x", epoch_size=8)
    assert sorted(sample["clip_id"] for sample in epochs(dataset, 3)) == store.ids


@pytest.mark.parametrize(
    ("stream", "hop", "starts"), [("x", None, [0, 9, 18, 27]), ("x", 15, [0, 15, 30]), ("latents", None, [0, 12, 24])]
)
def test_a_sweep_is_the_same_in_every_epoch(store, stream, hop, starts):
    dataset = ls.WindowDataset(store, 9, stream, where="num_frames = 41", sampling="sweep", hop=hop)
    assert [sample["start"] for sample in epochs(dataset, 2)] == starts * 2


def test_segments_are_served_only_where_they_were_encoded(tmp_path):
    with ls.Writer(tmp_path) as writer:
        z = ls.Stream(np.arange(9, dtype=np.float32)[:, None], ls.Segments(9, [0, 9, 13], stride=4))
        writer.add("a", {"z": z}, fps=25)
    swept = ls.WindowDataset(tmp_path, 9, sampling="sweep", hop=1)
    assert [(sample["start"], sample["z"][0, 0]) for sample in swept] == [(0, 0), (9, 3), (13, 6)]
    paired = epochs(ls.WindowDataset(tmp_path, 9, reference="z"), 40)
    assert {(s["start"], s["reference"]["start"]) for s in paired} == {(0, 9), (0, 13), (9, 0), (13, 0)}


def test_a_step_skips_frames_while_sound_covers_the_span(store):
    for sample in ls.WindowDataset(store, 5, ["x", "audio"], step=3):
        start = sample["start"]
        assert sample["x"][:, 1].tolist() == list(range(start, start + 13, 3))
        assert sample["audio"].tolist() == list(range(1 + 4 * start, 1 + 4 * (start + 13)))


@pytest.mark.parametrize(("stated", "memory"), [({}, 112), ({"settings": {"memory_frames": 8}}, 8)])
def test_a_continuous_reference_has_not_seen_the_target(tmp_path, stated, memory):
    frames = 21 + memory
    z = np.zeros((1 + frames // 4, 1), np.float32)
    with ls.Writer(tmp_path) as writer:
        writer.add("a", {"z": ls.Stream(z, ls.Causal(4), heads=z, provenance=stated), "x": np.arange(frames)}, fps=25)
    dataset = ls.WindowDataset(tmp_path, 4, "x", reference="z", reference_length=5, sampling="window")
    pairs = {(sample["start"], sample["reference"]["start"]) for sample in epochs(dataset, 12)}
    # By each window's last frame.
    safe = {(t, r) for t in range(frames - 3) for r in range(0, frames - 4, 4) if r + 4 < t or r - (t + 3) > memory}
    assert pairs <= safe
    assert {target for target, _ in pairs} == {target for target, _ in safe}
    assert min(r - (t + 3) for t, r in pairs if r > t) == memory + 1


def test_a_reference_has_its_own_streams_and_start(store):
    dataset = ls.WindowDataset(store, 13, ["latents"], reference=["x", "audio"])
    assert dataset.left_out == {"has no room for a reference apart from the target": 5}
    for sample in dataset:
        assert set(sample["reference"]) == {"x", "audio", "start"}
        check_sample(sample["reference"], 13, sample["clip_id"])
        assert abs(sample["reference"]["start"] - sample["start"]) >= 13


@pytest.mark.parametrize(
    ("pad", "step", "frames"),
    [("repeat", 1, [0, 1, 2, 2, 2, 2]), ("pingpong", 1, [0, 1, 2, 1, 0, 1]), ("pingpong", 2, [0, 2, 0, 2, 0, 2])],
)
def test_short_clips_are_padded_and_say_where(tmp_path, pad, step, frames):
    store = write_numbered(tmp_path, [3, 20])
    [batch] = ls.WindowLoader(ls.WindowDataset(store, 6, ["x", "audio", "text"], pad=pad, step=step), 2, shuffle=False)
    assert batch["x"][0, :, 1].tolist() == frames
    assert batch["valid"].tolist() == [[at * step < 3 for at in range(6)], [True] * 6]
    assert batch["audio"][0].tolist() == [*range(1, 13)] + [0] * (20 * step - 8)
    assert ls.WindowDataset(store, 9, pad=pad).left_out == {
        "is shorter than 9 frames, and the stream 'latents' cannot be padded": 1
    }


def test_the_dataset_says_what_it_left_out_and_why_it_is_empty(tmp_path):
    write_numbered(tmp_path / "a", [5, 9, 9, 9])
    store = write_numbered(tmp_path / "a", [9], first=4, streams=["x"])
    dataset = ls.WindowDataset(store, 9, where="n <> 1")
    reasons = ["is shorter than 9 frames", "does not match where='n <> 1'", "lacks the stream 'latents'"]
    assert (ids(dataset), dataset.left_out) == ({"c002", "c003"}, dict.fromkeys(reasons, 1))
    with pytest.raises(ls.UsageError, match=r"has 5 clips.*4 x is shorter than 13 frames, 1 x lacks"):
        ls.WindowDataset(store, 13)
    with pytest.raises(ls.UsageError, match="5 x does not match"):
        ls.WindowDataset(store, 9, where="n > 9")
    with pytest.raises(ls.UsageError, match="has 0 clips"):
        ls.WindowDataset(write_numbered(tmp_path / "b", []), 9, ["x"])


def test_splits_keep_speakers_apart_and_stay_as_the_store_grows(tmp_path):
    def split(store, name, **options):
        return ids(ls.WindowDataset(store, 1, split=name, val_fraction=0.3, **options))

    small = write_numbered(tmp_path, [1] * 40, streams=["x"], meta=lambda n: {"speaker": n % 20})
    # A fraction turns the column into floats, and one clip has no speaker.
    large = write_numbered(tmp_path, [1] * 20, 40, streams=["x"], meta=lambda n: {"speaker": n / 4} if n > 40 else {})
    assert split(small, "val") == split(large, "val", seed=5) & set(small)
    assert split(large, "train") == set(large) - split(large, "val")
    assert 9 <= len(split(large, "val")) <= 27
    train, val = (split(large, name, split_by="speaker") for name in ("train", "val"))
    assert val & set(small) == split(small, "val", split_by="speaker")
    assert train | val == set(large) - {"c040"}
    assert not {large[each].meta["speaker"] for each in train} & {large[each].meta["speaker"] for each in val}


def test_weights_set_how_often_each_clip_comes(tmp_path):
    store = write_numbered(tmp_path, [9, 9, 9, 17], sizes=(2, 4), meta=lambda n: {"w": n, "bad": n - 1})
    for sampling, expected in (("clip", [20, 40, 60]), ("window", [10, 20, 90])):
        dataset = ls.WindowDataset(store, 9, "latents", weights="w", epoch_size=120, sampling=sampling)
        seen = collections.Counter(sample["clip_id"] for sample in dataset)
        assert seen == pytest.approx(dict(zip(store.ids[1:], expected, strict=True)), abs=1)
    with pytest.raises(ls.UsageError, match="'c000' has the weight bad = -1"):
        ls.WindowDataset(store, 9, weights="bad")


def test_stores_are_mixed_by_their_weights(store, tmp_path):
    other = write_numbered(tmp_path, [30] * 4, first=100)
    samples = list(ls.WindowDataset({store: 1, other.url: 3}, 9))
    assert collections.Counter((s["store"], s["clip_id"] in other) for s in samples) == {(0, False): 7, (1, True): 21}
    for sample in samples:
        check_sample(sample, 9)
    assert [sample["clip_id"] for sample in ls.WindowDataset([store, other], 9, "x")] == store.ids + other.ids
    with pytest.raises(ls.UsageError, match="4 x is shorter than 33"):
        ls.WindowDataset([(store, 1), (other, 1)], 33)
    with pytest.raises(ls.UsageError, match="above zero"):
        ls.WindowDataset({store: 1, other: 0}, 9)


def test_mixing_two_encoders_under_one_name_warns(store, tmp_path):
    with ls.Writer(tmp_path) as writer:
        writer.add("a", {"x": ls.Stream(np.zeros((9, 2), np.int32), provenance={"model": "other"})}, fps=25)
    with pytest.warns(ls.LatentStoreWarning, match="different encoders"):
        ls.WindowDataset([store, tmp_path], 9)


def test_a_large_catalogs_selections_are_built_once_and_never_confused(tmp_path, monkeypatch):
    monkeypatch.setattr(segment_writer, "SMALL_BYTES", 0)
    monkeypatch.setenv("LATENTSTORE_CACHE", str(tmp_path / "cache"))
    url = write_numbered(tmp_path / "store", [5, 9, 13, 17]).url
    variants = [{}, {"length": 13}, {"where": "n < 2"}, {"pad": "repeat"}, {"step": 2}, {"sampling": "sweep", "hop": 2}]

    def sizes():
        return [len(ls.WindowDataset(url, **{"length": 9, "streams": "x"} | options)) for options in variants]

    assert sizes() == [3, 2, 1, 4, 1, 9]
    monkeypatch.delattr("latentstore.training.selection._build")
    assert sizes() == [3, 2, 1, 4, 1, 9]
