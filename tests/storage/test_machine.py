from latentstore.storage.machine import machine_cache_dir


def test_our_variable_wins_over_xdg_which_wins_over_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("LATENTSTORE_CACHE", str(tmp_path / "ours"))
    assert machine_cache_dir() == tmp_path / "ours"
    monkeypatch.delenv("LATENTSTORE_CACHE")
    assert machine_cache_dir() == tmp_path / "xdg" / "latentstore"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert machine_cache_dir() == tmp_path / ".cache" / "latentstore"
