import os
import signal
import tempfile

import pytest

# A shell's `&` or nohup would otherwise leave these ignored in every program that the tests start.
for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)

# Recording fills the build-id cache. This one is for the fixtures that several tests share.
_shared_cache = tempfile.TemporaryDirectory(prefix="brstack-cache-")
os.environ["PERF_BUILDID_DIR"] = _shared_cache.name


@pytest.fixture(autouse=True)
def empty_build_id_cache():
    """No test finds a binary that another has left."""
    with tempfile.TemporaryDirectory(prefix="brstack-cache-") as folder:
        os.environ["PERF_BUILDID_DIR"] = folder
        yield folder
        os.environ["PERF_BUILDID_DIR"] = _shared_cache.name
