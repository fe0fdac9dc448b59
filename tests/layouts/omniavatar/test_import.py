import datetime
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

import latentstore as ls
from latentstore.layouts import OmniAvatarDataset
from latentstore.storage.location import Location
from tests.layouts.checks import assert_same, by_id, chunks_fetched, decode, failure_causes, import_layout
from tests.layouts.omniavatar.samples import plain_mask, plain_sample, text_embedding, write_mask, write_sample
from tests.support.cli import run, s3_flags
from tests.support.clips import frame_numbers
from tests.support.proxy import Proxy

NAMES = ["bare", "long", "short", "wrapped é"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("omniavatar")
    samples = root / "samples"
    write_sample(samples / "long", 1, rows=170, extras=True)
    write_sample(samples / "short", 2, extras=True, text=torch.float32)
    (samples / "short/ode_path.pt").rename(samples / "short/path.pth")
    write_sample(samples / "bare", 3)
    torch.save(text_embedding(9)[0], root / "common.pt")
    (samples / "bare/text_emb.pt").unlink()
    (samples / "bare/text_emb.pt").symlink_to(root / "common.pt")
    write_sample(samples / "wrapped é", 4, rows=90)
    torch.save({"prompt": "x", "emb": text_embedding(3), "other": torch.ones(2)}, samples / "wrapped é/text_emb.pt")
    torch.save(text_embedding(1), root / "neg.pt")
    flags = ("--mask", write_mask(root / "mask.png"), "--neg-text-emb", root / "neg.pt")
    import_layout("omniavatar", samples, root / "store", *flags)
    return SimpleNamespace(samples=samples, store=root / "store", mask=flags[1], negative=flags[3], flags=flags)


def expected(data, names=NAMES, **options):
    return {name: plain_sample(data.samples / name, data.mask, data.negative, **options) for name in names}


def test_samples_equal_a_plain_reading_of_the_files(data):
    samples = by_id(pickle.loads(pickle.dumps(OmniAvatarDataset(data.store))))
    assert_same(samples, expected(data))
    assert 0 < samples["long"]["mask"].mean() < 1
    assert all(value.is_contiguous() for value in samples["long"].values() if torch.is_tensor(value))
    assert_same(by_id(OmniAvatarDataset(data.store, random_windows=True)), samples)


def test_the_path_and_waveform_come_on_request_and_clips_without_them_are_counted(data):
    dataset = OmniAvatarDataset(data.store, load_ode_path=True, load_audio_waveform=True)
    assert_same(by_id(dataset), expected(data, ["long", "short"], extras=True))
    assert dataset.left_out == {"lacks the stream 'ode_path'": 2}


def test_both_loaders_batch_clips_whose_files_differ_in_form(data):
    dataset, samples = OmniAvatarDataset(data.store), expected(data)
    for loader in (DataLoader(dataset, batch_size=4), ls.WindowLoader(dataset, batch_size=4)):
        [batch] = loader
        assert_same(dict(batch), torch.utils.data.default_collate([samples[name] for name in batch["clip_id"]]))


def test_the_store_says_imported_and_keeps_the_raw_inputs_in_step(data):
    store = ls.open(data.store)
    assert {about["kind"] for about in store.streams.values()} == {"imported"}
    assert store["long"].meta["caption"] == "Café 1 talks"
    window = store["long"].read(160, 10, ["frames", "audio_emb"])
    assert frame_numbers(window["frames"]) == [*range(160, 167), 166, 166, 166]
    rows = torch.load(data.samples / "long/audio_emb_omniavatar.pt")["audio_emb"]
    assert window["audio_emb"].tobytes() == rows[160:].numpy().tobytes()


def test_a_list_file_names_the_folders_and_the_dataset_can_bring_the_shared_files(data, tmp_path):
    (tmp_path / "near").symlink_to(data.samples / "bare")
    (tmp_path / "list.txt").write_bytes(f"\ufeff{data.samples}/short/\r\n\r\nnear\r\nnear\r\ngone\r\n".encode())
    store = tmp_path / "store"
    import_layout("omniavatar", tmp_path / "list.txt", store, "--no-frames", status=1)
    assert "missing or empty" in failure_causes(store)["gone"]
    assert "frames" not in ls.open(store).streams
    with pytest.raises(ls.UsageError, match="has no mask; pass mask_path="):
        OmniAvatarDataset(store)
    folders = {"near": tmp_path / "near", "short": data.samples / "short"}
    for negative in (None, data.negative):
        samples = by_id(OmniAvatarDataset(store, mask_path=data.mask, neg_text_emb_path=negative))
        assert_same(samples, {name: plain_sample(folder, data.mask, negative) for name, folder in folders.items()})


def test_a_missing_or_damaged_file_fails_its_clip_alone_and_the_next_run_retries_it(tmp_path):
    names = ["good", "missing", "cut", "code", "few_rows", "no_key", "other_shape", "bad_wav"]
    folders = {name: write_sample(tmp_path / "samples" / name, seed) for seed, name in enumerate(names)}
    (folders["missing"] / "text_emb.pt").unlink()
    latents = folders["cut"] / "vae_latents_mask_all.pt"
    whole = latents.read_bytes()
    latents.write_bytes(whole[:999])
    torch.save({"emb": text_embedding(2), "made": datetime.date(2020, 1, 1)}, folders["code"] / "text_emb.pt")
    torch.save({"audio_emb": torch.ones(80, 28)}, folders["few_rows"] / "audio_emb_omniavatar.pt")
    torch.save({"input_latents": torch.ones(16, 21, 4, 6)}, folders["no_key"] / "vae_latents_mask_all.pt")
    torch.save({"ref_sequence_latents": torch.ones(21, 16, 4, 6)}, folders["other_shape"] / "ref_latents.pt")
    (folders["bad_wav"] / "audio.wav").write_bytes(b"RIFF")
    store = tmp_path / "store"
    import_layout("omniavatar", tmp_path / "samples", store, status=1)
    assert ls.open(store).ids == ["good"]
    causes = failure_causes(store)
    for name, words in {
        "missing": "text_emb.pt does not exist",
        "cut": "vae_latents_mask_all.pt is damaged",
        "code": "text_emb.pt needs datetime.date to load",
        "few_rows": "has 80 rows, but the latents cover 81 frames",
        "no_key": "has no 'masked_latents'",
        "other_shape": "has the shape [21, 16, 4, 6], not [16, 21, 4, 6]",
        "bad_wav": "audio.wav",
    }.items():
        assert words in causes[name]
    latents.write_bytes(whole)
    again = import_layout("omniavatar", tmp_path / "samples", store, "--json", status=1).json
    assert (again["stored"], again["skipped"], again["failed"]) == (1, 1, 6)


def test_a_changed_file_redoes_only_its_own_stream(data, tmp_path):
    folder, store = tmp_path / "samples/long", tmp_path / "store"
    shutil.copytree(data.samples / "long", folder)
    import_layout("omniavatar", folder.parent, store, *data.flags)
    before = ls.open(store)["long"]
    torch.save(text_embedding(40), folder / "text_emb.pt")
    (folder / "ref_latents.pt").unlink()
    import_layout("omniavatar", folder.parent, store)
    after = ls.open(store)["long"]
    assert [name for name in after.streams if after.url(name) != before.url(name)] == ["text_emb"]
    assert_same(OmniAvatarDataset(store)[0], plain_sample(folder, data.mask, data.negative))


def test_import_then_export_gives_the_files_back(data, tmp_path):
    assert run("export", "omniavatar", data.store, tmp_path, "--json").json["exported"] == 4
    assert (tmp_path / "samples.txt").read_text().splitlines() == [str(tmp_path / name) for name in NAMES]
    for name in NAMES:
        renamed = {path.name.replace("path.pth", "ode_path.pt"): path for path in (data.samples / name).iterdir()}
        assert {path.name for path in (tmp_path / name).iterdir()} == renamed.keys()
        for file, original in renamed.items():
            if file.endswith(".pt"):
                value = torch.load(original)
                wrapped = (name, file) == ("wrapped é", "text_emb.pt")
                assert_same(torch.load(tmp_path / name / file), value["emb"] if wrapped else value, file)
    assert_same(torch.load(tmp_path / "neg_text_emb.pt"), torch.load(data.negative))
    assert_same(plain_mask(tmp_path / "latent_mask.png", (4, 6)), plain_mask(data.mask, (4, 6)))
    original, exported = (soundfile.read(root / "long/audio.wav")[0] for root in (data.samples, tmp_path))
    assert np.array_equal(exported[: len(original)], original) and not exported[len(original) :].any()
    assert frame_numbers(decode(tmp_path / "long/sub_clip.mp4"))[:167] == list(range(167))
    assert (tmp_path / "long/prompt.txt").read_text("utf-8") == "Café 1 talks"
    assert "is not empty" in run("export", "omniavatar", data.store, tmp_path, status=2).err


def test_export_keeps_every_id_inside_dest_and_goes_on_past_a_damaged_clip(tmp_path):
    ids = ["../up", "..", str(tmp_path / "absolute"), "a/b", "a_b", "samples.txt", "two\nlines", "x" * 900, "damaged"]
    with ls.Writer(tmp_path / "store") as writer:
        for number, clip_id in enumerate(ids):
            latents = ls.Stream(torch.full((21, 2, 2, 2), float(number)), ls.Segments(81, [0], 4))
            streams = {"latents": latents, "masked_latents": latents, "audio_emb": torch.ones(81, 2)}
            writer.add(clip_id, streams | {"text_emb": ls.Stream(torch.ones(2, 2), ls.Static())}, fps=25)
    shutil.rmtree(ls.open(tmp_path / "store")["damaged"].url("audio_emb"))
    dest = tmp_path / "out/dest"
    assert list(run("export", "omniavatar", tmp_path / "store", dest, "--json", status=1).json["failed"]) == ["damaged"]
    assert {path.name for path in (*tmp_path.iterdir(), *dest.parent.iterdir())} == {"store", "out", "dest"}
    files = dest.glob("*/vae_latents_mask_all.pt")
    assert sorted(torch.load(file)["input_latents"].max().item() for file in files) == list(range(8))
    assert len((dest / "samples.txt").read_text().splitlines()) == 8


def test_worker_processes_import_from_s3_and_a_sample_fetches_only_its_own_arrays(data, s3):
    bucket = Location(s3.url, s3.options)
    for path in data.samples.glob("*/*"):
        bucket.put(f"samples/{path.parent.name}/{path.name}", path.read_bytes())
    bucket.put("mask.png", data.mask)
    flags = ("--mask", f"{s3.url}/mask.png", "--neg-text-emb", data.negative, *s3_flags(s3))
    run("import", "omniavatar", f"{s3.url}/samples", f"{s3.url}/store", "--workers", 2, *flags)
    with Proxy(s3) as proxy:
        store = ls.open(f"{s3.url}/store", storage_options=proxy.options | {"hedge": False})
        dataset, wanted = OmniAvatarDataset(store), expected(data)
        for name in ("long", "short"):
            wanted[name]["audio_path"] = f"{s3.url}/samples/{name}/audio.wav"
        assert_same(by_id(dataset), wanted)
        proxy.clear()
        assert dataset[1]["clip_id"] == "long"
        arrays = ["audio_emb", "empty_text_emb", "latent_mask", "latents", "masked_latents", "ref_latents", "text_emb"]
        assert chunks_fetched(proxy) == arrays


def test_wrong_arguments_are_refused_before_any_work(data, tmp_path):
    store = tmp_path / "store"
    assert "has no sample folder" in import_layout("omniavatar", tmp_path / "typo", store, status=2).err
    result = import_layout("omniavatar", data.samples, store, "--mask", tmp_path / "typo.png", status=2)
    assert "the mask file" in result.err
    assert "4 to store" in import_layout("omniavatar", data.samples, store, "--dry-run").out
    assert not store.exists()
    with pytest.raises(ls.UsageError, match="did you mean 'random_windows'"):
        OmniAvatarDataset(data.store, random_window=True)
