import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import latentstore as ls
from latentstore.ingestion.workers.ray_hosts import private_cluster_environment
from tests.support.clips import write_video
from tests.support.ingesting import ROOT, contents, ingest, kind, start_ingest, wait_for, write_recipe
from tests.support.kinds import calls

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the `ray` extra is not installed")

# The two places where a starting Ray would reach out, with the means to do so taken away.
STAYS_HOME = """
import os
from ray._common.usage import usage_lib
from ray._private import services

def refuse(*args):
    os._exit(3)

usage_lib.get_cloud_from_metadata_requests = services.node_ip_address_from_perspective = refuse
usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
assert services.get_node_ip_address() in ("127.0.0.1", "::1") and not usage_lib.usage_stats_enabled()
"""

# Two GPUs are free, of four that the cluster counts.
SHARED_CLUSTER = """
import sys
from latentstore.cli import main
from latentstore.ingestion.workers import ray_hosts

def connect(address, connect=ray_hosts._connect):
    import ray  # Only now, with the private cluster's environment in place.

    init = ray.init
    ray.init = lambda *args, **options: init(*args, **options, num_cpus=2, num_gpus=2)
    ray.cluster_resources = lambda: {"CPU": 4, "GPU": 4}
    return connect(address)

ray_hosts._connect = connect
main(sys.argv[1:])
"""


@pytest.fixture
def _ray_stays_on_loopback(tmp_path):
    environment = os.environ | private_cluster_environment(tmp_path)
    assert subprocess.run([sys.executable, "-c", STAYS_HOME], env=environment).returncode == 0


@pytest.mark.usefixtures("_ray_stays_on_loopback")
def test_a_ray_run_that_loses_a_worker_stores_what_one_process_does(tmp_path):
    log, gate = tmp_path / "log", tmp_path / "log.gate"
    for number, frames in enumerate([5, 9, 13, 17, 21, 25]):
        write_video(tmp_path / "clips" / f"c{number}.mp4", frames, size=(16, 16), audio=[1])
        (tmp_path / "clips" / f"c{number}.txt").write_text(f"caption {number % 2}")
    streams = {
        "frames": {"kind": "frames"},
        "audio": {"kind": "waveform"},
        "latents": {"kind": "vae", "model": "dct"},
        "x": kind("Gated", log),
        "text": kind("Letters", tmp_path / "text-log"),
    }
    recipe = write_recipe(tmp_path / "recipe.toml", streams)
    gate.touch()
    flags = ["--recipe", recipe, "--ray", "local", "--workers", 2, "--failures", tmp_path / "failed.jsonl"]
    process = start_ingest(tmp_path / "clips", tmp_path / "ray", *flags, env=os.environ | {"PYTHONPATH": str(ROOT)})
    [stuck] = wait_for(lambda: [call for call in calls(log) if call.startswith("frames 13")], process)
    os.kill(int(stuck.split()[-1]), signal.SIGKILL)
    gate.unlink()
    out, err = process.communicate()
    assert (process.returncode, "6 stored" in out) == (0, True), err
    assert len({call for call in calls(log) if call.startswith("frames 13")}) == 2

    ingest(tmp_path / "clips", tmp_path / "local", "--recipe", recipe)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


@pytest.mark.usefixtures("_ray_stays_on_loopback")
def test_a_ray_run_ends_though_half_of_its_actors_never_start_and_a_gpu_is_full(tmp_path):
    for number in range(16):
        write_video(tmp_path / "clips" / f"c{number}.mp4", 2 + number % 10, size=(16, 16))
    (tmp_path / "log.broken").write_text("")
    (tmp_path / "log.full").write_text("1")
    streams = {"x": {"kind": "tests.support.gpus:OnGpu", "log": str(tmp_path / "log")}}
    flags = ["--recipe", write_recipe(tmp_path / "recipe.toml", streams), "--ray", "local", "--json"]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-c", SHARED_CLUSTER, "ingest", tmp_path / "clips", tmp_path / "store", *flags],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["stored"], [name[:13] for name in summary["retired"]]) == (16, ["GPU 1 of node"])


@pytest.mark.usefixtures("_ray_stays_on_loopback")
def test_a_ray_run_derives_from_a_store_what_the_files_give(tmp_path):
    for number, frames in enumerate([5, 9, 13]):
        write_video(tmp_path / "clips" / f"c{number}.mp4", frames, size=(16, 16))
    frames = {"frames": {"kind": "frames", "codec": "lossless"}}
    recipe = write_recipe(tmp_path / "both.toml", frames | {"latents": {"kind": "vae", "model": "dct"}})
    ingest(tmp_path / "clips", tmp_path / "files", "--recipe", recipe)
    ingest(tmp_path / "clips", tmp_path / "store", "--recipe", write_recipe(tmp_path / "frames.toml", frames))
    shutil.rmtree(tmp_path / "clips")

    process = start_ingest(tmp_path / "store", tmp_path / "store", "--recipe", recipe, "--ray", "local", "--workers", 2)
    out, err = process.communicate()
    assert (process.returncode, "3 stored" in out) == (0, True), err
    derived, expected = ls.open(tmp_path / "store"), ls.open(tmp_path / "files")
    for name in ("c0", "c1", "c2"):
        assert derived[name].read()["latents"].tobytes() == expected[name].read()["latents"].tobytes()
