"""The events that travel between a recording's runs: mappings, names, forks, exits and gaps.

Times are in nanoseconds.
"""

from typing import NamedTuple

from brstack.model.runs import RunBatch

# The `pid` of the kernel's own mappings, which every process shares.
KERNEL_PID = -1
_ANONYMOUS = ("//anon", "/dev/zero", "/anon_hugepage", "/SYSV", "[stack", "[heap]", "[anon:")


class Origin(NamedTuple):
    """The event, thread and processor that a stored record came from. -1 is unrecorded."""

    event: int
    pid: int
    tid: int
    cpu: int


class Mapping(NamedTuple):
    """A process mapped part of a file, or anonymous memory, at `start`.

    A brief one was stored in perf's older form, which does not identify the file. One with a
    `symbol` is a made-up place for that one function of the file, whose address is not known.
    `contents` is for what a reader could find nowhere else: a guest kernel's symbols, or its vDSO.
    A `checksum` identifies a binary that has no build id.
    """

    time: int
    pid: int
    tid: int
    start: int
    size: int
    offset: int
    path: str
    protection: int = 5
    shared: bool = False
    major: int = 0
    minor: int = 0
    inode: int = 0
    build_id: bytes = b""
    generation: int = 0
    is_brief: bool = False
    symbol: str = ""
    contents: bytes = b""
    origin: Origin | None = None
    checksum: bytes = b""

    @property
    def is_anonymous(self) -> bool:
        """Whether it has no binary behind it. Runtimes use a memfd to map code in two places."""
        is_memfd = self.path.startswith("/memfd:") and not self.build_id and not self.checksum
        return is_memfd or not self.path or self.path.startswith(_ANONYMOUS)


class Comm(NamedTuple):
    """A thread took a name, perhaps by running a new program."""

    time: int
    pid: int
    tid: int
    name: str
    is_exec: bool = False
    origin: Origin | None = None


class Fork(NamedTuple):
    """A thread began. It is a new process if `pid` is not `parent_pid`.

    A recorder makes up a synthetic one for a thread that was already running. Such a process
    does not inherit its parent's mappings.
    """

    time: int
    pid: int
    tid: int
    parent_pid: int
    parent_tid: int
    is_synthetic: bool = False
    origin: Origin | None = None


class Exit(NamedTuple):
    """A thread ended."""

    time: int
    pid: int
    tid: int
    parent_pid: int
    parent_tid: int
    origin: Origin | None = None


class Lost(NamedTuple):
    """A gap: `number` records were dropped, or a thread began to run unrecorded."""

    time: int
    pid: int
    tid: int
    number: int
    origin: Origin | None = None


class Code(NamedTuple):
    """From here on in the stream, a process has these bytes at `address`, whatever its files say.

    They last until other Code or a Mapping replaces them, and a forked process inherits them.
    """

    time: int
    pid: int
    address: int
    data: bytes


class TraceError(NamedTuple):
    """A thread's trace could not be followed here. `address` is 0 if it is not known."""

    time: int
    pid: int
    tid: int
    address: int
    message: str


class Signal(NamedTuple):
    """A thread got a signal, when its next instruction was the one at `ip`.

    `code` is siginfo's `si_code`. For a fault, `ip` is the faulting instruction and `address` is
    `si_addr`. `sender` is the process that sent it. What is not known is None, or as `number`, 0.
    """

    time: int
    pid: int
    tid: int
    number: int
    ip: int
    code: int | None = None
    address: int | None = None
    sender: int | None = None


class Backtrace(NamedTuple):
    """A thread's call stack as its process was killed, unwound from the stack's memory.

    `addresses` are little-endian 64-bit words, innermost first. `are_returns` has a byte for each:
    1 for a return address, and 0 for that of an instruction that was interrupted.
    """

    time: int
    pid: int
    tid: int
    addresses: bytes
    are_returns: bytes


class Ending(NamedTuple):
    """A process ended: it exited with `status`, or if `signal` is not 0, that killed it."""

    time: int
    pid: int
    status: int = 0
    signal: int = 0
    dumped_core: bool = False


SideBand = Mapping | Comm | Fork | Exit | Lost
# Only complete traces have these.
TraceOnly = Code | TraceError | Signal | Backtrace | Ending
Event = RunBatch | SideBand | TraceOnly
