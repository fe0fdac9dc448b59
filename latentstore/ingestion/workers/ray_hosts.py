"""Workers as Ray actors. They run the same per-clip code as local ones, and the driver still commits."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from latentstore.errors import UsageError
from latentstore.ingestion.clip_job import ClipJob, Outcome
from latentstore.ingestion.workers.child import start_worker
from latentstore.ingestion.workers.hosts import WorkerDied
from latentstore.ingestion.workers.placement import CLIPS_PER_GPU
from latentstore.ingestion.workers.pool import WorkerPool
from latentstore.ingestion.workers.worker import Setup
from latentstore.storage.redaction import redact

_CLOSE_SECONDS = 2


class ClipWorker:
    """The actor."""

    def __init__(self, setup: Setup, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        self._worker = start_worker(setup)

    def device(self) -> str:
        """A name that every actor on the same GPU, or on the same node's CPUs, gives."""
        import ray

        # Nodes in containers may share an address.
        node = f"node {ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:8]})"
        return f"GPU {gpus[0]} of {node}" if (gpus := ray.get_gpu_ids()) else node

    def run(self, job: ClipJob) -> Outcome:
        return self._worker.run(job)

    def close(self) -> None:
        self._worker.close(wait_seconds=0)


class _RayHost:
    def __init__(self, ray: Any, setup: Setup, environment: Mapping[str, str]) -> None:
        self._ray = ray
        # The pool replaces a lost actor and resends its clips, so Ray's own restarts stay off.
        calls = setup.lanes + 1  # One is for `close`.
        actor = ray.remote(num_cpus=1, num_gpus=int(setup.device == "cuda"), max_concurrency=calls)(ClipWorker)
        self._actor, self._has_worked = actor.remote(setup, environment), False

    def device(self) -> Future[str]:
        """Never done if the cluster has no room for the actor: Ray keeps it pending."""
        return _relayed(self._actor.device.remote())

    def submit(self, job: ClipJob) -> Future[Outcome]:
        self._has_worked = True
        return _relayed(self._actor.run.remote(job))

    def stop(self) -> None:
        if self._has_worked:  # Its copies of source files would stay on its node.
            self._ray.wait([self._actor.close.remote()], timeout=_CLOSE_SECONDS)
        self._ray.kill(self._actor)


def _relayed(reference: Any) -> Future[Any]:
    result: Future[Any] = Future()

    def relay(done: Future[Any]) -> None:
        if error := done.exception():
            lines = str(error).strip().splitlines() or [type(error).__name__]
            result.set_exception(WorkerDied(f"Ray says: {lines[-1].strip()[:300]}"))
        else:
            result.set_result(done.result())

    reference.future().add_done_callback(relay)
    return result


def private_cluster_environment(home: Path) -> dict[str, str]:
    """Keeps a Ray that we start on loopback, and from asking anything of the outside world.

    Even with usage statistics and the dashboard off, Ray asks each cloud's metadata service where it is running, unless
    it finds a cluster file in the home folder. So its processes get a home of their own, with an empty one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this means loopback only on every system.
        "RAY_USAGE_STATS_ENABLED": "0",
    }


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update({name: before[name] for name in values if name in before})


@contextlib.contextmanager
def ray_pool(setup: Setup, address: str, workers: int | None) -> Iterator[WorkerPool]:
    """Actors on the cluster at `address`, or on a private one if that is "local"."""
    local = address == "local"
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="latentstore-ray-")))
        real_home = {"HOME": str(Path.home())} if local else {}
        with _environment(private_cluster_environment(home) if local else {}):
            ray = _connect(address)
        stack.callback(ray.shutdown)
        setups = _setups(setup, ray.cluster_resources(), workers)
        yield WorkerPool(lambda each: _RayHost(ray, each, real_home), setups, _RayHost.device)


def _connect(address: str) -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray; install latentstore with its `ray` extra") from None
    options = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"cannot join Ray at {redact(address)}: {str(error).strip().splitlines()[0]} "
            "Check the address with `ray status`, or pass --ray local"
        ) from None
    return ray


def _setups(setup: Setup, resources: Mapping[str, float], workers: int | None) -> list[Setup]:
    """One actor per GPU if there are models and GPUs, else one per CPU; never more than can run at once.

    Those that other jobs hold count too: their actors join in when they come free.
    """
    models, cpus, gpus = setup.work.uses_models, int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
    on_gpu = models and (setup.device.startswith("cuda") or (setup.device == "auto" and gpus > 0))
    most = min(cpus, gpus) if on_gpu else cpus
    if not most:
        raise UsageError(f"the Ray cluster has no {'GPU' if on_gpu else 'CPU'}; start its worker nodes first")
    actors = min(workers or most, most)
    each = math.ceil(workers / actors) if workers else CLIPS_PER_GPU if on_gpu else 1
    # Ray shows each actor only its own GPU.
    return [dataclasses.replace(setup, device="cuda" if on_gpu else "cpu", turns=each + models)] * actors
