"""Where things lie in the memory that the supervisor shares with a recorded process.

Offsets are from the start of the code, whose address differs from process to process:

    ... thread areas   each thread's log, slots and tables         | the process's own,
    RANGES             which addresses belong to which module      | and writable
    LEAVING            two words for each thread, as it leaves     |
    BIASES             where each module is loaded                 |
    CONTROL            the supervisor's state                      | the same in every process,
    0                  routines                                    | and read-only
    EXITS              for each thread area, a way out of the cache
    PAD_BUCKETS        a hash table of the pads that indirect branches land on
    BLOCKS ...         blocks, which grow up, and stubs, which grow down
"""

from enum import IntEnum

from brstack.model.runs import MOST_CALLERS

PAGE = 4096
MOST_THREADS = 4096
MOST_MODULES = 4096
MOST_RANGES = 1024

EXITS = 2 * PAGE
EXIT_SIZE = 64
PAD_BUCKETS = EXITS + MOST_THREADS * EXIT_SIZE
PAD_BUCKET_BITS = 16
BLOCKS = PAD_BUCKETS + (4 << PAD_BUCKET_BITS)
FIRST_CODE = 4 << 20
MOST_CODE = 128 << 20

CONTROL = -PAGE
# Offsets in the control page, a cache line each.
SUPERVISOR_ASLEEP = 0
SUPERVISOR_LOCK = 64
SPINS = 68
CHECKS_EXEC = 128

# For each module, its load address and the negative of that.
BIAS_SIZE = 16
BIASES = CONTROL - MOST_MODULES * BIAS_SIZE
LEAVING_SIZE = 16
LEAVING = BIASES - MOST_THREADS * LEAVING_SIZE
# A range has a start, an end, and what to add to an address in it to get its place. The last that
# holds an address counts. In the first one's stead are the bytes in use, and a flag that has every
# change of mappings reported.
RANGE_SIZE = 32
RANGES = LEAVING - MOST_RANGES * RANGE_SIZE

# A place names code wherever it is loaded: a module's number, and an offset from this far below
# its load address, so that a branch may lead out of it in either direction.
MODULE_SHIFT = 48
HEADROOM = 1 << 32

# A log entry holds a site's number, a word that is 0 past the log's end, and any indirect target.
# The log ends at the thread's base, so it is full when the position in it is no longer negative.
ENTRY_SIZE = 16
ENTRY_HAS_ROOM = 4
LOG_ENTRIES = 512
# The most entries that a thread can log between two checks for a full log.
LOG_SLACK = 32

# Offsets from a thread's base.
SAVED_REGISTERS = 0x300
# By the low byte of a return address, the landing of the call that last pushed such a one.
LANDINGS = 0x800
VECTORS = PAGE
TARGETS = 6 * PAGE  # where a chunk's targets are gathered
# By a hash of an indirect branch's target, the pad that was last found for it.
RECENT_PADS = 8 * PAGE
RECENT_PADS_SIZE = 1 << 16
RING = RECENT_PADS + RECENT_PADS_SIZE

# The ring buffer holds chunks. A chunk has four words: its first branch's number, the clock, and
# its counts of sites and of bytes. Then come the 32-bit sites and, aligned, the odd sites' targets.
# A chunk that starts near the end runs on past it, and the next starts that far in.
RING_SIZE = 1 << 18
CHUNK_HEADER = 32
# A chunk with this count of sites holds the return addresses on the stack, after so many branches.
STACK_CHUNK = 2**32 - 1
# The most that a thread publishes at once: a stack, and then its log.
LARGEST_CHUNK = 2 * CHUNK_HEADER + 8 * (MOST_CALLERS + 1) + (LOG_ENTRIES + LOG_SLACK + 2) * (4 + 8)

THREAD_BASE = PAGE + LOG_ENTRIES * ENTRY_SIZE  # a thread may step back from the start of its log
THREAD_SIZE = THREAD_BASE + RING + RING_SIZE + (LARGEST_CHUNK + PAGE - 1 & -PAGE)

# For `count`, a thread's area goes on with a counter for each range, and then those of the pairs of
# a range and an indirect target. A pair's lies `to_pairs` beyond its range's, and further by a hash
# of the target's key. Its upper half holds that key.
COUNTERS = THREAD_SIZE - THREAD_BASE
FEWEST_COUNTERS, MOST_COUNTERS = 1 << 18, 1 << 21
PAIR_BITS, PAIR_HASH = 16, 0x61C88647
_BESIDE_COUNTERS = THREAD_SIZE + COUNTERS + PAGE + (8 << PAIR_BITS)
# The ring then holds the pairs that others have displaced: a counter's offset, and what it held.
EVICTION_SIZE = 16


