"""`ls.ingest`: the command as a call."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

import latentstore as ls
from tests.support.clips import write_video
from tests.support.ingesting import contents, ingest, kind
from tests.support.kinds import calls

LOSSLESS = {"streams": {"frames": {"kind": "frames", "codec": "lossless"}}}


@pytest.fixture(autouse=True)
def clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frames in {"a": 5, "b": 13}.items():
        write_video(tmp_path / f"clips/{name}.mp4", frames, size=(16, 16), audio=[1])
    return tmp_path / "clips"


def test_the_call_stores_what_the_command_does_and_shares_its_remembered_recipe(clips):
    flags = ("--set", "size=8,12", "--set", "streams.audio=none", "--set", "streams.frames.codec=lossless")
    ingest(clips, "typed", "--recipe", "raw", *flags)
    keys = {"size": (np.int64(8), 12), "streams.audio": None, "streams.frames.codec": "lossless"}
    summary = ls.ingest(clips, Path("called"), "raw", set=keys, workers=0)
    assert (summary.stored, summary.skipped, summary.failed, summary.failures) == (2, 0, 0, {})
    assert contents("called") == contents("typed")
    assert ingest(clips, "called").json["skipped"] == ls.ingest("clips", ls.open("typed")).skipped == 2


def test_each_failure_comes_back_with_its_cause_and_is_listed_only_on_request(clips, tmp_path):
    (clips / "bad.mp4").write_text("half a download")
    summary = ls.ingest(clips, "store", LOSSLESS, workers=0)
    assert (summary.stored, summary.failed, list(summary.failures)) == (2, 1, ["bad"])
    assert "bad.mp4" in summary.failures["bad"] and summary.failures["bad"] in repr(summary)
    assert not list(tmp_path.glob("*.jsonl"))
    assert ls.ingest(clips, "store", workers=0, failures="bad.jsonl").failures_file == "bad.jsonl"
    assert json.loads(Path("bad.jsonl").read_text())["latentstore_failure"]["cause"] == summary.failures["bad"]


def test_dicts_and_a_dataframe_give_the_store_that_their_manifest_does():
    rows = [
        {"id": "x", "video": "clips/a.mp4", "caption": "Hello", "score": 7, "crop": [0, 0, 8, 8]},
        {"id": "y", "video": "clips/b.mp4", "end_seconds": 0.2, "score": None},
    ]
    Path("list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    frame = pd.DataFrame(rows).set_index("id").astype({"score": "Int64", "caption": "string"})
    frame = frame.assign(
        video=frame["video"].map(Path),
        crop=[np.array([0, 0, 8, 8]), None],
        end_seconds=pd.to_timedelta([None, "200ms"]),
    )
    for name, source in {"file": "list.jsonl", "dicts": rows, "frame": frame}.items():
        assert ls.ingest(source, name, LOSSLESS, workers=0).stored == 2
    assert contents("file") == contents("dicts") == contents("frame")
    assert ls.open("frame")["y"].num_frames == 5


def test_the_call_and_the_command_take_the_same_ways_of_reading_a_source(clips):
    Path("list.csv").write_bytes("a.mp4,Привет\n".encode("koi8-r"))
    ingest("list.csv", "typed", "--recipe", "raw", "--root", clips, "--encoding", "koi8-r", "--header", "video,caption")
    ls.ingest("list.csv", "called", "raw", root=clips, encoding="koi8-r", header=["video", "caption"], workers=0)
    assert ls.open("typed")["a"].meta == ls.open("called")["a"].meta == {"caption": "Привет"}
    cv2.imwrite(str(clips / "still.png"), np.zeros((16, 16, 3), np.uint8))
    assert ingest(clips, "typed", "--images", "--dry-run").json["total"] == 3
    assert ls.ingest(clips, "called", images=True, dry_run=True).total == 3


def test_a_dry_run_returns_its_plan_and_writes_nothing(clips):
    summary = ls.ingest(clips, "store", LOSSLESS, dry_run=True)
    assert summary.planned == {"a": "frames", "b": "frames"} and not Path("store").exists()


def test_a_dry_run_promises_no_sound_of_pictures(clips):
    Path("take").mkdir()
    for name in ("still.png", "take/1.png", "take/2.png"):
        cv2.imwrite(name, np.zeros((16, 16, 3), np.uint8))
    rows = [{"video": "still.png"}, {"video": "take"}, {"video": "clips/a.mp4"}]
    rows.append({"id": "voiced", "video": "still.png", "audio": "clips/a.mp4"})
    recipe = {"fps": 25, "streams": {"frames": {"kind": "frames"}, "audio": {"kind": "waveform"}}}
    recipe["streams"]["level"] = kind("Sums", "log", made_from="audio", pool=True)
    planned, done = (ls.ingest(rows, "store", recipe, dry_run=dry_run, workers=0) for dry_run in (True, False))
    assert planned.streams == done.streams == {"frames": 4, "audio": 2, "level": 2}
    assert planned.lacking == done.lacking and planned.planned["still"] == "frames"


def test_shards_on_two_threads_fill_one_bucket(clips, s3):
    url = s3.url
    with ThreadPoolExecutor(2) as threads:
        given = {"storage_options": s3.options, "workers": 0}
        runs = [threads.submit(ls.ingest, clips, url, LOSSLESS, shard=(k, 2), **given) for k in range(2)]
    assert sum(run.result().stored for run in runs) == 2
    assert ls.ingest(clips, ls.open(url, storage_options=s3.options)).skipped == 2


def test_ctrl_c_commits_the_finished_clips_and_then_interrupts(clips, tmp_path):
    log, gate, ended = tmp_path / "log", tmp_path / "log.gate", threading.Event()
    # They share a prompt, so the second begins only once the first is known to be finished.
    recipe = {"streams": {"x": kind("Gated", log), "t": kind("Letters", log)}}
    for name in "ab":
        (clips / f"{name}.txt").write_text("one caption")

    def interrupt():
        while not any(call.startswith("frames 13") for call in calls(log)):
            if ended.wait(0.02):
                return
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    gate.touch()
    threading.Thread(target=interrupt, daemon=True).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ls.ingest(clips, "store", recipe, workers=1, device="cpu")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        ended.set()
        signal.signal(signal.SIGINT, before)
    assert ls.open("store").ids == ["a"]


def test_a_script_needs_no_main_guard():
    Path("script.py").write_text(
        "import latentstore as ls\nprint(ls.ingest('clips', 'store', 'raw', workers=2).stored, flush=True)"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("2\n", "")


def test_a_notebook_shows_a_bar_and_may_define_its_own_kind(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    code = """
import time
import latentstore as ls
from latentstore.encoders import FrameEncoder

