"""Annotations reach every reader, and stay for as long as their clips do."""

import datetime
import random
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import latentstore as ls
from latentstore.format import annotation_writer, commit, segment, segment_writer
from latentstore.storage import process
from latentstore.storage.location import Location
from latentstore.store.upkeep import annotate as annotating
from latentstore.store.upkeep.repair import repair
from tests.ingestion.test_incremental import Project
from tests.store.upkeep.scenes import ROWS, collect_all, contents, head, rm
from tests.store.upkeep.test_crashes import check_sound, crashes
from tests.support.cli import run
from tests.support.clips import write_video
from tests.support.ingesting import counts, ingest
from tests.support.release import release_cli
from tests.support.stores import flip_byte, write_rows


def frame(ids, **columns):
    return pd.DataFrame({"id": list(ids), **columns})


def metas(url, version=None):
    """Each clip's metadata, after checking that the table agrees with it."""
    store = ls.open(url, version=version)
    found = {clip_id: dict(store[clip_id].meta) for clip_id in store}
    for key in store._catalog.schema.columns:
        for meta, cell in zip(found.values(), store._table.column(key).to_pylist(), strict=True):
            assert cell == meta.get(key) or (isinstance(cell, str) and not isinstance(meta[key], str))
    return found


def annotation_files(url):
    return sorted((url / "annotations").glob("*.parquet"))


@pytest.fixture
def url(tmp_path):
    write_rows(tmp_path / "start", "abc", meta={"score": 1, "speaker": "x"})
    return tmp_path / "start"


def test_every_reader_sees_annotations_and_earlier_versions_do_not(url):
    before = metas(url)
    run("tag", url, "before")
    done = ls.annotate(url, frame(["c", "nobody", "a"], score=[2.5, 0, 7], sharp=[True, True, False]))
    assert (done.clips, done.unknown, done.version) == (2, ["nobody"], head(url).number)
    assert metas(url) == {
        "a": {"score": 7, "speaker": "x", "sharp": False},
        "b": before["b"],
        "c": {"score": 2.5, "speaker": "x", "sharp": True},
    }
    assert ls.open(url).table("score > 2 and sharp")["id"].tolist() == ["c"]
    [sample] = ls.WindowDataset(url, 4, where="score > 5", meta=["score"])
    assert (sample["clip_id"], sample["meta"]) == ("a", {"score": 7})
    assert run("info", url, "c", "--json").json["meta"]["score"] == 2.5
    collect_all(url)
    assert metas(url, "before") == before


def test_any_history_agrees_with_a_dict(tmp_path, monkeypatch):
    """With small row groups, and with tables that are mapped as a large store's are."""
    for module in (segment, segment_writer, annotation_writer, commit.compaction):
        monkeypatch.setattr(module, "GROUP_ROWS", 2)
    monkeypatch.setattr(segment_writer, "SMALL_BYTES", 0)
    monkeypatch.setattr("latentstore.format.catalog.GROUP_ROWS", 2)
    rng, ids, url = random.Random(1), "abcdefg", tmp_path / "store"
    write_rows(url, ids, meta={"n": 0})
    expected = {clip_id: {"n": 0} for clip_id in ids}
    for step in rng.sample(["annotate"] * 5 + ["rm", "rm", "replace", "replace", "update", "compact", "repair"], 12):
        some = rng.sample(ids, 3)
        if step == "annotate":
            key = rng.choice(["n", "t"])
            cells = [rng.choice([None, 1, 2.5] if key == "n" else [None, "x", [1], 3]) for _ in some]
            ls.annotate(url, frame(some, **{key: pd.Series(cells, dtype=object)}))
            for clip_id, cell in zip(some, cells, strict=True):
                meta = expected.get(clip_id, {})
                meta.pop(key, None)
                meta |= {key: cell} if cell is not None else {"n": 0} if key == "n" else {}
        elif step == "rm":
            rm(url, *[clip_id for clip_id in some if expected.pop(clip_id, None)] or [expected.popitem()[0]])
        elif step == "replace":
            write_rows(url, some, meta={"n": 0}, mode="replace")
            expected |= {clip_id: {"n": 0} for clip_id in some}
        elif step == "update":
            write_rows(url, expected, 5, mode="update")
        elif step == "compact":
            run("compact", url)
        else:
            collect_all(url)
            shutil.rmtree(url / "catalog")
            repair(Location(url))
        assert metas(url) == expected, step


