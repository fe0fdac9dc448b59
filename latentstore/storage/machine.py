"""This machine: its cores, and where it keeps what all of a user's processes share."""

import os
from pathlib import Path


def machine_cache_dir() -> Path:
    """`$LATENTSTORE_CACHE`, else `latentstore` in the XDG cache folder. It may not exist yet."""
    if chosen := os.environ.get("LATENTSTORE_CACHE"):
        return Path(chosen).expanduser().absolute()
    xdg = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (xdg if xdg.is_absolute() else Path.home() / ".cache") / "latentstore"


def usable_cores() -> int:
    """The cores that this process may run on, which under Slurm or a container can be fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