class Mean(FrameEncoder):
    def encode(self, frames):
        time.sleep(0.3)
        return frames.mean(axis=(1, 2))

ls.ingest("clips", "store", {"streams": {"mean": {"kind": "__main__:Mean"}}})
"""
    shown = []

    class Watching(NotebookClient):
        def process_message(self, message, *rest):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *rest)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    Watching(notebook, timeout=600).execute()
    assert any('max="2"></progress>' in html for html in shown)
    _, result = notebook.cells[0].outputs
    assert result.data["text/plain"].startswith("2 clips: 2 stored")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"recipe": None}, "has no recipe yet"),
        ({"recipe": 3}, "is not a recipe"),
        ({"set": ["size=8,8"]}, "set must be a dict"),
        ({"set": {"sise": [8, 8]}}, "did you mean 'size'"),
        ({"workers": -1}, "workers"),
        ({"device": "gpu"}, "gpu"),
        ({"shard": (3, 2)}, "is not K/N"),
        ({"decode_timeout": 0}, "decode_timeout = 0"),
        ({"recipe": {"streams": {"x": {"kind": "__main__:Mine"}}}, "workers": 2}, "exists only in this process"),
        ({"source": pd.DataFrame([["a", "b"]], columns=["video", "video"])}, "columns are named 'video'"),
    ],
)
def test_a_bad_argument_is_refused_before_a_store_is_made(given, message):
    with pytest.raises(ls.UsageError, match=message):
        ls.ingest(**{"source": "clips", "store": "store", "recipe": "raw"} | given)
    assert not Path("store").exists()
