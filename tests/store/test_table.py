import numpy as np
import pytest

import latentstore as ls
from tests.support.proxy import Proxy
from tests.support.stores import talking_clip, write_rows


@pytest.fixture
def store(tmp_path):
    metas = [{"sync_c": 9, "duration": "long"}, {"sync_c": 7.5, "caption": "it's"}, {"tags": ["a"], "sync_c": None}]
    for number, meta in enumerate(metas):
        with ls.Writer(tmp_path / "store") as writer:
            frames = np.full((25 + number * 25, 4, 6, 3), number, np.uint8)
            writer.add(f"c{number}", talking_clip(number, len(frames)) | {"frames": frames}, fps=25, meta=meta)
    return ls.open(tmp_path / "store")


def test_the_table_describes_each_clip(store, tmp_path):
    table = store.table().set_index("id")
    assert table.loc["c1", ["duration", "fps", "height", "width", "caption"]].tolist() == [2, 25, 4, 6, "it's"]
    assert table["sync_c"].tolist()[:2] == [9.0, 7.5]
    assert (table.loc["c0", "meta_duration"], table.loc["c2", "tags"]) == ("long", '["a"]')
    assert table["loudness_db"].tolist() == pytest.approx([-20] * 3, abs=0.2)
    shards = [path for path in tmp_path.rglob("*") if "c" in path.parts[-6:] and path.is_file()]
    assert table["bytes"].sum() == sum(path.stat().st_size for path in shards)
    assert store["c2"].meta == {"tags": ["a"], "sync_c": None}


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("sync_c >= 8", ["c0"]),
        ("SYNC_C IS NULL or caption = 'it''s'", ["c1", "c2"]),
        ("frames_max = 0", ["c0"]),
        ("duration > 1 and id like 'c%'", ["c1", "c2"]),
        ("false", []),
    ],
)
def test_where_filters(store, where, ids):
    assert store.table(where)["id"].tolist() == ids


@pytest.mark.parametrize(
    ("where", "message"),
    [("synk > 1", "columns are .*sync_c"), ("sync_c", "true or false"), ("true; select 1", "failed"), ("", "not a")],
)
def test_a_bad_filter_is_explained(store, where, message):
    with pytest.raises(ls.UsageError, match=message):
        store.table(where)


def test_a_filter_cannot_read_files(store, tmp_path):
    (tmp_path / "ids.csv").write_text("id\nc0\n")
    with pytest.raises(ls.UsageError, match="disabled"):
        store.table(f"id in (select id from read_csv('{tmp_path}/ids.csv'))")


def test_text_in_a_number_column_is_refused_and_a_number_in_a_text_column_is_kept(tmp_path):
    write_rows(tmp_path, ["a"], meta={"score": 1, "speaker": "x"})
    with pytest.raises(ls.ConflictError, match="clip 'b': metadata 'score' is 'high'"):
        write_rows(tmp_path, ["b"], meta={"score": "high"})
    write_rows(tmp_path, ["b"], meta={"score": np.float32(0.5), "speaker": 7})
    store = ls.open(tmp_path)
    assert store.table(columns=["score", "speaker"]).to_dict("list") == {"score": [1, 0.5], "speaker": ["x", "7"]}
    assert store["b"].meta["speaker"] == 7


def test_an_empty_store_has_an_empty_table(tmp_path):
    ls.Writer(tmp_path).close()
    store = ls.open(tmp_path)
    assert (len(store), store.ids, len(store.table("duration > 1")), "a" in store) == (0, [], 0, False)


@pytest.mark.parametrize(("stream", "axes"), [("latents", (0, 2, 3)), ("audio_emb", 0), ("audio", None)])
def test_stats_equal_numpys_and_read_no_chunk(s3, stream, axes):
    clips = [talking_clip(seed, 9 + 20 * seed) for seed in range(3)]
    with ls.Writer(s3.url, storage_options=s3.options) as writer:
        for number, streams in enumerate(clips):
            writer.add(f"c{number}", streams, fps=25)
    with Proxy(s3) as proxy:
        stats = ls.open(proxy.url, storage_options=proxy.options).stats(stream, where="id != 'c1'")
    assert not [request for request in proxy.requests if "/c/" in request.path]
    values = np.concatenate([clips[number][stream].data.astype(np.float64) for number in (0, 2)])
    for figure in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(stats[figure], getattr(values, figure)(axis=axes), rtol=1e-5, atol=1e-6)


def test_stats_of_pixels_are_per_colour_and_skip_what_is_not_finite(tmp_path):
    frames = np.random.default_rng(0).integers(0, [10, 100, 256], (3, 5, 7, 3)).astype(np.uint8)
    with ls.Writer(tmp_path) as writer:
        writer.add("c", {"frames": frames, "x": np.array([1, np.nan, 3])}, fps=25)
    store = ls.open(tmp_path)
    np.testing.assert_allclose(store.stats("frames")["std"], frames.std(axis=(0, 1, 2)), rtol=1e-6)
    assert store.stats("x").iloc[0].to_dict() == {"mean": 2, "std": 1, "min": 1, "max": 3, "count": 2}
