"""A kind is one module."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from latentstore.ingestion import kinds
from latentstore.ingestion.kinds import KINDS


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_is_named_as_its_module_and_has_its_keys_documented(name):
    assert KINDS[name].model_fields["kind"].annotation.__args__ == (name,)
    assert re.search(rf"^\|[^|]*`{name}`", (Path(__file__).parents[3] / "docs/recipes.md").read_text(), re.M)


def test_a_module_with_a_kind_needs_no_other_line(tmp_path, monkeypatch):
    text = Path(kinds.__file__).with_name("waveform.py").read_text()
    (tmp_path / "samples.py").write_text(text.replace('"waveform"', '"samples"'))
    spec = importlib.util.spec_from_file_location(
        "other_kinds", kinds.__file__, submodule_search_locations=[str(tmp_path)]
    )
    monkeypatch.setitem(sys.modules, "other_kinds", table := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(table)
    del sys.modules["other_kinds.samples"]
    assert table.kind_named("samples")(kind="samples", rate=8000).rate == 8000
