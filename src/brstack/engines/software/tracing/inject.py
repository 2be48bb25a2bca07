"""Has a stopped thread make a system call of ours."""

import errno

from brstack.engines.common.procfs import Area
from brstack.engines.software.backend import Registers, machine_code
from brstack.engines.software.cache import segment
from brstack.engines.software.cache.arena import ArenaCall
from brstack.engines.software.tracing import ptrace
from brstack.engines.software.tracing.identity import Identity, shares_ipc_namespace
from brstack.engines.software.tracing.images import VDSO, own_vdso
from brstack.engines.software.tracing.memory import Memory
from brstack.engines.software.tracing.unsupported import Unrecordable

FILTERED = "its seccomp filter may forbid the system calls that map the code cache"

_PADDING = bytes(machine_code.STUB_SIZE)


def find_padding(areas: list[Area], memory: Memory) -> range:
    """Unused bytes that the process may run: the end of the vDSO, or else of some other code."""
    for area in sorted(areas, key=lambda area: area.path != VDSO):
        for size in (machine_code.LARGEST_STUB, len(_PADDING))[area.path != VDSO :]:
            if area.permissions == "r-xp" and memory.read(area.end - size, size) == bytes(size):
                return range(area.end - size, area.end)
    # Recorders that were killed have left their stubs in all of it.
    for area in areas:
        size = area.end - area.start - len(_PADDING)
        if area.path == VDSO and own_vdso().read(size, len(_PADDING)) == _PADDING:
            return range(area.start + size, area.end)
    raise Unrecordable("its code has no padding to borrow")


class Injection:
    """A system call of ours that a stopped thread is making.

    Begins the call; resume the thread until the call's exit, then `end` it.

    The call is made from a stub that goes on to put every register back, so the thread comes to
    no harm if the supervisor dies meanwhile.
    """

    def __init__(
        self,
        tid: int,
        registers: Registers,
        call: ArenaCall,
        memory: Memory,
        padding: int,
        identity: Identity,
    ) -> None:
        self._tid, self._registers, self._memory, self._padding = tid, registers, memory, padding
        self._call, self._identity = call, identity
        self._is_writable = not call.arguments[2] & segment.READ_ONLY
        self._lent = None
        # Some other process of that user has mapped the segment too, and could steer this one.
        self.is_overheard = False
        if call.segment and not shares_ipc_namespace(tid):
            raise Unrecordable("it has an IPC namespace of its own")
        if identity.has_own_filter:
            try:
                ptrace.suspend_seccomp(tid, True)
            except ProcessLookupError:
                raise
            except OSError:
                raise Unrecordable(FILTERED) from None
        memory.write(padding, machine_code.call_stub(registers))
        calling = registers.copy()
        calling.prepare_call(padding, call.number, call.arguments)
        calling.give_to(tid)
        if call.segment and not call.segment.is_public and identity.must_borrow:
            self._lent = call.segment
            self._lent.lend(identity.uid, identity.gid, self._is_writable)

    def end(self, result: int | None) -> tuple[Registers, int | None]:
        """Puts the thread back as it was. A result of None says to make the call again."""
        lent = self._lent
        if lent and result == -errno.EACCES and lent.borrower[1] != self._identity.gid:
            result = None  # it was lent to another group meanwhile
        self.abandon()
        self._registers.give_to(self._tid)
        self._memory.write(self._padding, _PADDING)
        if self._identity.has_own_filter:
            ptrace.suspend_seccomp(self._tid, False)
        self.is_overheard = bool(lent and self._is_writable and lent.attachments > 2)
        return self._registers, result

    def abandon(self) -> None:
        if self._lent:
            self._lent.take_back()
        self._lent = None
