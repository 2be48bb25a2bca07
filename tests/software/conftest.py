import platform

import pytest


@pytest.fixture(autouse=True)
def in_scratch_folder_on_x86_64(tmp_path, monkeypatch):
    if platform.machine() != "x86_64":
        pytest.skip("the software engine needs an x86-64 host")
    monkeypatch.chdir(tmp_path)
