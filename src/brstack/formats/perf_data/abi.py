"""The numbers of the perf.data format, from Linux's perf_event.h and perf's file-format notes."""

MAGIC = b"PERFILE2"
PIPE_HEADER_SIZE = 16
FILE_HEADER_SIZE = 104
# Stands in the header's unused event-types offset until our writer has finished the file.
UNFINISHED = int.from_bytes(b"unfinish", "little")


class Record:
    """The types of record: PERF_RECORD_*."""

    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    THROTTLE = 5
    FORK = 7
    SAMPLE = 9
    MMAP2 = 10
    AUX = 11
    ITRACE_START = 12
    LOST_SAMPLES = 13
    SWITCH = 14
    SWITCH_CPU_WIDE = 15
    # The kernel's records end here, and the perf tool's begin.
    ATTR = 64
    TRACING_DATA = 66
    BUILD_ID = 67
    FINISHED_ROUND = 68
    AUXTRACE_INFO = 70
    AUXTRACE = 71
    EVENT_UPDATE = 78
    FEATURE = 80
    COMPRESSED = 81
    COMPRESSED2 = 83


class Misc:
    """The flags in a record's header: PERF_RECORD_MISC_*."""

    KERNEL = 1
    USER = 2
    GUEST_MODES = (4, 5)
    MODE_MASK = 7
    MMAP_DATA = 1 << 13
    SWITCH_OUT = 1 << 13
    COMM_EXEC = 1 << 13
    FORK_EXEC = 1 << 13
    MMAP_BUILD_ID = 1 << 14
    BUILD_ID_SIZE = 1 << 15


class Sample:
    """What a sample may hold: PERF_SAMPLE_*."""

    IP = 1 << 0
    TID = 1 << 1
    TIME = 1 << 2
    ADDR = 1 << 3
    READ = 1 << 4
    CALLCHAIN = 1 << 5
    ID = 1 << 6
    CPU = 1 << 7
    PERIOD = 1 << 8
    STREAM_ID = 1 << 9
    RAW = 1 << 10
    BRANCH_STACK = 1 << 11
    REGS_USER = 1 << 12
    STACK_USER = 1 << 13
    WEIGHT = 1 << 14
    DATA_SRC = 1 << 15
    IDENTIFIER = 1 << 16
    WEIGHT_STRUCT = 1 << 24
    WEIGHTS = WEIGHT | WEIGHT_STRUCT


class ReadFormat:
    """What comes with a counter's value: PERF_FORMAT_*."""

    TIMES = 1 << 0 | 1 << 1
    ID = 1 << 2
    GROUP = 1 << 3
    LOST = 1 << 4


SAMPLE_BITS = {
    "ip": Sample.IP,
    "tid": Sample.TID,
    "time": Sample.TIME,
    "addr": Sample.ADDR,
    "callchain": Sample.CALLCHAIN,
    "cpu": Sample.CPU,
    "period": Sample.PERIOD,
    "brstack": Sample.BRANCH_STACK,
    "data_src": Sample.DATA_SRC,
    "weight": Sample.WEIGHT,
    "weight_struct": Sample.WEIGHT_STRUCT,
}


class AttrFlag:
    """The one-bit fields of perf_event_attr."""

    DISABLED = 1 << 0
    INHERIT = 1 << 1
    EXCLUDE_USER = 1 << 4
    EXCLUDE_KERNEL = 1 << 5
    EXCLUDE_HV = 1 << 6
    MMAP = 1 << 8
    COMM = 1 << 9
    FREQ = 1 << 10
    TASK = 1 << 13
    PRECISE_SHIFT = 15
    SAMPLE_ID_ALL = 1 << 18
    EXCLUDE_HOST = 1 << 19
    EXCLUDE_GUEST = 1 << 20
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    USE_CLOCK_ID = 1 << 25


class Feature:
    """The optional sections of a file's header."""

    BUILD_ID = 2
    HOSTNAME = 3
    OS_RELEASE = 4
    VERSION = 5
    ARCH = 6
    NR_CPUS = 7
    CPU_DESCRIPTION = 8
    CPUID = 9
    COMMAND_LINE = 11
    EVENT_DESCRIPTION = 12
    BRANCH_STACK = 15
    DIRECTORY_FORMAT = 24


# The type and config of the event that counts nothing.
DUMMY_EVENT = 1, 9
MAP_SHARED = 1
MAP_PRIVATE = 2
BUILD_ID_LIMIT = 20
UPDATE_NAME = 2
