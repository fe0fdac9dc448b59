import os

import pytest


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """These tests make thousands of small files, and none of them cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
