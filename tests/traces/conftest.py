import platform

import pytest
from support import pt

collect_ignore_glob = [] if platform.machine() == "x86_64" else ["*.py"]


@pytest.fixture(scope="session")
def libipt(tmp_path_factory):
    return pt.build_libipt(tmp_path_factory.mktemp("libipt"))
