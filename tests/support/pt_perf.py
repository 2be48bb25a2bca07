"""Wraps Intel PT packets in the records that `perf record -e intel_pt//u` writes."""

import struct

from support.pt import load_segments

PMU, TSC_BIT, MTC_BIT, MTC_BITS = 8, 1 << 10, 1 << 9, 15 << 14
NO_CPU = 2**32 - 1


def record(kind, body, misc=0):
    body += bytes(-len(body) % 8)
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


def kernels(kind, body, time, tid=7, cpu=0, misc=0):
    body += bytes(-len(body) % 8)
    return record(kind, body + struct.pack("<IIQQQ", 7, tid, time, cpu, 1), misc)


def aux(packets, offset=0, cpu=0, reference=1):
    packets += bytes(-len(packets) % 8)
    header = struct.pack("<3Q4I", len(packets), offset, reference, cpu % 64, 7, cpu, 0)
    return record(71, header) + packets


def perf_data(program, *records, snapshot=0, filters=b""):
    """A pipe's records. A tick is a nanosecond, and an MTC period is 8 crystal ticks of 100."""
    config, sample_type = TSC_BIT | MTC_BIT | 3 << 14, 1 << 16 | 1 << 7 | 7
    attr = struct.pack("<II5Q", PMU, 136, config, 1, sample_type, 0, 1 << 18 | 1 << 5)
    info = 1, PMU, 0, 1, 0, 1, TSC_BIT, 0, 2, snapshot, 1, MTC_BIT, MTC_BITS, 100, 1, 2, 10
    name = bytes(program.path) + b"\0"
    mappings = [
        kernels(1, struct.pack("<II3Q", 7, 7, address, size, offset) + name, 2, misc=2)
        for offset, address, size, flags in load_segments(program.path)
        if "E" in flags
    ]
    start = [
        b"PERFILE2" + struct.pack("<Q", 16),
        record(64, attr.ljust(136, b"\0") + struct.pack("<Q", 1)),
        record(80, struct.pack("<QI", 9, 24) + b"GenuineIntel,6,94,3".ljust(24, b"\0")),
        record(70, struct.pack("<18Q", *info, len(filters)) + filters + b"\0"),
        kernels(3, struct.pack("<II", 7, 7) + b"a.out\0", 1),
        *mappings,
        kernels(12, struct.pack("<II", 7, 7), 3),
    ]
    path = program.path.with_name("perf.data")
    path.write_bytes(b"".join([*start, *records]))
    return path
