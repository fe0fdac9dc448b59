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


def idle_seconds() -> float | None:
    """How long the usable cores have had nothing to run, added up since boot. None where the system does not say."""
    try:
        usable = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
        ticks = sum(int(row[4]) + int(row[5]) for row in rows if row and row[0] in usable)  # idle, and waiting for I/O
    except (AttributeError, OSError):
        return None
    return ticks / os.sysconf("SC_CLK_TCK") or None  # Some sandboxes show only zeros.
