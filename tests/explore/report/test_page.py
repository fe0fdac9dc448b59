import base64
import html
import io
import re

import numpy as np
import pytest
from PIL import Image

import latentstore as ls
from latentstore.explore.report.charts import histogram
from latentstore.explore.report.columns import draw_sample
from latentstore.explore.report.page import build_report
from tests.explore.samples import AWKWARD
from tests.support.cli import run, s3_flags
from tests.support.clips import frame_numbers, numbered_frames
from tests.support.stores import flip_byte, shard_file, write_rows


def findings(page):
    """Each outlier group's count and filter, by title."""
    cards = re.findall(r'<h3>(.*?) <span class="count">(\d+) clips?</span></h3><code>(.*?)</code>', page)
    return {html.unescape(title): (int(count), html.unescape(where)) for title, count, where in cards}


def test_each_planted_fault_is_found_and_its_filter_selects_it(flawed):
    groups = findings(build_report(flawed, thumbnails=False).html)
    assert {title: (count, *flawed.table(where)["id"]) for title, (count, where) in groups.items()} == {
        "Black frames": (1, "black"),
        "Blank frames": (1, "black"),
        "Silent": (1, "silent"),
        "No audio": (1, "no sound"),
        'Unusually low sync "c"': (1, "off sync"),
        "Unusually low order": (1, "off sync"),
        "Unusually high latents_std": (1, "loud latents"),
    }


def test_a_filter_narrows_the_clips_and_the_outliers(flawed):
    report = build_report(flawed, where="split = 's0' OR id = 'nothing'")
    assert (report.clips, report.html.count('<tr id="clip-')) == (14, 14)
    groups = findings(report.html)
    assert "Silent" not in groups and flawed.table(groups["Black frames"][1])["id"].tolist() == ["black"]
    assert "No clip matches" in build_report(flawed, where="false").html


def test_a_sample_is_seeded_and_always_has_the_outliers(flawed):
    first, again, other = (build_report(flawed, sample=4, seed=seed).html for seed in (0, 0, 1))
    assert first == again != other
    assert build_report(flawed, sample=0).html.count('<tr id="clip-') == 5


@pytest.mark.parametrize("values", [[1, 2, 2, 9], [0.5] * 999 + [0.7] * 999 + [1e9], [-1e308, 1e308], [0.1, np.nan, 3]])
def test_a_histogram_counts_every_clip_that_has_a_value(values):
    counts = re.findall(r": ([\d,]+) clips?</title>", histogram("x", np.array(values, float)))
    assert sum(int(count.replace(",", "")) for count in counts) == np.isfinite(values).sum() and len(counts) > 1


def test_a_sample_of_a_million_clips_needs_few_blocks_of_the_catalog_and_is_never_short():
    blocks = np.arange(1_000_000) // 2048
    drawn = draw_sample(blocks, 200, 0)
    assert len(set(drawn)) == 200 and 25 < len(set(blocks[drawn])) <= 32 and np.ptp(drawn) > 700_000
    assert len(set(draw_sample(np.arange(500), 200, 0))) == 200


def test_a_stream_of_nothing_but_nan_is_an_outlier(samples):
    count, where = findings(build_report(samples, thumbnails=False).html)["No finite value in audio_emb"]
    assert (count, *samples.table(where)["id"]) == (1, AWKWARD)


def test_every_kind_of_clip_gets_a_thumbnail_and_a_video_its_middle_frame(samples):
    page = build_report(samples).html
    rows = re.findall(r'class="picture"><img alt="" src="data:image/jpeg;base64,(.*?)">.*?<bdi>(.*?)</bdi>', page)
    pictures = {name: np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data, name in rows}
    assert len(pictures) == 4 and frame_numbers([pictures["talk"]]) == [50]


def test_a_thumbnail_costs_one_chunk(watched, tmp_path):
    _, proxy = watched
    for flags, expected in (([], [4 * 64 * 64 * 3 + 4]), (["--no-thumbnails"], [])):
        proxy.clear()
        run("report", proxy.url, "-o", tmp_path / "r.html", *flags, *s3_flags(proxy), "--storage-option", "hedge=false")
        assert [request.bytes for request in proxy.requests if "/c/" in request.path] == expected


def test_the_page_does_not_grow_with_the_store(tmp_path):
    sizes = []
    for ids in (range(30), range(30, 150)):
        write_rows(tmp_path, [f"{number:04}" for number in ids])
        sizes.append(len(build_report(ls.open(tmp_path), sample=20).html))
    assert sizes[1] < 1.1 * sizes[0]


def test_a_damaged_clip_is_named_and_the_page_is_still_written(tmp_path):
    with ls.Writer(tmp_path / "store") as writer:
        for name in "ab":
            writer.add(name, {"frames": numbered_frames(4)}, fps=25)
    flip_byte(shard_file(ls.open(tmp_path / "store")["b"], "frames"), 20)
    result = run("report", tmp_path / "store", "-o", tmp_path / "r.html", status=1)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "clip 'b'" in result.err and "fails its checksum" in page and page.count("<img") == 1


def test_an_empty_store_has_a_page_and_a_failure_keeps_the_old_one(tmp_path):
    ls.Writer(store := tmp_path / "store").close()
    run("report", store, "-o", page := tmp_path / "r.html")
    run("report", store, "-o", page, "--where", "nonsense >", status=2)
    assert "no clips" in page.read_text("utf-8")
    assert "has no clips" in run("show", store, "-o", tmp_path / "a.png", status=2).err
