"""Parses one packet. The walker parses the common ones itself, as they come."""

from enum import IntEnum, auto
from typing import NamedTuple

PSB = b"\x02\x82" * 8
LONGEST = len(PSB)


class Kind(IntEnum):
    IGNORED = auto()
    # Taken/not-taken bits, a branch's target, tracing enabled and disabled, and a position.
    TNT = auto()
    TIP = auto()
    TIP_PGE = auto()
    TIP_PGD = auto()
    FUP = auto()
    # PTW, EXSTOP, BEP, CFE or TRIG, saying that the next FUP is its own.
    CLAIMS_FUP = auto()
    MODE_EXEC = auto()
    MODE_TSX = auto()
    PSB = auto()
    PSBEND = auto()
    OVF = auto()
    STOP = auto()
    TSC = auto()
    TMA = auto()
    CBR = auto()
    # MTC and CYC.
    TICK = auto()
    # A block of processor state begins, with items of 4 or 8 bytes, or ends.
    BBP = auto()
    BEP = auto()
    UNKNOWN = auto()


class Packet(NamedTuple):
    """`payload` is what follows the opcode, as a little-endian number."""

    kind: Kind
    size: int
    payload: int = 0


_K = Kind
_IP_KINDS = {0x0D: _K.TIP, 0x11: _K.TIP_PGE, 0x01: _K.TIP_PGD, 0x1D: _K.FUP}
_IP_SIZES = {0: 0, 1: 2, 2: 4, 3: 6, 4: 6, 6: 8}
# By the first byte.
_PLAIN = {
    **dict.fromkeys(range(4, 256, 2), (_K.TNT, 1)),
    **{
        low | form << 5: (kind, 1 + size)
        for low, kind in _IP_KINDS.items()
        for form, size in _IP_SIZES.items()
    },
    0x00: (_K.IGNORED, 1),  # PAD
    0x19: (_K.TSC, 8),
    0x59: (_K.TICK, 2),
}
# By the byte after 0x02.
_EXTENDED = {
    0x03: (_K.CBR, 4),
    0x12: (_K.IGNORED, 6),  # PTW
    0x22: (_K.IGNORED, 4),  # PWRE
    0x23: (_K.PSBEND, 2),
    0x32: (_K.IGNORED, 10),  # PTW
    0x33: (_K.BEP, 2),
    0x43: (_K.IGNORED, 8),  # PIP
    0x53: (_K.IGNORED, 11),  # EVD
    0x62: (_K.IGNORED, 2),  # EXSTOP
    0x63: (_K.BBP, 3),
    0x73: (_K.TMA, 7),
    0x83: (_K.STOP, 2),
    0x92: (_K.CLAIMS_FUP, 6),  # PTW
    0xA2: (_K.IGNORED, 7),  # PWRX
    0xA3: (_K.TNT, 8),
    0xB2: (_K.CLAIMS_FUP, 10),  # PTW
    0xB3: (_K.CLAIMS_FUP, 2),  # BEP
    0xC2: (_K.IGNORED, 10),  # MWAIT
    0xC3: (_K.IGNORED, 11),  # MNT
    0xC8: (_K.IGNORED, 7),  # VMCS
    0xE2: (_K.CLAIMS_FUP, 2),  # EXSTOP
    0xF3: (_K.OVF, 2),
}
_MODES = {0: _K.MODE_EXEC, 1: _K.MODE_TSX}
_UNKNOWN = _K.UNKNOWN, 1
_MODE, _TRIG, _CFE = 0x99, 0xD9, 0x13


def parse(data: bytes, at: int, item_size: int = 0) -> Packet:
    """`data` must go on for LONGEST bytes. `item_size` is set within a block of state."""
    first, second = data[at], data[at + 1]
    if item_size and first & 7 == 4:
        return Packet(_K.IGNORED, 1 + item_size)  # BIP
    if first & 3 == 3:
        size, goes_on = 1, first & 4
        while goes_on and size < 10:
            size, goes_on = size + 1, data[at + size] & 1
        return Packet(_K.UNKNOWN if goes_on else _K.TICK, size)
    if first == _MODE:
        return Packet(_MODES.get(second >> 5, _K.UNKNOWN), 2, second & 31)
    if first == _TRIG:
        has_count = second & 0x40
        return Packet(_K.CLAIMS_FUP if second & 0x80 else _K.IGNORED, 5 if has_count else 3)
    if first != 2:
        kind, size = _PLAIN.get(first, _UNKNOWN)
        return Packet(kind, size, int.from_bytes(data[at + 1 : at + size], "little"))
    if second == PSB[1]:
        return Packet(_K.PSB if data.startswith(PSB, at) else _K.UNKNOWN, LONGEST)
    if second == _CFE:
        return Packet(_K.CLAIMS_FUP if data[at + 2] & 0x80 else _K.IGNORED, 4)
    kind, size = _EXTENDED.get(second, (_K.UNKNOWN, 2))
    return Packet(kind, size, int.from_bytes(data[at + 2 : at + size], "little"))


def expand(first_byte: int, payload: int, last_ip: int) -> int | None:
    """The address in a TIP or a FUP, if any. It holds only what differs from the last."""
    form = first_byte >> 5
    if form == 3:
        return payload | (0xFFFF << 48 if payload >> 47 else 0)
    bits = 8 * _IP_SIZES[form]
    return last_ip >> bits << bits | payload if form else None
