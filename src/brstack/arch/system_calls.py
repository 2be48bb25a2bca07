"""The numbers of the system calls that brstack makes or watches for, on each processor."""

# On x86-64, on the newer processors that share one table, and on POWER.
_NUMBERS = {
    "chdir": (80, 49, 12),
    "clone": (56, 220, 120),
    "close": (3, 57, 6),
    "dup3": (292, 24, 316),
    "execve": (59, 221, 11),
    "execveat": (322, 281, 362),
    "exit_group": (231, 94, 234),
    "fcntl": (72, 25, 55),
    "getpid": (39, 172, 20),
    "getppid": (110, 173, 64),
    "kill": (62, 129, 37),
    "madvise": (28, 233, 205),
    "mkdirat": (258, 34, 287),
    "mlock": (149, 228, 150),
    "mmap": (9, 222, 90),
    "mount": (165, 40, 21),
    "mremap": (25, 216, 163),
    "munmap": (11, 215, 91),
    "nanosleep": (35, 101, 162),
    "openat": (257, 56, 286),
    "perf_event_open": (298, 241, 319),
    "pidfd_open": (434, 434, 434),
    "pipe2": (293, 59, 317),
    "ppoll": (271, 73, 281),
    "prctl": (157, 167, 171),
    "pwrite64": (18, 68, 180),
    "read": (0, 63, 3),
    "rt_sigaction": (13, 134, 173),
    "rt_sigreturn": (15, 139, 172),
    "setsid": (112, 157, 66),
    "symlinkat": (266, 36, 295),
    "tgkill": (234, 131, 250),
    "wait4": (61, 260, 114),
    "write": (1, 64, 4),
}
X86_64, GENERIC, POWER = (
    {name: numbers[column] for name, numbers in _NUMBERS.items()} for column in range(3)
)
I386 = {"perf_event_open": 336}
