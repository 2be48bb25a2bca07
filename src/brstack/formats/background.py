"""Does a writer's slow work on a thread of its own, so that a recorder can go on serving."""

import queue
import signal
import threading
from collections.abc import Callable


class Background:
    """A thread that compresses and writes for a recorder, with a bounded queue of jobs.

    Runs jobs in order. Once one has failed, the rest are dropped, and each call raises that.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._progress = threading.Event()
        # Bytes, each counted by one thread only.
        self._added = self._done = 0
        self._failure: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._added > self._done

    @property
    def is_behind(self) -> bool:
        """Half full: whoever can do without some jobs should."""
        return 2 * (self._added - self._done) > self._most_bytes

    def add(self, job: Callable[[], None], size: int) -> None:
        """Waits while the earlier jobs hold too many bytes. This one holds `size`."""
        while self._added - self._done > self._most_bytes:
            self._progress.wait()
            self._progress.clear()
        if self._failure:
            raise self._failure
        if self._thread is None:
            self._start()
        self._added += size
        self._jobs.put((job, size))

    def finish(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._jobs.put(None)
            thread.join()
        if self._failure:
            raise self._failure

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, daemon=True)
        # A signal that this thread took would not wake the one that waits for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        for job, size in iter(self._jobs.get, None):
            try:
                if not self._failure:
                    job()
            except Exception as error:
                self._failure = error
            del job  # it may hold a file open, and the next may be long in coming
            self._done += size
            self._progress.set()
