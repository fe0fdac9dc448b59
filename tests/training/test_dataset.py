import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import latentstore as ls
from latentstore.training.reading import Read
from tests.training.numbered import STREAMS, check_sample, checked, flat, windows, write_numbered


def test_every_stream_of_a_sample_is_the_window_that_it_names(store):
    dataset = ls.WindowDataset(store.url, length=9)
    assert set(dataset[3]) == {*STREAMS, "text_mask", "clip_id", "start"}
    assert [sample["clip_id"] for sample in dataset] == store.ids
    for sample in dataset:
        check_sample(sample, 9)
    assert windows([dataset[-1], dataset[np.int64(2)]]) == windows([dataset[23], dataset[2]])
    for index in (store.ids[0], slice(0, 2)):
        with pytest.raises(ls.UsageError, match="one whole number"):
            dataset[index]


def test_windows_depend_on_seed_epoch_and_index_alone(store):
    def drawn(seed, epoch):
        dataset = ls.WindowDataset(store, 9, "x", seed=seed)
        dataset.set_epoch(epoch)
        return tuple(windows(dataset))

    assert drawn(0, 1) == drawn(0, 1)
    assert len({drawn(0, 0), drawn(0, 1), drawn(1, 0), drawn(1, 1)}) == 4


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_persistent_workers_of_a_plain_dataloader_follow_the_epoch_after_the_parent_has_read(remote, method):
    dataset = ls.WindowDataset(ls.open(remote.url, storage_options=remote.options), 9, meta="n")
    dataset = pickle.loads(pickle.dumps(dataset))
    loader = DataLoader(dataset, 3, num_workers=1, persistent_workers=True, multiprocessing_context=method)
    seen = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        seen.append(windows(dataset))
        assert flat(checked(loader, 9)) == seen[-1]
    assert seen[0] != seen[1]


