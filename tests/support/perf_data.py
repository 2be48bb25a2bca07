"""Builds perf.data byte by byte, independently of brstack's writer."""

import struct

IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID, RAW, BRANCH_STACK = (
    1 << bit for bit in range(12)
)
USUAL = IP | TID | TIME | BRANCH_STACK
ANY, CALL_STACK, HW_INDEX, COUNTERS = 1 << 3, 1 << 11, 1 << 17, 1 << 19
SAMPLE_ID_ALL = 18


class Builder:
    def __init__(self, order="<", fields=USUAL, branches=ANY, attr_size=112):
        self.order = order
        flags = 1 << (SAMPLE_ID_ALL if order == "<" else 63 - SAMPLE_ID_ALL)
        attr = self.pack("II5Q24xQ", 0, attr_size, 0, 1000, fields, 0, flags, branches)
        self.attr = attr.ljust(attr_size, b"\0")

    def pack(self, layout, *values):
        return struct.pack(self.order + layout, *values)

    def words(self, *values):
        return self.pack(f"{len(values)}Q", *values)

    def record(self, kind, body=b"", misc=2):
        return self.pack("IHH", kind, misc, 8 + len(body)) + body

    def sample(self, time, entries=((0x10, 0x20, 0),), before=b"", index=b"", after=b""):
        """Entries are newest first. `before` precedes their count, and `index` follows it."""
        start = self.words(0x1000) + self.pack("IIQ", 7, 8, time) + before
        stack = self.words(len(entries)) + index + b"".join(self.words(*e) for e in entries)
        return self.record(9, start + stack + after)

    def round(self):
        return self.record(68)

    def file(self, *records):
        data, start = b"".join(records), 104 + len(self.attr) + 16
        stride = len(self.attr) + 16
        numbers = self.words(0x32454C4946524550, 104, stride, 104, stride, start, len(data), 0, 0)
        return numbers + bytes(32) + self.attr + bytes(16) + data

    def pipe(self, *records):
        return self.words(0x32454C4946524550, 16) + self.record(64, self.attr) + b"".join(records)
