import dataclasses
import tempfile

import numpy as np
import pyarrow as pa
import pytest

import latentstore as ls
from latentstore.format.commit import Committer
from latentstore.format.rows import column_types
from latentstore.format.segment import GROUP_ROWS, Segment
from latentstore.format.segment_writer import write_segment
from latentstore.storage.location import Location
from tests.support.stores import write_rows

IDS = 3 * GROUP_ROWS + 100


@pytest.fixture
def interleaved(tmp_path):
    """A store of three segments of several row groups that share many ids, and the value that each id should read."""
    for value in range(3):
        write_rows(tmp_path, [f"model{value}"], value)
    location, rng, expected, refs = Location(tmp_path), np.random.default_rng(0), {}, []
    with Committer(location) as committer:
        catalog = committer.catalog
        models = pa.concat_tables(each.read(column_types(catalog.schema)) for each in catalog.segments).sort_by("id")
        for value, count in enumerate((IDS - 50, GROUP_ROWS, 2 * GROUP_ROWS + 1)):
            ids = [f"c{number:05}" for number in np.sort(rng.choice(IDS, count, replace=False))]
            table = models.take([value] * count)
            for name, column in (("id", ids), ("generation", [value + 1] * count)):
                field = table.field(name)
                table = table.set_column(table.column_names.index(name), field, pa.array(column, field.type))
            refs.append(write_segment(location, table))
            expected |= dict.fromkeys(ids, value)
        changes = {"segments": tuple(refs), "clips": len(expected)}
        committer.publish("write", lambda catalog: dataclasses.replace(catalog.version, **changes))
    return location, expected


def writes(store):
    catalog = store._catalog
    return dict(zip(store.ids, catalog.column("write").to_pylist(), strict=True))


def test_a_merge_keeps_each_ids_newest_row_and_holds_one_row_group_of_each_segment(interleaved, monkeypatch):
    location, expected = interleaved
    before, wide, read = writes(ls.open(location.url)), [], Segment.read

    def note(segment, columns, group=None):
        if any(name.startswith("chunks:") for name in columns):
            wide.append((segment.ref.name, group))
        return read(segment, columns, group)

    monkeypatch.setattr(Segment, "read", note)
    with Committer(location) as committer:
        assert committer.compact() == 3
    assert len(wide) == len(set(wide)) >= 7
    assert None not in [group for _, group in wide]
    store = ls.open(location.url)
    assert [ref.rows for ref in store._catalog.version.segments] == [len(expected)]
    assert writes(store) == before
    assert list(store._catalog.segments[0].read({"id": pa.large_string()})["id"].to_pylist()) == sorted(expected)
    for clip_id in [*sorted(expected)[::97], *sorted(expected)[GROUP_ROWS - 1 :: GROUP_ROWS], max(expected)]:
        assert store[clip_id].read()["x"][0, 0] == expected[clip_id]


def test_a_merge_with_no_room_for_its_result_says_so_and_changes_nothing(interleaved, monkeypatch, tmp_path):
    location, expected = interleaved
    version = ls.open(location.url).version
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with Committer(location) as committer, pytest.raises(ls.StorageError, match=r"absent: .*set TMPDIR"):
        committer.compact()
    store = ls.open(location.url)
    assert (store.version, len(store)) == (version, len(expected))
