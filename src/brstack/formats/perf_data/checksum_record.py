"""Stores the checksum of a binary with no build id, in a record that perf passes over silently.

It is an event update of a kind of our own, which precedes the mapping that it names.
"""

import struct

from brstack.formats.perf_data import abi, encode
from brstack.model.events import Event, Mapping

# The last letter is the version.
KIND = int.from_bytes(b"brs-sum1", "little")
_BODY = struct.Struct("<4Qi20s")


def pack(mapping: Mapping) -> bytes:
    body = _BODY.pack(KIND, 1, mapping.time, mapping.start, mapping.pid, mapping.checksum)
    return encode.record(abi.Record.EVENT_UPDATE, body)


class Checksums:
    """Holds each checksum until its mapping's turn in time."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, int, int], bytes] = {}

    def add(self, body: memoryview) -> None:
        _, _, time, start, pid, checksum = _BODY.unpack_from(body)
        self._waiting[time, start, pid] = checksum

    def complete(self, event: Event) -> Event:
        if not self._waiting or not isinstance(event, Mapping):
            return event
        return event._replace(checksum=self._waiting.pop((event.time, event.start, event.pid), b""))