def test_a_copy_has_the_annotations_and_follows_their_changes(url, tmp_path):
    for score in (5, 6):
        ls.annotate(url, frame("ab", score=score, tags=[["x"], None]))
        ls.copy(url, tmp_path / "copy", where="score > 1")
        assert metas(tmp_path / "copy") == {clip_id: metas(url)[clip_id] for clip_id in "ab"}


def test_requests_do_not_grow_with_the_clips_and_a_repeat_commits_nothing(tmp_path):
    requests = []
    for count in (1, 12):
        url, ids = tmp_path / str(count), [*map(str, range(count))]
        write_rows(url, ids)
        before = process.counters().requests
        done = ls.annotate(url, frame(range(count), score=1.5))
        requests.append(process.counters().requests - before)
        again = ls.annotate(url, frame(ids, score=1.5).set_index("id"))
        assert (done.clips, again.changed, again.version) == (count, False, done.version)
    assert requests[0] == requests[1]


@pytest.mark.parametrize("form", ["frame", "arrow", "parquet", "jsonl", "csv", "pandas.csv"])
def test_every_form_of_table_gives_the_same(url, tmp_path, form):
    table = frame("ab", Score=[8, np.nan], mood=pd.Categorical(["é", None]), ok=pd.array([None, True], "boolean"))
    table.index, path = [5, 3], tmp_path / f"table.{form}"
    if form == "parquet":
        table.to_parquet(path)
    elif form == "jsonl":
        table.to_json(path, orient="records", lines=True)
    elif form == "pandas.csv":
        table.to_csv(path)
    elif form == "csv":
        path.write_text("ID; Score;mood;ok\r\na;8;é;\r\n\r\nb;NA;;TRUE\r\n", encoding="utf-8-sig")
    ls.annotate(url, {"frame": table, "arrow": pa.Table.from_pandas(table, preserve_index=False)}.get(form, path))
    assert metas(url)["a"] == {"score": 8, "speaker": "x", "mood": "é"}
    assert metas(url)["b"] == {"score": 1, "speaker": "x", "ok": True}
    assert head(url).schema.columns["score"] == "int"


def test_unusual_values_come_back_as_a_writer_would_keep_them_and_secrets_do_not(url):
    signed = "https://host/a.mp4?X-Amz-Signature=secret"
    day = datetime.datetime(2024, 5, 6, 7, 8)
    ls.annotate(url, frame("a", box=[np.arange(2)], day=[day], big=[2**70], speaker=[7], link=[signed]))
    meta = metas(url)["a"]
    assert "secret" not in meta.pop("link")
    assert meta == {"score": 1, "speaker": 7, "box": [0, 1], "day": day.isoformat(), "big": 2**70}


