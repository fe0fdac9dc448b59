import os
import subprocess
import sys

import numpy as np
import pytest

import latentstore as ls
from latentstore.format.commit import Committer
from latentstore.storage.location import Location
from tests.support.cli import run, s3_flags
from tests.support.proxy import Proxy
from tests.support.stores import talking_clip, write_rows

ROWS = np.zeros((4, 2), np.int32)
HOSTILE = "evil\x1b[2J\n[bold]\u202e"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspected")
    about = {"model": {"name": "dct"}, "exact": "all of them", "note": "dct is not a VAE"}
    with ls.Writer(folder) as writer:
        writer.add("a", talking_clip(0, 41), fps=25, meta={"caption": "word " * 30, "sync_c": 9.5})
        writer.commit()
        writer.add("b", talking_clip(0, 81), fps=25, meta={"sync_c": 2})
        dct = ls.Stream(np.zeros((3, 5), np.float16), ls.Segments(9, [0], 4), provenance=about)
        writer.add(HOSTILE, {"dct": dct}, fps="30000/1001", meta={"caption": HOSTILE})
    with Committer(Location(folder)) as committer:
        committer.commit([], recipe={"name": "small"})
    return folder


def test_info_agrees_with_the_files_and_with_what_was_written(store):
    summary = run("info", store, "--json").json
    assert (summary["clips"], summary["version"], summary["recipe"]) == (3, 3, "small")
    assert summary["hours"] * 3600 == pytest.approx(122 / 25 + 9 * 1.001 / 30)
    shards = [path for path in store.rglob("*") if path.is_file() and "c" in path.relative_to(store).parts]
    assert summary["nbytes"] == sum(path.stat().st_size for path in shards)
    assert summary["columns"] == {"caption": "text", "sync_c": "float"}
    latents = next(stream for stream in summary["streams"] if stream["name"] == "latents")
    assert [latents[key] for key in ("clips", "timings", "dtypes")] == [2, ["Causal(4)"], ["bfloat16"]]
    assert latents["shapes"] == [[None, 4, 8, 8]]


def test_info_says_which_latents_are_exact_and_that_dct_is_not_a_vae(store):
    for text in (run("info", store).out, run("info", store, HOSTILE).out):
        assert "dct: exact latents: all of them\ndct: dct is not a VAE" in text
    assert "every window's first latent; the others saw more history" in run("info", store, "a").out


def test_info_on_one_clip(store):
    facts = run("info", store, "b", "--json").json
    assert (facts["num_frames"], facts["fps"], facts["meta"]) == (81, "25", {"sync_c": 2})
    assert facts["streams"]["latents"]["shape"] == [21, 4, 8, 8]
    assert "no clip 'b' at version 1" in run("info", store, "b", "--version", 1, status=2).err


def test_info_shows_a_replacement_in_progress_and_only_the_shapes_of_live_clips(tmp_path):
    with ls.Writer(tmp_path) as writer:
        writer.add("a", {"x": np.zeros((4, 99), np.int32)}, fps=25)
    write_rows(tmp_path, "abc", mode="replace")
    with ls.Writer(tmp_path, replace=["x"]) as writer:
        writer.add("a", {"x": ls.Stream(ROWS, provenance={"model": "new"})}, mode="update")
    text = run("info", tmp_path).out
    assert "x: being replaced (model: None -> 'new'): 1 clip done, 2 to go" in text
    assert "[T, 2]" in text
    assert "T, 99" not in text


def test_ls_filters_limits_and_chooses_columns(store):
    assert run("ls", store, "--where", "sync_c > 1", "--columns", "id, sync_c", "--json").json == [
        {"id": "a", "sync_c": 9.5},
        {"id": "b", "sync_c": 2.0},
    ]
    limited = run("ls", store, "--limit", 1)
    assert [line.split()[:3] for line in limited.out.splitlines()] == [["id", "num_frames", "fps"], ["a", "41", "25"]]
    assert (limited.err, limited.out.endswith("...\n")) == ("1 of 3 clips\n", True)
    assert [row["id"] for row in run("ls", store, "--version", 1, "--json").json] == ["a"]
    assert "latents_std" in run("ls", store, "--columns", "all", "--json").json[0]
    assert "did you mean 'sync_c'" in run("ls", store, "--columns", "sync", status=2).err


def test_ids_and_captions_cannot_steer_the_terminal(store):
    for text in (run("ls", store).out, run("info", store, HOSTILE).out):
        assert text.count(r"evil\x1b[2J\n[bold]\u202e") == 2
        assert "\x1b" not in text
    assert run("ls", store, "--json").json[2]["id"] == HOSTILE


def test_log_lists_versions_latest_first(store):
    entries = run("log", store, "--json").json
    assert [(entry["version"], entry["clips"]) for entry in entries] == [(3, 3), (2, 3), (1, 1), (0, 0)]
    assert "added 2" in run("log", store, "--limit", 2).out.splitlines()[-1]


def test_an_empty_store(tmp_path):
    ls.Writer(tmp_path).close()
    assert "0 clips" in run("info", tmp_path).out
    assert (run("ls", tmp_path).out, run("ls", tmp_path, "--json").json) == ("id\n", [])
    write_rows(tmp_path, "a")
    run("rm", tmp_path, "a")
    assert run("info", tmp_path, "--json").json["streams"][0]["clips"] == 0
    assert "0 clips" in run("info", tmp_path).out


def test_info_and_ls_read_only_the_catalog(s3):
    write_rows(s3.url, "ab", storage_options=s3.options)
    with Proxy(s3) as proxy:
        assert "2 clips" in run("info", proxy.url, *s3_flags(proxy)).out
        assert len(run("ls", proxy.url, "--json", *s3_flags(proxy)).json) == 2
        assert {request.method for request in proxy.requests} == {"GET"}
        assert not any("/clips/" in request.path for request in proxy.requests)


def test_text_that_the_locale_cannot_hold_is_escaped(tmp_path):
    with ls.Writer(tmp_path / "store") as writer:
        writer.add("猫", {"pose": np.arange(3)}, fps=25)
    command = [sys.executable, "-m", "latentstore", "ls", tmp_path / "store"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"") and rb"\u732b" in done.stdout
