"""Notices signals that come faster than the supervisor can pass them on.

Each signal stops a traced thread. If the next is due before the handler is done, the program's own
code never runs.
"""

# After so many signals with no progress between them, a thread runs natively for a while.
_MOST_IN_A_ROW = 32
# A thread is starved if it stood still for most of the time that so many timer signals took.
_TICKS_TO_JUDGE = 1024
# As si_code: SI_TIMER, and SI_KERNEL, which setitimer's signals have.
_FROM_TIMER = -2, 0x80


class SignalStorms:
    """One thread's recent signals. A program that signals itself is never `is_starved`."""

    is_starved = False
    _in_a_row = _ticks = _first_at = _last_at = _stalled_ns = 0

    def note(self, code: int, is_stalled: bool, now: int) -> None:
        """A thread `is_stalled` if it has run nothing since it came back from a handler."""
        self._in_a_row = self._in_a_row + 1 if is_stalled else 0
        if code in _FROM_TIMER:
            self._note_tick(is_stalled, now)
        self._last_at = now

    def take_break(self) -> bool:
        """Whether it is time for the thread to run natively."""
        if self._in_a_row <= _MOST_IN_A_ROW:
            return False
        self._in_a_row = 0
        return True

    def _note_tick(self, is_stalled: bool, now: int) -> None:
        if not self._ticks:
            self._first_at, self._stalled_ns = now, 0
        elif is_stalled:
            self._stalled_ns += now - self._last_at
        self._ticks = (self._ticks + 1) % _TICKS_TO_JUDGE
        if not self._ticks:
            self.is_starved = 2 * self._stalled_ns > now - self._first_at
