"""How long the package and the command take to start."""

from __future__ import annotations

import subprocess
import sys
import time

COMMANDS = {"import latentstore": ("-c", "import latentstore"), "latentstore --help": ("-m", "latentstore", "--help")}


def startup_seconds(runs: int) -> dict[str, list[float]]:
    """Wall time of a new process, the interpreter's own start included."""
    return {name: [_time(args) for _ in range(runs + 1)][1:] for name, args in COMMANDS.items()}


def _time(args: tuple[str, ...]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began
