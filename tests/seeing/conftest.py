import shutil
from pathlib import Path

import pytest
from support.tools import brstack, run, tool


@pytest.fixture(scope="session")
def trips(tmp_path_factory):
    """A folder with trips.c, the PIE `trips` and its trace, which is the default recording."""
    folder = tmp_path_factory.mktemp("trips")
    shutil.copy(Path(__file__).with_name("trips.c"), folder)
    run(tool("gcc"), "-O1", "-g", "-pie", "-fPIE", "trips.c", "-o", "trips", cwd=folder)
    brstack("trace", "--engine", "software", "-o", "perf.data", "--", "./trips", cwd=folder)
    return folder
