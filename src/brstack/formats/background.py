"""Does a writer's slow work on a thread of its own, so that a recorder can go on serving."""

import signal
import threading
from collections import deque
from collections.abc import Callable


class Background:
    """Runs jobs in order. Once one has failed, the rest are dropped, and each call raises that."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._bytes = 0
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._is_running = False

    @property
    def is_busy(self) -> bool:
        return self._is_running

    @property
    def is_behind(self) -> bool:
        """Half full: whoever can do without some jobs should."""
        return 2 * self._bytes > self._most_bytes

    def add(self, job: Callable[[], None], size: int) -> None:
        """Waits while the earlier jobs hold too many bytes. This one holds `size`."""
        with self._changed:
            self._wait_for(lambda: self._bytes <= self._most_bytes)
            self._jobs.append((job, size))
            self._bytes += size
            if not self._is_running:
                self._is_running = True
                self._start()

    def finish(self) -> None:
        with self._changed:
            self._wait_for(lambda: not self._is_running)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    def _start(self) -> None:
        # A signal that this thread took would not wake the one that waits for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self._run, daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        while True:
            job, size = self._jobs[0]
            try:
                job()
            except Exception as error:
                self._failure = error
            with self._changed:
                self._jobs.popleft()
                self._bytes -= size
                self._is_running = bool(self._jobs) and not self._failure
                self._changed.notify_all()
                if not self._is_running:
                    return
