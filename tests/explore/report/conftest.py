import os
import shutil

import numpy as np
import pytest

import latentstore as ls
from tests.explore.samples import AWKWARD

# Without these Chromium calls its makers' servers whenever it starts.
OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


@pytest.fixture(scope="session")
def flawed(tmp_path_factory):
    """Twenty sound clips, and some whose ids say what is wrong with them."""
    url, rng = tmp_path_factory.mktemp("report") / "flawed", np.random.default_rng(0)
    faults = ["black", "silent", "loud latents", "no sound", "off sync", "unscored", AWKWARD]
    with ls.Writer(url) as writer:
        for at, name in enumerate([*(f"clip-{number}" for number in range(20)), *faults]):
            frames = 5 + 4 * (at % 3)
            video = rng.integers(0, 3 if name == "black" else 256, (frames, 16, 24 if at % 9 else 16, 3), np.uint8)
            wave = rng.normal(0, 1e-5 if name == "silent" else 0.1, frames * 640).astype(np.float32)
            latents = rng.normal(0, 30 if name == "loud latents" else 1 + at / 100, (1 + frames // 4, 4, 8, 8))
            streams = {"frames": video, "latents": ls.Stream(latents, ls.Causal(4), provenance={"model": AWKWARD})}
            streams |= {} if name == "no sound" else {"audio": ls.Stream(wave, ls.Rate(16_000))}
            score = {"off sync": -40.0, "unscored": None}.get(name, 5 + at * 7 % 27 / 4)
            meta = {"caption": f"Take {name}", 'sync "c"': score, "order": score, "duration": 1, "split": f"s{at % 2}"}
            writer.add(name, streams, fps=25, meta=meta | {AWKWARD: name})
    return ls.open(url)


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("LATENTSTORE_TEST_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("no chromium on PATH; install it, or name it in LATENTSTORE_TEST_CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield (launched := playwright.chromium.launch(executable_path=program, args=OFFLINE))
        launched.close()
