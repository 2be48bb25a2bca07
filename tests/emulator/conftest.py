import pytest


@pytest.fixture(autouse=True)
def private_build_id_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "build-ids"
    monkeypatch.setenv("PERF_BUILDID_DIR", str(folder))
