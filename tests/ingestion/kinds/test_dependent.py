"""Streams made from other streams, compared with the same sums over what a reader gets."""

import tomllib

import numpy as np
import pytest

import latentstore as ls
from latentstore.ingestion.kinds import dependent
from latentstore.ingestion.pending_clip import StoredRows
from tests.docs.pages import blocks
from tests.support.cli import run
from tests.support.clips import write_audio, write_video
from tests.support.ingesting import files_of, kind
from tests.support.kinds import calls

TOP = {"fps": 25, "size": [32, 32]}
VAE = {"kind": "vae", "model": "dct"}
EXACT = {"kind": "frames", "codec": "lossless"}


def ingest(source, store, streams, top=TOP, failed=0, **options):
    options = {"workers": 0, "progress": False, "device": "cpu", "failures": store.parent / "failed.jsonl"} | options
    summary = ls.ingest(source, store, top | {"streams": streams}, **options)
    assert summary.failed == failed, summary.failures
    return summary


def film(folder, name, frames, seed=0):
    rng = np.random.default_rng(seed)
    write_video(folder / f"{name}.mp4", rng.integers(0, 256, (frames, 32, 32, 3), np.uint8))
    return {"id": name, "video": folder / f"{name}.mp4", "caption": f"about {name}"}


def sums(rows):
    return rows.astype("float64").reshape(len(rows), -1).sum(axis=1).astype("float32")


def bits(clip, names):
    return {name: [(a.shape, a.tobytes()) for a in clip.read(streams=name).values()] for name in names}


def is_true(url, name="total", source="latents"):
    """Whether every window of every clip is the sums of the source's."""
    store = ls.open(url)
    windows = [store[i].read(start, 5, [source, name]) for i in store for start in store[i].starts(5, [source])]
    return windows and all(np.array_equal(window[name][:, 0], sums(window[source])) for window in windows)


@pytest.fixture
def rows(tmp_path):
    return [film(tmp_path, "a", 5), film(tmp_path, "b", 14, seed=1)]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def of(log):
    return lambda source, **options: kind("Sums", log, made_from=source, **options)


@pytest.fixture
def url(tmp_path, rows, of):
    ingest(
        rows,
        tmp_path / "store",
        {"frames": EXACT, "latents": VAE, "total": of("latents"), "mean": of("total", pool=True)},
    )
    return tmp_path / "store"


@pytest.mark.parametrize(
    "source",
    [VAE, VAE | {"phases": 4}, VAE | {"mode": "segments", "length": 5, "hop": 3}, {"kind": "frames"}],
    ids=["heads", "phases", "segments", "lossy"],
)
def test_every_window_is_made_from_the_values_as_stored(tmp_path, rows, of, source):
    ingest(rows, tmp_path / "store", {"total": of("latents"), "latents": source})
    clip = ls.open(tmp_path / "store")["b"]
    assert is_true(tmp_path / "store")
    assert list(clip.starts(5, ["total"])) == list(clip.starts(5, ["latents"]))
    assert clip.streams["total"].attrs == {"made_from": ["latents"]} | (
        {} if "model" in source else {"lossy_source": "h264"}
    )


