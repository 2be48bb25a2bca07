"""Stores how far to trust a recording, in a record that perf passes over silently.

It is an event update of a kind of our own, with two doubles: the sampling error, and the share of
the processor time that was not sampled. One that is not known is negative.
"""

import struct

from brstack.formats.perf_data import abi, encode
from brstack.model.description import Accuracy

# The last letter is the version.
KIND = int.from_bytes(b"brs-acc1", "little")
_BODY = struct.Struct("<2Q2d")


def pack(accuracy: Accuracy) -> bytes:
    shares = (-1 if share is None else share for share in accuracy)
    return encode.record(abi.Record.EVENT_UPDATE, _BODY.pack(KIND, 1, *shares))


def unpack(body: memoryview) -> Accuracy:
    return Accuracy(*(share if 0 <= share <= 1 else None for share in _BODY.unpack_from(body)[2:]))
