"""Where things lie in the memory that the supervisor shares with a process.

Offsets are from the start of the code window, which the process can only read and run:

    CONTROL         one page that all recorded processes share
    THREADS ...     an area for each thread, which its GS base points into
    0               routines
    EXITS           a few instructions for each thread, with which it leaves the cache
    LOOKUP          the first landing pad for each value of a target's low 16 bits
    BLOCKS ...      segments; blocks grow up from the start of each, stubs down from its end

In the cache, r11 is the thread's position in its log. The log lies just below the GS base, so
it is full when r11 is no longer negative.
"""

from enum import IntEnum

PAGE = 4096
MOST_THREADS = 4096

EXITS = PAGE
EXIT_SIZE = 32
LOOKUP = EXITS + MOST_THREADS * EXIT_SIZE
LOOKUP_SIZE = 8 << 16
BLOCKS = LOOKUP + LOOKUP_SIZE
MOST_CODE = 64 << 20

# A log entry holds a site's number and, for an indirect branch, its target.
ENTRY_SIZE = 16
LOG_ENTRIES = 512
# The most entries that a thread can log between two checks for a full log.
LOG_SLACK = 4

# Offsets from the GS base.
SAVED_REGISTERS = 0x100
RETURNS = 0x400
VECTORS = PAGE
TARGETS = 6 * PAGE  # where a chunk's targets are gathered
OUTBOX = 8 * PAGE

# The outbox is a ring of chunks. A chunk has four words: its first branch's number, the TSC, and
# its counts of sites and of bytes. Then come the 32-bit sites and, aligned, the odd sites' targets.
# A chunk that starts near the end runs on past it, and the next starts that far in.
OUTBOX_SIZE = 1 << 18
CHUNK_HEADER = 32
LARGEST_CHUNK = CHUNK_HEADER + (LOG_ENTRIES + LOG_SLACK + 1) * (4 + 8)

GS_BASE = PAGE + LOG_ENTRIES * ENTRY_SIZE  # a thread may step back from the start of its log
THREAD_SIZE = GS_BASE + OUTBOX + OUTBOX_SIZE + (LARGEST_CHUNK + PAGE - 1 & -PAGE)
THREADS = -MOST_THREADS * THREAD_SIZE
CONTROL = THREADS - PAGE

# Offsets in the control page, a cache line each.
DOORBELL = 0
SUPERVISOR_ASLEEP = 64
SUPERVISOR_LOCK = 128
SPINS = 132

REGISTERS = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11")


def saved_slot(register: str) -> int:
    return SAVED_REGISTERS + 8 * REGISTERS.index(register)


class Slot(IntEnum):
    """A thread's 64-bit variables, as offsets from its GS base."""

    LOG = 0x180  # r11, while r11 holds something else
    START = 0x188  # where the log's first unpublished entry lies
    FIRST = 0x190  # how many branches came before that entry
    PERIOD = 0x198
    SKIP = 0x1A0  # so many branches at the start of each period need not be published
    HEAD = 0x1A8
    PC = 0x1B0
    FLAGS = 0x1B8
    STUB = 0x1C0
    RESUME = 0x1C8
    STAMP = 0x1D0  # the TSC at the last service
    BUDGET = 0x1D8  # the thread leaves when it has spent these ticks
    LONGEST = 0x1E0  # a system call that takes more ticks than this has slept
    CALLS = 0x1E8
    NEXT_PC = 0x1F0
    BLOCK = 0x1F8
    PROGRAM_GS = 0x200
    SELF = 0x208
    EXIT = 0x210
    PATIENT = 0x218  # whether the thread may wait for an answer
    SECONDS = 0x220
    NANOSECONDS = 0x228
    TRANSFERRED = 0x230
    TRANSFER_CALL = 0x238
    TAIL = 0x240
    STOP = 0x248
    LATE_BUDGET = 0x250  # a burst's early part ends once the budget has fallen to this
    EARLY_COUNT = 0x258  # FIRST, as that part ends
    MISSED_SITE = 0x260  # the indirect branch whose target was last not found
    CHUNK = 0x268  # the chunk being written
    EARLY_BUDGET = 0x270  # BUDGET, as the early part ends
    NUDGE_AT = 0x278  # an outbox with more wants draining; if never, a full one ends the stay
    # The supervisor polls these, so they have a cache line of their own.
    REQUEST = 0x280
    ASLEEP = 0x288
    LEFT = 0x290
    NUDGED = 0x298  # the outbox wants emptying, but the thread is not waiting for that


class Reason(IntEnum):
    """Why a thread entered the service routine. From DRAIN on, it asks the supervisor."""

    CHECK = 0
    RETURNED = 1
    DRAIN = 2
    SIGRETURN = 3
    MISS = 4
    INDIRECT_MISS = 5
    STALE = 6
    SYSCALL = 7
    # The supervisor has seen the request, and will answer by stopping the thread.
    HELD = 255


# A stub ends in data: the program's address, where to resume, and the reason.
STUB_SIZE = 40
STUB_COMMITTED = 4
STUB_DATA = 24
PC_IN_SLOT = 1 << 63
