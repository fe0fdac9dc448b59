import subprocess
import sys

import pytest

import latentstore as ls
from latentstore import layouts

HEAVY = {"torch", "transformers", "cv2", "av", "zarr", "pandas", "duckdb", "s3fs"}


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_importing_loads_nothing_heavy():
    assert not loaded_by("import latentstore") & (HEAVY | {"pyarrow", "numpy"})


def test_reading_needs_neither_torch_nor_a_decoder():
    assert not loaded_by("import latentstore; latentstore.open, latentstore.Writer") & HEAVY


def test_every_public_name_exists_and_every_error_shares_the_base():
    exported = {name: getattr(ls, name) for name in ls.__all__}
    assert all(issubclass(value, ls.LatentStoreError) for name, value in exported.items() if name.endswith("Error"))


def test_importing_the_layouts_loads_nothing_heavy():
    assert not loaded_by("import latentstore.layouts") & (HEAVY | {"pyarrow", "numpy"})


@pytest.mark.parametrize("package", [ls, layouts])
def test_a_package_lists_its_own_names_and_has_no_others(package):
    assert [getattr(package, name).__name__ for name in dir(package)] == package.__all__
    with pytest.raises(AttributeError, match=f"module '{package.__name__}' has no attribute 'Missing'"):
        _ = package.Missing
