"""Reading beside a training step, in the steady state.

The step is many small torch calls, each of which gives up the GIL and needs it back, as in the thread that launches a
GPU's kernels. A run begins and ends with the reader's queue full, so it reads just as much as it trains on,
and a reader that lives off its queue is charged for the time it takes to fill it again.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from tools.benchmark.loads import BATCH
from tools.benchmark.usage import cpu_seconds, memory_bytes

STEP_SECONDS = 0.2
_ALONE_STEPS = 2
_GLANCE_SECONDS, _IDLE_GLANCES, _IDLE_SHARE = 0.05, 3, 0.02
_MOST_WAIT_SECONDS = 120
_LAG_SECONDS = 2 * STEP_SECONDS  # A reader that keeps pace may still be this far behind after the last step.


@dataclass(frozen=True)
class TrainerRun:
    windows: int
    rate: float  # windows per second
    cpu_seconds: float  # of reading, in all processes
    trainer_cpu_seconds: float  # of reading, in this process
    peak_bytes: int
    waits: list[float]  # seconds for each batch
    step_seconds: float  # the mean, with the wait for its batch and its share of any backlog
    stalled_seconds: float  # of that, while the step was not running
    alone_seconds: float  # of a step while the reader rests
    catch_up_seconds: float  # after the last step, until the queue was full again


def step(rounds: int, device: str | None) -> None:
    import torch

    values, weights = torch.ones(32, 32, device=device), torch.eye(32, device=device)
    for _ in range(rounds):
        values = torch.relu(values @ weights + 1) * 0.5
    values[0, 0].item()  # Waits for a device, as logging the loss does.


def calibrate(device: str | None) -> int:
    """The rounds that take `STEP_SECONDS` of CPU."""
    import torch

    torch.set_num_threads(1)
    rounds, costs = 2000, []
    for _ in range(15):
        began = time.thread_time()
        step(rounds, device)
        costs.append(time.thread_time() - began)
    return round(rounds * STEP_SECONDS / sorted(costs)[len(costs) // 2])


def train(batches: Iterator[object], steps: int, rounds: int, children: set[int], device: str | None) -> TrainerRun:
    """`batches` must be at rest, and is left so."""
    import torch

    torch.set_num_threads(1)
    began = time.perf_counter()
    for _ in range(_ALONE_STEPS):
        step(rounds, device)
    alone = (time.perf_counter() - began) / _ALONE_STEPS

    waits, not_reading = [], 0.0
    everywhere, here, began = cpu_seconds(children), time.process_time(), time.perf_counter()
    for _ in range(steps):
        asked = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - asked)
        not_reading -= time.thread_time()
        step(rounds, device)
        not_reading += time.thread_time()
    seconds, running = time.perf_counter() - began, not_reading
    not_reading -= time.thread_time()
    catch_up = wait_for_rest(children)
    not_reading += time.thread_time()
    here, everywhere = time.process_time() - here - not_reading, cpu_seconds(children) - everywhere - not_reading
    seconds += max(0.0, catch_up - _LAG_SECONDS)
    windows, memory = steps * BATCH, memory_bytes(children)
    times = seconds / steps, (seconds - running) / steps, alone, catch_up
    return TrainerRun(windows, windows / seconds, everywhere, here, memory, waits, *times)


def wait_for_rest(children: set[int]) -> float:
    """Until the reader has read as far ahead as it will. Returns the seconds for which it went on working."""
    began = busy = time.perf_counter()
    idle = 0
    while idle < _IDLE_GLANCES:
        before = cpu_seconds(children) - time.thread_time()
        time.sleep(_GLANCE_SECONDS)
        idle += 1
        if cpu_seconds(children) - time.thread_time() - before > _IDLE_SHARE * _GLANCE_SECONDS:
            idle, busy = 0, time.perf_counter()
        if busy - began > _MOST_WAIT_SECONDS:
            raise RuntimeError(f"the reader still works {_MOST_WAIT_SECONDS} s after its last batch was taken")
    return busy - began
