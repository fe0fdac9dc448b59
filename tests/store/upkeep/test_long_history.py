from fractions import Fraction

import pytest

import latentstore as ls
from latentstore.format import compaction
from latentstore.format.commit import Committer, create_store
from latentstore.format.records import ClipRecord
from latentstore.storage.location import Location
from tests.store.upkeep.scenes import ROWS, draft, head, values
from tests.support.stores import write_rows


def requests_to_open(folder, clip_id):
    before = Location(folder).counters.requests
    assert ls.open(folder, cache_dir=folder / ".." / f"cache-{before}")[clip_id].num_frames == 4
    return Location(folder).counters.requests - before


def test_opening_costs_no_more_after_thousands_of_commits(tmp_path):
    folder, most = tmp_path / "store", 0
    create_store(Location(folder))
    with Committer(Location(folder)) as committer:
        for number in range(2000):
            # Most commits change only the recipe, which is many times cheaper and makes the log just as long.
            records = [ClipRecord(f"c{number}", "w", 1, None, 2e9, False, Fraction(25), 4)] if number % 8 == 0 else []
            committer.commit(records, recipe={"number": number})
            committer.compact(only_if_due=True)
            most = max(most, len(committer.catalog.segments))
        assert head(folder).number > 2000
        assert most <= compaction.DUE_SEGMENTS
        assert requests_to_open(folder, "c8") <= 4 + compaction.DUE_SEGMENTS
        committer.compact()
    assert (requests_to_open(folder, "c8"), len(ls.open(folder))) == (5, 250)


def test_a_committer_that_has_been_idle_takes_a_write_based_on_a_later_version(tmp_path):
    write_rows(tmp_path, "a", 1)
    with Committer(Location(tmp_path)) as idle:
        write_rows(tmp_path, "a", 2, mode="replace")
        assert idle.commit([draft(tmp_path, "a").tombstone()]) == {}
    assert values(tmp_path) == {}


def test_two_writes_of_one_clip_from_one_starting_point_are_not_merged_silently(tmp_path):
    write_rows(tmp_path, "a", 1)
    first, second = (draft(tmp_path, "a").finish(Fraction(25), 4, meta={"n": n}) for n in (1, 2))
    with Committer(Location(tmp_path)) as committer:
        assert "written twice at once" in committer.commit([first, second])["a"]
    assert ls.open(tmp_path)["a"].meta == {"n": 1}


def test_a_commit_onto_a_lost_catalog_is_an_error(tmp_path):
    write_rows(tmp_path, "a")
    writer = ls.Writer(tmp_path)
    writer.add("b", {"x": ROWS}, fps=25)
    Location(tmp_path).delete([info.key for info in Location(tmp_path).walk("catalog")])
    with pytest.raises(ls.CorruptDataError, match="latentstore repair"):
        writer.commit()