def test_sound_text_static_and_pooled_streams(tmp_path, rows, log, of):
    write_audio(tmp_path / "a.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 3200).astype(np.float32))
    sources = {"frames": EXACT, "mel": {"kind": "mel"}, "text": kind("Letters", log)}
    streams = sources | {f"of_{name}": of(name) for name in sources}
    streams |= {f"mean_{name}": of(name, pool=True) for name in sources}
    streams |= {"both": of(["text", "frames"]), "again": of("mean_frames")}
    summary = ingest([rows[0] | {"audio": tmp_path / "a.wav"}, rows[1]], tmp_path / "s", streams, {"min_frames": 9})
    got = ls.open(tmp_path / "s")["a"].read()

    assert np.array_equal(got["of_mel"][:, 0], sums(got["mel"]))
    assert np.array_equal(got["of_text"], got["text"]) and np.array_equal(got["of_text_mask"], got["text_mask"])
    letters = [ord(letter) for letter in "<about a"]
    assert got["mean_text"] == pytest.approx([np.mean(letters)])
    assert got["mean_frames"] == got["again"] == pytest.approx([sums(got["frames"][:5]).mean()]), "padding is left out"
    assert np.array_equal(got["both"], np.stack([np.full(9, sum(letters)), sums(got["frames"])], 1))
    assert summary.lacking == {(name, "no audio track"): 1 for name in ("mel", "of_mel", "mean_mel")}
    assert ingest([rows[1]], tmp_path / "s", streams, {"min_frames": 9}).skipped == 1


def test_every_route_gives_the_same_bits_and_provenance(tmp_path, rows, url, of):
    new, old = {"mean": of("total", pool=True), "total": of("latents")}, {"latents": VAE | {"chunk_rows": 1}}
    routes = {
        "workers": [(rows, old | new, {"workers": 1})],
        "added": [(rows, old, {}), (rows, old | new, {})],
        "added alone": [(rows, old, {}), (rows, new, {})],
        "in place": [(rows, old, {}), (tmp_path / "in place", new, {})],
        "from frames": [(rows, {"frames": EXACT}, {}), (tmp_path / "from frames", old | new, {})],
        "latents": [(rows, old, {})],
        "elsewhere": [(tmp_path / "latents", new, {})],
        "beside a copy": [(tmp_path / "latents", old | new, {})],
        "copied": [(url, old | new, {})],
        "copied alone": [(url, new, {})],
    }
    wanted = ls.open(url)
    for name, runs in routes.items():
        for source, streams, options in runs:
            summary = ingest(source, tmp_path / name, streams, **options)
        if name == "latents":
            continue
        store = ls.open(tmp_path / name)
        assert [bits(store[i], new) for i in "ab"] == [bits(wanted[i], new) for i in "ab"], name
        assert [store.streams[n] for n in new] == [wanted.streams[n] for n in new], name
        if name in ("added", "added alone", "in place", "elsewhere"):
            assert summary.streams == {"total": 2, "mean": 2}, name
        assert ingest(source, tmp_path / name, streams).skipped == 2, name

    clip = ls.encode(rows[1], TOP | {"streams": old | new}, streams="mean")
    assert list(clip.streams) == ["mean"] and bits(clip, ["mean"]) == bits(wanted["b"], ["mean"])


def test_on_s3_the_rows_are_read_back_before_their_clip_is_committed(rows, s3, of):
    recipe = TOP | {"streams": {"latents": VAE, "total": of("latents")}}
    assert ls.ingest(rows, s3.url, recipe, workers=0, storage_options=s3.options, progress=False).stored == 2
    window = ls.open(s3.url, storage_options=s3.options)["b"].read(4, 9)
    assert np.array_equal(window["total"][:, 0], sums(window["latents"]))


def test_adding_one_opens_no_file_and_a_copy_runs_no_model(tmp_path, rows, url, log, of, monkeypatch):
    monkeypatch.setattr("latentstore.ingestion.pending_clip.Files.get", None)
    streams = {"latents": VAE, "total": of("latents"), "twice": of("latents", scale=2)}
    assert ingest(rows, url, streams, dry_run=True).planned == {"a": "twice", "b": "twice"}
    assert ingest(rows, url, streams).streams == {"twice": 2}
    log.unlink()
    assert ingest(url, tmp_path / "copy", streams).stored == 2 and not calls(log)


def test_memory_is_bounded_and_batches_do_not_depend_on_it(tmp_path, rows, log, of, monkeypatch):
    counts, read = [], StoredRows.read
    monkeypatch.setattr(StoredRows, "read", lambda *args: counts.append(len(args[2])) or read(*args))
    monkeypatch.setattr(dependent, "_READ_BYTES", 7 * 32 * 32 * 3)
    ingest(rows[1:], tmp_path / "store", {"frames": EXACT, "total": of("frames")})
    assert counts == [6, 6, 2] and calls(log) == ["load", *["rows 3 uint8"] * 4, "rows 2 uint8"]
    assert is_true(tmp_path / "store", source="frames")


@pytest.mark.parametrize("frames", [5, 9])
def test_a_changed_file_remakes_them_or_drops_them(tmp_path, rows, url, of, frames):
    streams = {"frames": EXACT, "latents": VAE, "total": of("latents")}
    film(tmp_path, "a", frames, seed=7)
    summary = ingest(rows, url, streams)
    assert summary.streams == dict.fromkeys(streams, 1) and summary.removed == {"mean": 1} and is_true(url)
    film(tmp_path, "a", 5, seed=8)
    assert ingest(rows, url, {"frames": EXACT, "total": of("latents")}).removed == {"latents": 1, "total": 1}


def test_a_mean_follows_a_change_of_length_that_no_file_of_its_source_shows(tmp_path, rows, of):
    streams = {"frames": EXACT, "mean": of("frames", pool=True), "lips": {"kind": "masks", "input": "labels"}}
    ingest(rows[1:], tmp_path / "store", streams)
    np.save(tmp_path / "labels.npy", np.tile(np.arange(32, dtype=np.uint8)[:, None] // 8 % 2 + 1, (6, 1, 32)) % 2 + 1)
    ingest([rows[1] | {"labels": tmp_path / "labels.npy"}], tmp_path / "store", streams)
    got = ls.open(tmp_path / "store")["b"].read()
    assert len(got["frames"]) == 6 and got["mean"] == pytest.approx([sums(got["frames"]).mean()])


def test_replacing_the_source_is_refused_unless_they_are_replaced_or_dropped(rows, url, of):
    streams, before = {"latents": VAE | {"dtype": "float32"}, "total": of("latents")}, files_of(url)
    with pytest.raises(ls.ConflictError, match=r"'total' was made by another encoder \(made_from.*--replace total"):
        ingest(rows, url, streams, replace="latents")
    assert files_of(url) == before
    ingest(rows[:1], url, streams, replace=["latents", "total"])
    assert is_true(url) and ls.open(url)["a"].read()["latents"].dtype != "float32"
    ingest(rows, url, streams, replace=["latents", "total"])
    assert is_true(url) and ls.open(url)["a"].read()["latents"].dtype == "float32"
    assert not any("mean" in ls.open(url)[i].streams for i in "ab")


def test_a_writer_that_changes_the_source_drops_them_until_the_next_ingest(tmp_path, of):
    url, streams = tmp_path / "store", {"total": of("pose"), "mean": of("total", pool=True)}
    with ls.Writer(url) as writer:
        writer.add("a", {"pose": np.ones((6, 2), "float32")}, fps=25)
        writer.add("b", {"other": np.ones((6, 2), "float32")}, fps=25)
    assert ingest(url, url, streams, {}).lacking == {(name, "no stream 'pose'"): 1 for name in streams}
    ingest(url, tmp_path / "other", streams, {}, failed=1)
    with pytest.warns(ls.LatentStoreWarning, match="made mean, total from, and so drops"), ls.Writer(url) as writer:
        writer.add("a", {"pose": np.full((6, 2), 2, "float32")}, mode="update")
    assert list(ls.open(url)["a"].streams) == ["pose"]
    for dest in (url, tmp_path / "other"):
        assert ingest(url, dest, streams, {}, where="id = 'a'").stored == 1
        assert ls.open(dest)["a"].read()["mean"] == [4]


def test_one_outlives_its_source(tmp_path, rows, url, of):
    ls.copy(url, tmp_path / "small", streams=["total"])
    assert ingest(tmp_path / "small", tmp_path / "small", {"latents": VAE, "total": of("latents")}).skipped == 2
    assert "total" in ls.open(tmp_path / "small")["a"].streams


def test_it_remembers_what_its_latents_do_and_the_store_can_be_explored(tmp_path, url):
    streams = ls.open(url).streams
    assert streams["total"]["settings"]["memory_frames"] == streams["latents"]["settings"]["memory_frames"]
    run("show", url, "b", "-o", tmp_path / "b.mp4")
    run("report", url, "-o", tmp_path / "report.html")
    run("verify", url, "--deep")


def test_the_manuals_example_runs(tmp_path, url, monkeypatch):
    code, table = (block.code for block in blocks("docs/encoders.md") if block.heading == "Made from other streams")
    (tmp_path / "my_projections.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    ingest(url, url, tomllib.loads(table)["streams"])
    window = ls.open(url)["b"].read(4, 9)
    assert np.array_equal(window["channel_means"], window["latents"].astype("float32").mean(axis=(2, 3)))


def test_recipes_that_cannot_work_are_refused_by_name(tmp_path, rows, log, of):
    cases = {
        "x needs y needs x|y needs x needs y": {"x": of("y"), "y": of("x")},
        "x needs x": {"x": of("x")},
        "'x' is made from 'latent', which is neither .* did you mean 'latents'": {"latents": VAE, "x": of("latent")},
        "made_from: 3 names no streams": {"x": of(3)},
        "is a StreamEncoder; name its input": {"x": kind("Sums", log)},
        "takes frames; remove made_from": {"latents": VAE, "x": kind("Brightness", log, made_from="latents")},
        "mask = 'x' is not made from frames": {"f": EXACT, "x": of("f"), "latents": VAE | {"mask": "x"}},
    }
    for message, streams in cases.items():
        with pytest.raises(ls.UsageError, match=message):
            ingest(rows, tmp_path / "store", streams)
        with pytest.raises(ls.UsageError, match=message):
            ls.encode(rows[0], {"streams": streams})
    assert not (tmp_path / "store").exists()


def test_timings_that_do_not_go_together_fail_the_clip(tmp_path, url, of):
    failures = ingest(url, url, {"x": of(["latents", "frames"])}, failed=2).failures
    assert "'latents', which is Causal(4), and 'frames', which is PerFrame(); name streams of one" in failures["a"]
    failures = ingest(url, tmp_path / "slow", {"x": of("latents")}, {"fps": 5}, failed=2).failures
    assert "the recipe says fps = 5; 'x' follows stored rows" in failures["a"]
    with ls.Writer(url) as writer:
        writer.add("a", {"boxes": ls.Stream([np.ones((n, 4)) for n in range(5)], ls.Ragged())}, mode="update")
    assert "'boxes', which is ragged" in ingest(url, url, {"x": of("boxes")}, failed=1).failures["a"]
