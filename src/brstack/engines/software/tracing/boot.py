"""Has a newborn process attach its segments and enter the cache, all without a stop."""

from brstack.engines.software.backend import Registers, machine_code
from brstack.engines.software.cache import segment
from brstack.engines.software.cache.arena import ArenaCall
from brstack.engines.software.tracing.memory import Memory

_ERASED = bytes(machine_code.LARGEST_STUB)


class Boot:
    """Has a new process map the cache by itself, with no stop for each call.

    The supervisor carries on as if the calls had been made, and checks at the next stop.
    """

    def __init__(self, calls: list[ArenaCall], memory: Memory, padding: range) -> None:
        self._calls, self._memory, self._padding = calls, memory, padding
        self._entering: Registers | None = None
        for call in calls:
            call.done(call.arguments[1])

    @property
    def has_begun(self) -> bool:
        return self._entering is not None

    @property
    def calls_again(self) -> list[ArenaCall]:
        """For a process that may have made any number of them."""
        return [
            call._replace(arguments=(*call.arguments[:2], call.arguments[2] | segment.REMAP))
            for call in self._calls
        ]

    def begin(self, native: Registers, entering: Registers) -> None:
        """Changes registers that would enter the cache, so that they run the stub first."""
        self._entering = entering.copy()
        stub = machine_code.mapping_stub([each.arguments for each in self._calls], native, entering)
        self._memory.write(self._padding.start, stub)
        entering.pc = self._padding.start

    def end(self, registers: Registers) -> Registers | None:
        """If the thread is still in the stub, returns the registers that it was to enter with."""
        self._memory.write(self._padding.start, _ERASED)
        return self._entering if registers.pc in self._padding else None