def test_a_copy_has_the_same_windows_and_an_epoch_of_its_own(store):
    dataset = ls.WindowDataset(store, 9, "x")
    dataset.set_epoch(3)
    for twin in (copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert windows(twin) == windows(dataset)
        twin.set_epoch(4)
        assert (dataset.epoch, twin.epoch) == (3, 4)


def test_a_batchs_ranges_are_in_flight_together(proxy):
    dataset = ls.WindowDataset(ls.open(proxy.url, storage_options=proxy.options | {"hedge": False}), 9, ["x"])
    dataset[0]
    proxy.clear()
    proxy.delay = 0.5
    checked([next(iter(DataLoader(dataset, 8)))], 9)
    assert len(proxy.requests) == proxy.peak_in_flight == 8


def test_channels_come_first_only_in_videos_and_latents(tmp_path):
    rng = np.random.default_rng(0)
    frames, latents = rng.integers(0, 255, (9, 4, 6, 3), np.uint8), rng.random((9, 5, 2, 7), np.float32)
    with ls.Writer(tmp_path) as writer:
        writer.add("a", {"frames": frames, "z": latents, "masks": frames[..., 0], "emb": latents[:, 0, 0]}, fps=25)
    dataset = ls.WindowDataset(tmp_path, 9, channels_first=True)
    batch = next(iter(ls.WindowLoader(dataset)))
    for sample in (dataset[0], {key: value[0] for key, value in batch.items()}):
        assert np.array_equal(sample["frames"], frames.transpose(3, 0, 1, 2))
        assert np.array_equal(sample["z"], latents.transpose(1, 0, 2, 3))
        assert (sample["masks"].shape, sample["emb"].shape) == ((9, 4, 6), (9, 7))


def test_casts_reach_floats_or_the_streams_named(store):
    plain = ls.WindowDataset(store, 9)[5]
    cast = ls.WindowDataset(store, 9, dtype=torch.float16)[5]
    named = ls.WindowDataset(store, 9, dtype={"x": "float64"})[5]
    for name in (*STREAMS, "text_mask"):
        assert cast[name].dtype == (torch.float16 if plain[name].is_floating_point() else plain[name].dtype)
        assert named[name].dtype == (torch.float64 if name == "x" else plain[name].dtype)
        assert cast[name].tolist() == named[name].tolist() == plain[name].tolist()


def test_metadata_with_gaps_passes_torchs_own_collation(tmp_path):
    store = write_numbered(tmp_path, [9, 9], meta=lambda n: {"score": 7, "who": "b"} if n else {})
    meta = next(iter(DataLoader(ls.WindowDataset(store, 9, meta=["score", "who", "fps"]), 2)))["meta"]
    assert math.isnan(meta["score"][0])
    assert (meta["score"][1], meta["who"], meta["fps"].tolist()) == (7, ["", "b"], [25, 25])


def test_a_transform_may_ask_for_a_seeded_generator(store):
    assert ls.WindowDataset(store, 9, transform=lambda sample: sample["clip_id"])[2] == "c002"
    dataset = ls.WindowDataset(store, 9, "x", transform=lambda sample, rng: rng.uniform(0, 1))
    before = random.getstate()
    assert dataset[0] == dataset[0] != dataset[1]
    assert random.getstate() == before
    with pytest.raises(ls.UsageError, match="must return the sample"):
        ls.WindowDataset(store, 9, transform=lambda sample: None)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length = 0"),
        ({"length": 9.0}, "whole number"),
        ({"length": 8}, "only 5 or 9"),
        ({"step": 2}, "cannot skip frames"),
        ({"streams": ["latent"]}, "did you mean 'latents'"),
        ({"streams": []}, "no stream to read"),
        ({"reference": ["nope"]}, "no stream 'nope'"),
        ({"reference": True}, "list of strings"),
        ({"reference_length": 5}, "without reference"),
        ({"where": "nope > 1"}, "failed"),
        ({"sampling": "all"}, "'clip' or 'window' or 'sweep'"),
        ({"hop": 4}, "sampling='sweep'"),
        ({"sampling": "sweep", "weights": "n"}, "no weights"),
        ({"pad": "zeros"}, "'pingpong'"),
        ({"split": "test"}, "'train' or 'val'"),
        ({"split": "val", "val_fraction": 5}, "between 0 and 1"),
        ({"split_by": "n"}, "without split"),
        ({"weights": "id"}, "column of text"),
        ({"meta": ["m"]}, "no column 'm'"),
        ({"dtype": "half-ish"}, "not a torch type"),
        ({"dtype": torch.int8}, "truncate"),
        ({"dtype": {"y": "float32"}}, "not a stream"),
        ({"transform": 3}, "cannot be called"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"store": []}, "a Store or a URL"),
    ],
)
def test_bad_arguments_fail_at_construction(store, options, message):
    with pytest.raises(ls.LatentStoreError, match=message):
        ls.WindowDataset(**{"store": store, "length": 9} | options)


class Tails(ls.WindowDataset):
    """Uses every seam: the last half of each even clip, its first frame, and latents where there are any."""

    _optional_streams = ("latents",)
    _narrowed_reason = "is odd"

    def _drops(self, store, kept):
        yield "is the first", np.arange(len(store)) == 0

    def _length_of(self, kind):
        return kind.num_frames // 2

    def _kind_starts(self, kind, length, starts):
        return starts[-2:]

    def _clip_starts(self, clip, length, starts):
        return np.array(starts[-1:] if clip.meta["n"] % 2 == 0 else [], int)

    def _bucket_of(self, kind, length):
        return None

    def _reads(self, window):
        return [*super()._reads(window), Read(["x"], 0, 1, under="first")]

    def _finish(self, sample, window):
        return {"tail": sample["x"][:, 1], "first": sample["first"]["x"], "latents": sample.get("latents")}

    def collate(self, samples):
        return super().collate(samples) | {"count": len(samples)}


def test_a_subclass_chooses_its_windows_streams_samples_and_batches(tmp_path):
    write_numbered(tmp_path, [10] * 3)
    dataset = Tails(write_numbered(tmp_path, [12, 14], first=3, streams=["x"]), None, ["x"])
    assert dataset.left_out == {"is odd": 2, "is the first": 1}
    for loader in (ls.WindowLoader(dataset, 2, shuffle=False), DataLoader(dataset, 2, collate_fn=dataset.collate)):
        [batch] = loader
        assert [tail.tolist() for tail in batch["tail"]] == [list(range(4, 9)), list(range(7, 14))]
        assert batch["first"].tolist() == [[[2, 0]], [[4, 0]]]
        assert (batch["latents"][0].shape, batch["latents"][1], batch["count"]) == ((2, 3, 2, 2), None, 2)
