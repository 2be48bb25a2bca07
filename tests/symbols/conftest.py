import pytest


@pytest.fixture(autouse=True)
def no_outside_sources(monkeypatch, tmp_path):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "perf-cache"))
    monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "debuginfod-cache"))
