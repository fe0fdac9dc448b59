"""One picture of the results: windows per second, by load and link."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from tools.benchmark.cells import LINKS
from tools.benchmark.figures import Group, Results, number
from tools.benchmark.loads import LOADS
from tools.benchmark.readers import ALL_OURS, PEERS

_OURS, _PEER = "#1f6fb4", "#a9b0b8"
_SHORT = {"A": "81 frames of latents", "B": "81 pixel frames", "C": "5 pixel frames"}


def save_plot(results: Results, path: Path) -> bool:
    """False, and no file, if there is nothing to draw."""
    groups = {(link, load): Group(results, load, link).among((*ALL_OURS, *PEERS)) for link in LINKS for load in _SHORT}
    links = [link for link in LINKS if any(groups[link, load] for load in _SHORT)]
    loads = [load for load in LOADS if any(groups.get((link, load)) for link in LINKS)]
    if not links:
        return False
    figure = Figure(figsize=(max(6.5, 4 * len(loads)), 0.5 + 2.2 * len(links)), layout="constrained")
    figure.suptitle("Windows per second: median, lowest and highest run. Longer is better", fontsize=11)
    for link, row in zip(links, figure.subplots(len(links), len(loads), squeeze=False), strict=True):
        for load, axes in zip(loads, row, strict=True):
            bars = sorted(groups[link, load], key=lambda each: each.rate.median)
            axes.set_visible(bool(bars))
            for at, each in enumerate(bars):
                rate = each.rate
                axes.barh(at, rate.median, 0.7, color=_OURS if each.reader in ALL_OURS else _PEER)
                axes.hlines(at, rate.low, rate.high, color="#222222", linewidth=1)
                axes.annotate(number(rate.median), (rate.high, at), (4, 0), textcoords="offset points", va="center")
            axes.set_yticks(range(len(bars)), [each.title for each in bars])
            axes.set_xlim(0, 1.2 * max((each.rate.high for each in bars), default=1))
            axes.set_title(f"{load}: {_SHORT[load]}, {LINKS[link]}", fontsize=9.5, loc="left")
            axes.set_xticks([])
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
    return True
