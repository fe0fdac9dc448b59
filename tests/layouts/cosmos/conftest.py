import pytest

from tests.layouts.cosmos import reference
from tests.support.cli import run


@pytest.fixture(scope="session")
def camera(tmp_path_factory):
    """A folder of one camera with every control, and its lossless store."""
    root = tmp_path_factory.mktemp("cosmos")
    reference.write_clip(root / "data", "wide", 0)
    reference.write_clip(root / "data", "upright é", 1, count=7, size=(66, 46), tokens=600)
    run("import", "cosmos", root / "data", root / "store", "--workers", 0, "--codec", "lossless")
    return root / "data", root / "store"
