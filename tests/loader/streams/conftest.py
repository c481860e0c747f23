import shutil

import pytest


@pytest.fixture(autouse=True)
def forget(tmp_path, monkeypatch):
    """Gives a function that removes the cached marks."""
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / ".cache"))
    return lambda: shutil.rmtree(tmp_path / ".cache" / "marks-v1", ignore_errors=True)
