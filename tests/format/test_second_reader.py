"""A reader written from docs/format.md alone. Only the tests below it use latentstore, to make stores."""

import hashlib
import json
import math
import re
from fractions import Fraction
from pathlib import Path

import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google_crc32c import value as crc32c

PAGE = Path(__file__).parents[2] / "docs" / "format.md"


class NotAllowedError(Exception):
    pass


def checked_entry(text):
    entry = json.loads(text)
    checksum = entry.pop("checksum")
    assert (
        hashlib.sha256(json.dumps(entry, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32] == checksum
    )
    return entry


class SecondReader:
    def __init__(self, folder):
        self.folder = folder
        root = json.loads((folder / "zarr.json").read_bytes())["attributes"]["latentstore"]
        entry = checked_entry(max(folder.glob("catalog/log/*/*.json")).read_bytes())
        assert root["format_version"] == 1
        assert root["uuid"] in (entry["store"], entry["formerly"])
        self.slots, rows = entry["schema"]["streams"], []
        for segment in entry["segments"]:
            data = (folder / f"catalog/segments/{segment['name']}.parquet").read_bytes()
            assert (len(data), crc32c(data[-segment["tail"] :])) == (segment["size"], segment["crc"])
            rows += pq.read_table(pa.BufferReader(data)).to_pylist()
        newest = {row["id"]: row for row in sorted(rows, key=lambda row: row["generation"])}
        self.clips = {clip_id: row for clip_id, row in newest.items() if not row["deleted"]}
        assert len(self.clips) == entry["clips"]

    def read(self, clip_id, name, start, length):
        clip = self.clips[clip_id]
        spec, placement, chunks = (
            clip[f"{f}:{name}@{self.slots[name]['number']}"] for f in ("spec", "placement", "chunks")
        )
        spec, placement = json.loads(spec), json.loads(placement)
        parts = self.parts(name, spec, placement, chunks)
        timing, main = spec["timing"], parts[""]
        if not 0 <= start <= clip["num_frames"] - length:
            raise NotAllowedError
        if timing["kind"] == "per_frame":
            return {name: main(start, length)}
        if timing["kind"] == "rate":
            per_frame = Fraction(timing["hz"]) / Fraction(clip["fps"])
            return {name: main(math.floor(start * per_frame), math.floor(length * per_frame))}
        if timing["kind"] == "static":
            rows = main(0, placement["arrays"][""][0])
            zeros = np.zeros((spec["static_rows"] - len(rows), *rows.shape[1:]), rows.dtype)
            mask = {f"{name}_mask": np.arange(spec["static_rows"]) < placement["tokens"]} if spec["padded"] else {}
            return {name: np.concatenate([rows, zeros]), **mask}
        if timing["kind"] == "ragged":
            offsets = parts["offsets"](start, length + 1)
            return {name: main(offsets[0], offsets[-1] - offsets[0]), f"{name}_offsets": offsets - offsets[0]}
        stride = timing["stride"]
        k, spare = divmod(length - 1, stride)
        if timing["kind"] == "segments":
            fits = length == timing["length"] or (timing["prefixes"] and length < timing["length"])
            if spare or not fits or start not in timing["starts"]:
                raise NotAllowedError
            return {name: main(timing["starts"].index(start) * (1 + (timing["length"] - 1) // stride), 1 + k)}
        hop = stride // timing["phases"]
        if spare or start % hop or not (start < stride or spec["heads"] or timing["allow_slices"]):
            raise NotAllowedError
        first, p = start // stride, start % stride // hop
        rows = parts[f"phase{p}" if p else ""](first, 1 + k)
        if spec["heads"] and first:
            rows[:1] = parts["heads"](start // hop, 1)
        return {name: rows}

    def parts(self, name, spec, placement, packed):
        """For each part, a function from a first row and a count to those rows."""
        parts, at = {}, 0
        for part, (rows, chunk_rows, shard_chunks, inline) in placement["arrays"].items():
            kind = {"dtype": "int64", "row_shape": [], "codec": "blosc"} if part == "offsets" else spec
            sizes = np.frombuffer(packed, "<u4", math.ceil(rows / chunk_rows), at).tolist()
            dtype = np.dtype(kind["dtype"].replace("bfloat16", "uint16"))
            at += 4 * len(sizes) + inline * rows * math.prod(kind["row_shape"]) * dtype.itemsize
            array = self.folder / placement["group"] / (f"{name}_{part}" if part else name)
            parts[part] = Array(array, kind, dtype, sizes, chunk_rows, shard_chunks)
        assert at == len(packed)
        return parts


class Array:
    def __init__(self, path, kind, dtype, sizes, chunk_rows, shard_chunks):
        self.path, self.shape, self.codec, self.dtype = path, kind["row_shape"], kind["codec"], dtype
        self.sizes, self.chunk_rows, self.shard_chunks = sizes, chunk_rows, shard_chunks

    def __call__(self, first, count):
        rows = [self.chunk(r // self.chunk_rows)[r % self.chunk_rows] for r in range(first, first + count)]
        return np.array(rows, self.dtype).reshape(count, *self.shape)

    def chunk(self, c):
        s = c // self.shard_chunks
        with open(f"{self.path}/c/{s}" + "/0" * len(self.shape), "rb") as shard:
            shard.seek(sum(self.sizes[s * self.shard_chunks : c]))
            data = shard.read(self.sizes[c])
        assert crc32c(data[:-4]) == int.from_bytes(data[-4:], "little")
        plain = numcodecs.Blosc().decode(data[:-4]) if self.codec == "blosc" else data[:-4]
        return np.frombuffer(plain, self.dtype).reshape(self.chunk_rows, *self.shape)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every timing over 13 frames, in several shards, after an update, a removal and a change of encoder."""
    import latentstore as ls
    from latentstore.format import shards
    from tests.support.cli import run
    from tests.support.stores import BF16

    folder, rng = tmp_path_factory.mktemp("store"), np.random.default_rng(0)

    def rows(count, dtype=np.float32):
        return rng.integers(1, 100, (count, 2, 3)).astype(dtype)

    streams = {
        "per_frame": rows(13),
        "raw": ls.Stream(rows(13, np.uint8), compress=False, chunk_rows=2),
        "rate": ls.Stream(rng.normal(size=44), ls.Rate(100), chunk_rows=4),
        "text": ls.Stream(np.float16([[1, 2], [3, 4], [0, 0]]), ls.Static()),
        "mask": ls.Stream(rng.random((3, 3)) < 0.5, ls.Static()),
        "ragged": ls.Stream([rows(frame % 3) for frame in range(13)], ls.Ragged(), chunk_rows=3),
        "segments": ls.Stream(rows(6), ls.Segments(9, [0, 3], 4)),
        "prefixes": ls.Stream(rows(6), ls.Segments(9, [1, 4], 4, prefixes=True)),
        "headless": ls.Stream(rows(4), ls.Causal(4)),
        "slices": ls.Stream(rows(4), ls.Causal(4, allow_slices=True)),
        "heads": ls.Stream(rows(4, BF16), ls.Causal(4), heads=rows(4, BF16)),
        "phases": ls.Stream([rows(4), rows(3)], ls.Causal(4, 2), heads=rows(7)),
    }
    with pytest.MonkeyPatch.context() as patch, ls.Writer(folder, replace=["per_frame"]) as writer:
        patch.setattr(shards, "SHARD_BYTES", 40)
        writer.add("clip", streams, fps="30000/1001")
        writer.add("gone", {"raw": rows(2)}, fps=25)
        writer.commit()
        writer.add("clip", {"per_frame": ls.Stream(rows(13), provenance={"model": "new"})}, mode="update")
    run("rm", folder, "gone")
    return folder


def test_a_reader_written_from_the_page_serves_and_refuses_the_same_windows(folder):
    import latentstore as ls

    second, clip = SecondReader(folder), ls.open(folder)["clip"]
    assert list(second.clips) == ["clip"]
    for name in clip.streams:
        served = 0
        for start, length in ((start, length) for start in range(14) for length in (1, 2, 5, 9, 13)):
            try:
                expected = clip.read(start, length, name)
            except ls.WindowError:
                with pytest.raises(NotAllowedError):
                    second.read("clip", name, start, length)
                continue
            served += 1
            actual = second.read("clip", name, start, length)
            assert {key: (rows.shape, rows.tobytes()) for key, rows in actual.items()} == {
                key: (rows.shape, rows.tobytes()) for key, rows in expected.items()
            }, (name, start, length)
        assert served > 1, name


def test_the_bytes_on_the_page_are_what_its_example_writes(tmp_path, monkeypatch):
    import latentstore as ls

    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], {"ls": ls, "np": np})
    [shard] = tmp_path.glob("store/clips/18/hello.*/x/c/0/0")
    assert shard.read_bytes() == bytes.fromhex("".join(line[2:].split("#")[0] for line in blocks["shard"].splitlines()))
    shown, written = (checked_entry(t) for t in (blocks["json"], max(tmp_path.rglob("0*1.json")).read_text()))
    assert (shown.keys(), shown["schema"]) == (written.keys(), written["schema"])
    assert SecondReader(tmp_path / "store").read("Hello", "x", 3, 2)["x"].tolist() == [[7, 8], [9, 10]]
