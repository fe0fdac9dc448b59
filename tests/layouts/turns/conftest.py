import json

import pytest

from tests.support.cli import run


@pytest.fixture
def imported(tmp_path):
    """Imports into `tmp_path / "store"`."""

    def go(source, *options, status=0):
        flags = "--workers", 0, "--failures", tmp_path / "failed.jsonl", "--json"
        return run("import", "turns", source, tmp_path / "store", *flags, *options, status=status)

    return go


@pytest.fixture
def causes(tmp_path):
    """The cause of each failure of the last import, by the part of the clip's id that its row gave."""

    def read():
        records = map(json.loads, (tmp_path / "failed.jsonl").read_text().splitlines())
        return {record["id"].partition("-")[0]: record["latentstore_failure"]["cause"] for record in records}

    return read