def counting_thread_size(counters: int) -> int:
    return _BESIDE_COUNTERS + 16 * counters


def most_counters(thread_size: int) -> int:
    return (thread_size - _BESIDE_COUNTERS) // 16


def to_pairs(counters: int) -> int:
    return COUNTERS + 8 * counters + PAGE


def thread_area(number: int, size: int = THREAD_SIZE) -> int:
    return RANGES - (number + 1) * size


def reach(base: int, thread_size: int) -> range:
    """All the addresses that a cache may come to take."""
    return range(base + thread_area(MOST_THREADS - 1, thread_size), base + MOST_CODE)


class Slot(IntEnum):
    """A thread's 64-bit variables, as offsets from its base."""

    LOG = 0x380  # the position in the log, while its register holds something else
    START = 0x388  # where the log's first unpublished entry lies
    FIRST = 0x390  # how many branches came before that entry
    PERIOD = 0x398
    SKIP = 0x3A0  # so many branches at the start of each period need not be published
    HEAD = 0x3A8
    PC = 0x3B0
    FLAGS = 0x3B8
    STUB = 0x3C0
    RESUME = 0x3C8
    STAMP = 0x3D0  # the clock at the last service
    BUDGET = 0x3D8  # a burst ends when the thread has spent these ticks
    LONGEST = 0x3E0  # a step between services is charged no more ticks than this
    SPUN = 0x3E8  # the ticks that it has spent publishing, or waiting for answers without sleeping
    NEXT_PC = 0x3F0
    BLOCK = 0x3F8
    PROGRAM_BASE = 0x400  # the program's own value of the register that holds the thread's base
    SELF = 0x408
    EXIT = 0x410
    MAY_CALL = 0x418  # whether the thread may make system calls of ours, to sleep and to wake
    SECONDS = 0x420
    NANOSECONDS = 0x428
    TRANSFERRED = 0x430
    TRANSFER_CALL = 0x438
    TAIL = 0x440
    STOP = 0x448
    LATE_BUDGET = 0x450  # nothing is published until the budget has fallen to this
    MISSED_SITE = 0x460  # the indirect branch whose target was last not found
    CHUNK = 0x468  # the chunk being written
    COUNTS = 0x470  # the thread counts its branches, and logs none
    STAMPS_WAITS = 0x478  # for a trace, an empty chunk gives the time after each wait
    TO_PAIRS = 0x458
    # The addresses that a system call in progress may remap; the end is 0 if there is none.
    REMAP_START = 0x480
    REMAP_END = 0x488
    REPORTED_CALL = 0x490  # one more than the number of a call whose result is to be reported
    # A full log that no sample needs starts again at once, while FIRST is below this,
    LAPS_END = 0x498
    MOST_LAPPED = 0x4A0  # which is never more than so many branches ahead
    CALL = 0x4A8  # one more than the number of the system call that the thread is making
    IN_CALLS = 0x4B0  # the ticks that it has spent in the program's system calls, asleep or not
    # The supervisor polls these, so they have a cache line of their own.
    REQUEST = 0x4C0
    ASLEEP = 0x4C8
    LEFT = 0x4D0
    NUDGED = 0x4D8  # the ring wants emptying, but the thread is not waiting for that
    STACKS_FROM = 0x500  # the stack is unwound from this point of each period on; 0 for never
    # The thread reads its stack only between these, since it must not fault.
    STACK_LOW = 0x508
    STACK_HIGH = 0x510
    STACK_POSITION = 0x518  # how many branches came before the stack being unwound
    SET_ASIDE = 0x520  # one more than its reason for the service, while it asks for UNWIND
    RETRIES_STACK = 0x528  # that answer was the rules that it lacked, and not the stack itself
    KEPT_REGISTERS = 0x530  # nine words, for the supervisor to unwind with


class Reason(IntEnum):
    """Why a thread entered the service routine. From DRAIN on, it asks the supervisor."""

    CHECK = 0
    RETURNED = 1
    DRAIN = 2
    SIGRETURN = 3
    REPORT = 4
    EXPIRED = 5
    INTERRUPTED = 6
    MISS = 7
    INDIRECT_MISS = 8
    STALE = 9
    SYSCALL = 10
    UNWIND = 11
    # The supervisor has seen the request, and will answer by stopping the thread.
    HELD = 255