@pytest.mark.parametrize(
    ("table", "said"),
    [
        (frame("aba", x=1), "clip 'a' has several rows"),
        (frame(["a", None], x=1), "row 2 of the table has no id"),
        (frame([1.5], x=1), "`id` column"),
        (frame("a"), "at least one other"),
        (pd.DataFrame({"clip": ["a"], "x": 1}), "it has 'clip', 'x'"),
        (frame("a", FPS=1, x_mean=0), "'FPS', 'x_mean'"),
        (frame("a", x=1, X=2), "differ only in case"),
        (frame("ab", score=["3", "high"]), "clip 'b': metadata 'score' is 'high'"),
        (frame("a", score=True), "'score' is True"),
        (frame("a", x=np.inf), "'x' holds infinity"),
        (frame("a", x=[object()]), "'x'"),
        (frame("a", x=1).rename(columns={"x": 3}), "column 3"),
        ({"id": "a"}, "table is a dict"),
        ("scores.xlsx", "scores.xlsx is not a table"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_a_bad_table_is_refused_by_name_and_changes_nothing(url, table, said):
    with pytest.raises(ls.LatentStoreError) as raised:
        ls.annotate(url, table)
    assert said in str(raised.value)
    assert (head(url).number, (url / "annotations").exists(), (url / "format2").exists()) == (1, False, False)


def test_the_command_reports_unknown_ids_and_bad_rows(url, tmp_path, caplog):
    path = tmp_path / "scores.csv"
    path.write_text("id,score\na,3\n007,4\n")
    assert "Annotated 1 clip(s) with score" in run("annotate", url, path, status=1).out
    assert "'007'" in caplog.text
    assert run("annotate", url, path, "--json", status=1).json["unknown"] == ["007"]
    path.write_text("id,score\na,3\n,4\n")
    assert "scores.csv, line 3" in run("annotate", url, path, status=2).err


def test_a_table_in_the_stores_bucket(s3):
    write_rows(f"{s3.url}/store", "a", storage_options=s3.options)
    Location(s3.url, s3.options).put("scores.csv", b"id,score\na,3\n")
    ls.annotate(f"{s3.url}/store", f"{s3.url}/scores.csv", storage_options=s3.options)
    repair(Location(f"{s3.url}/store", s3.options), force=True)
    assert ls.open(f"{s3.url}/store", storage_options=s3.options)["a"].meta == {"score": 3}


def test_a_writer_is_told_when_an_annotation_would_hide_its_value(url):
    ls.annotate(url, frame("a", score=5))
    with ls.Writer(url) as writer:
        with pytest.raises(ls.ConflictError, match="'score' is annotated as 5"):
            writer.add("a", {}, meta={"score": 6}, mode="update")
        writer.add("a", {}, meta={"speaker": "y"}, mode="update")
    assert metas(url)["a"] == {"score": 5, "speaker": "y"}


def test_ingest_neither_undoes_an_annotation_nor_leaves_text_behind_its_caption(tmp_path):
    project = Project(tmp_path)
    with pytest.raises(ls.ConflictError, match=r"caption of 1 clip.*'b'.*'text'"):
        ls.annotate(project.url, frame("ab", caption=["hello", "new"]))
    ls.annotate(project.url, frame("ab", score=2))
    assert (counts(project.ingest()), project.calls) == ({"skipped": 3}, [])
    assert metas(project.url)["a"] == {"caption": "hello", "score": 2}

    manifest, project.url = tmp_path / "clips.csv", tmp_path / "other"
    manifest.write_text("id,video,caption,score\na,clips/a.mp4,first,1\nb,clips/b.mp4,second,1\n")
    text, project.source, project.streams = project.streams["text"], manifest, {"audio": {"kind": "waveform"}}
    project.ingest()
    ls.annotate(project.url, frame("a", caption="second", score=9))
    assert counts(ingest(manifest, project.url)) == {"skipped": 2}
    project.streams["text"] = text
    project.ingest()
    assert project.store["a"].url("text") == project.store["b"].url("text")
    assert (metas(project.url)["a"], counts(project.ingest())) == ({"caption": "second", "score": 9}, {"skipped": 2})


def test_a_caption_is_not_changed_under_a_writers_text_embedding(tmp_path):
    with ls.Writer(tmp_path) as writer:
        prompt = ls.Stream(np.ones((2, 2), np.float32), ls.Static())
        writer.add("a", {"x": ROWS, "text_emb": prompt}, fps=25, meta={"caption": "old"})
        writer.add("b", {"x": ROWS}, fps=25, meta={"caption": "old"})
    with pytest.raises(ls.ConflictError, match="'text_emb'"):
        ls.annotate(tmp_path, frame("a", Caption="new"))
    ls.annotate(tmp_path, frame("b", caption="new"))
    assert metas(tmp_path) == {"a": {"caption": "old"}, "b": {"caption": "new"}}


@pytest.mark.parametrize("erased", ["a", "ab"])
def test_erasing_a_clip_erases_its_annotations(url, erased):
    ls.annotate(url, frame("ab", name=["Ann", "Bob"]))
    rm(url, *erased)
    run("compact", url)
    assert collect_all(url).unknown == 0
    [path] = annotation_files(url)
    assert pq.read_table(path)["meta:name"].to_pylist() == (["Bob"] if erased == "a" else [])
    before = metas(url)
    repair(Location(url), force=True)
    assert metas(url) == before
    ls.annotate(url, frame("c", name="Cy"))
    assert metas(url)["c"]["name"] == "Cy"


@pytest.mark.parametrize("at", [None, 40, -6])
def test_damaged_annotations_are_an_error_until_repair_goes_back_to_the_last_sound_ones(url, at):
    for score in (2, 3):
        ls.annotate(url, frame("a", score=score))
    path = annotation_files(url)[-1]
    path.unlink() if at is None else flip_byte(path, at)
    with pytest.raises(ls.CorruptDataError, match=r"annotations/.*latentstore repair"):
        metas(url)
    assert path.name in run("verify", url, status=1).err
    assert path.name in repair(Location(url)).not_recovered[-1]
    assert metas(url)["a"]["score"] == 2


@pytest.mark.parametrize("operation", ["annotate", "compact"])
def test_a_crash_at_any_write_leaves_all_or_nothing(url, operation):
    def annotate(folder):
        ls.annotate(folder, frame("ab", score=5))

    if operation == "compact":
        annotate(url)
        rm(url, "a")
    act = annotate if operation == "annotate" else lambda folder: commit.Committer(Location(folder)).compact()
    finished = shutil.copytree(url, url.with_name("finished"))
    act(finished)
    before, after = contents(url), contents(finished)
    for folder in crashes(url, act):
        assert contents(folder) in (before, after)
        act(folder)
        shutil.rmtree(folder / "catalog")
        repair(Location(folder))
        collect_all(folder)
        check_sound(folder, after)
        assert len(annotation_files(folder)) == 1


RIVALS = {
    "annotate": (lambda url: ls.annotate(url, frame("ab", other=1)), {"score": 1, "new": 5, "other": 1}),
    "update": (lambda url: write_rows(url, "a", meta={"score": 2}, mode="update"), {"score": 2, "new": 5}),
    "replace": (lambda url: write_rows(url, "a", mode="replace"), {}),
    "again": (lambda url: (rm(url, "a"), write_rows(url, "a")), {}),
    "gc": (lambda url: run("gc", url, "--delete", "--keep-days", 0), {"score": 1, "new": 5}),
    "clash": (lambda url: write_rows(url, "d", meta={"new": True}), {"score": 1}),
}


@pytest.mark.parametrize("rival", RIVALS)
def test_a_commit_that_comes_first_is_not_undone(url, monkeypatch, rival):
    act, expected = RIVALS[rival]

    def interrupted(*args):
        monkeypatch.undo()
        ref = annotation_writer.write_annotations(*args)
        act(url)
        return ref

    monkeypatch.setattr(annotating, "write_annotations", interrupted)
    if rival == "clash":
        with pytest.raises(ls.ConflictError, match="'new'"):
            ls.annotate(url, frame("a", new=5))
    else:
        ls.annotate(url, frame("a", new=5))
    for _ in range(2):
        assert {key: value for key, value in metas(url)["a"].items() if key != "speaker"} == expected
        shutil.rmtree(url / "catalog")
        repair(Location(url))


def test_compact_gives_way_to_annotations_that_come_first(url, monkeypatch):
    ls.annotate(url, frame("ab", score=5))
    rm(url, "a")

    def interrupted(*args):
        ls.annotate(url, frame("b", score=6))
        return annotation_writer.write_annotations(*args)

    monkeypatch.setattr(commit, "write_annotations", interrupted)
    run("compact", url)
    shutil.rmtree(url / "catalog")
    repair(Location(url))
    assert metas(url)["b"]["score"] == 6


def test_the_release_refuses_an_annotated_store(url):
    ls.annotate(url, frame("a", score=5))
    assert "format version 2" in release_cli("repair", url, "--force", status=2).err


def test_a_header_changes_the_column_that_is_spelt_like_it(tmp_path):
    url = tmp_path / "store"
    write_rows(url, "a", meta={"Sync C": 1, "motion_score": 1})
    (tmp_path / "table.csv").write_text("id,Sync C\na,2\n")
    ls.annotate(url, tmp_path / "table.csv")
    ls.annotate(url, frame("a", **{"Motion Score": 3}))
    assert metas(url) == {"a": {"Sync C": 2, "motion_score": 3}}


def test_an_unknown_encoding_is_refused_by_name(url, tmp_path):
    (tmp_path / "table.csv").write_bytes("id,mood\na,très gai\n".encode("cp1252"))
    assert "not a text encoding" in run("annotate", url, tmp_path / "table.csv", "--encoding", "zz", status=2).err


def test_a_copy_names_the_annotations_that_an_ingest_into_it_would_undo(tmp_path):
    url, rows = tmp_path / "store", [{"id": "a", "video": write_video(tmp_path / "a.mp4", 1), "score": 1}]
    ls.ingest(rows, url, recipe="raw", workers=0, progress=False)
    ls.annotate(url, frame("a", mood="calm"))
    assert ls.copy(url, tmp_path / "copy").notes == []
    ls.annotate(url, frame("a", score=2))
    [note] = ls.copy(url, tmp_path / "copy").notes
    assert note.startswith("annotations of score in")
    ls.annotate(tmp_path / "copy", frame("a", score=2))
    ls.ingest(rows, tmp_path / "copy", workers=0, progress=False)
    assert metas(tmp_path / "copy") == metas(url)
