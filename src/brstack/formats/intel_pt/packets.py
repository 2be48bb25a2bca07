# cython: boundscheck=False
"""Tells the kind, size and payload of an Intel PT packet from its bytes.

The walker parses the most common packets itself, as they come.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy

if TYPE_CHECKING:  # the compiler has these from packets.pxd
    from cython.cimports.brstack.formats.intel_pt.packets import (
        BBP,
        BEP,
        CBR,
        CLAIMS_FUP,
        FUP,
        IGNORED,
        MODE_EXEC,
        MODE_TSX,
        MTC_OR_CYC,
        OVF,
        PIP,
        PSB,
        PSBEND,
        STOP,
        TIP,
        TIP_PGD,
        TIP_PGE,
        TMA,
        TNT,
        TSC,
        UNKNOWN,
        Packet,
        expand_ip,
        ip_size,
    )

PSB_BYTES = b"\x02\x82" * 8
# No packet is longer than a PSB. Parsers may read this far from a packet's start.
PADDING = bytes(len(PSB_BYTES))

# Each packet's kind and size, by its first byte.
_PLAIN = {
    **dict.fromkeys(range(4, 256, 2), (TNT, 1)),
    **{
        low | form << 5: (kind, 1 + ip_size(form << 5))
        for low, kind in {0x0D: TIP, 0x11: TIP_PGE, 0x01: TIP_PGD, 0x1D: FUP}.items()
        for form in (0, 1, 2, 3, 4, 6)
    },
    0x00: (IGNORED, 1),  # PAD
    0x19: (TSC, 8),
    0x59: (MTC_OR_CYC, 2),
}
# By the byte after 0x02.
_EXTENDED = {
    0x03: (CBR, 4),
    0x12: (IGNORED, 6),  # PTW
    0x13: (IGNORED, 4),  # CFE
    0x22: (IGNORED, 4),  # PWRE
    0x23: (PSBEND, 2),
    0x32: (IGNORED, 10),  # PTW
    0x33: (BEP, 2),
    0x43: (PIP, 8),
    0x53: (IGNORED, 11),  # EVD
    0x62: (IGNORED, 2),  # EXSTOP
    0x63: (BBP, 3),
    0x73: (TMA, 7),
    0x82: (PSB, 16),
    0x83: (STOP, 2),
    0x92: (CLAIMS_FUP, 6),  # PTW
    0xA2: (IGNORED, 7),  # PWRX
    0xA3: (TNT, 8),
    0xB2: (CLAIMS_FUP, 10),  # PTW
    0xB3: (CLAIMS_FUP, 2),  # BEP
    0xC2: (IGNORED, 10),  # MWAIT
    0xC3: (IGNORED, 11),  # MNT
    0xC8: (IGNORED, 7),  # VMCS
    0xE2: (CLAIMS_FUP, 2),  # EXSTOP
    0xF3: (OVF, 2),
}
_table = bytearray(
    number
    for packets, opcode_size in ((_PLAIN, 1), (_EXTENDED, 2))
    for byte in range(256)
    for number in packets.get(byte, (UNKNOWN, opcode_size))
)
_TABLE = cython.declare(cython.p_uchar, cython.cast(cython.p_uchar, bytearray_start(_table)))
_HALF_PSB = cython.declare(uint64_t, int.from_bytes(PSB_BYTES[:8], "little"))


@cython.cfunc
@cython.exceptval(check=False)
def parse(data: cython.p_const_uchar, item_size: cython.uint) -> Packet:
    """`item_size` is set within a block of processor state, whose items look like TNTs."""
    first: uint64_t = data[0]
    second: uint64_t = data[1]
    opcode_size: cython.uint = 2 if first == 2 else 1
    row: cython.p_uchar = _TABLE + 2 * (256 + second if first == 2 else first)
    packet = cython.declare(Packet)
    packet.kind, packet.size = row[0], row[1]
    memcpy(cython.address(packet.payload), data + opcode_size, 8)
    if packet.size < opcode_size + 8:
        packet.payload &= (cython.cast(uint64_t, 1) << 8 * (packet.size - opcode_size)) - 1
    if first == 2:
        if second == 0x13 and data[2] & 0x80:
            packet.kind = CLAIMS_FUP
        elif packet.kind == PSB:
            rest: uint64_t = 0
            memcpy(cython.address(rest), data + 8, 8)
            packet.kind = PSB if packet.payload == rest == _HALF_PSB else UNKNOWN
    elif item_size and first & 7 == 4:  # BIP
        packet.kind, packet.size = IGNORED, 1 + item_size
    elif first & 3 == 3:  # CYC
        goes_on: uint64_t = first & 4
        while goes_on and packet.size < 10:
            goes_on = data[packet.size] & 1
            packet.size += 1
        packet.kind = UNKNOWN if goes_on else MTC_OR_CYC
    elif first == 0x99:
        packet.kind = MODE_EXEC if second < 32 else MODE_TSX if second < 64 else UNKNOWN
        packet.size, packet.payload = 2, second & 31
    elif first == 0xD9:  # TRIG
        packet.kind = CLAIMS_FUP if second & 0x80 else IGNORED
        packet.size = 5 if second & 0x40 else 3
    return packet


def split(trace: bytes) -> Iterator[tuple[bytes, int]]:
    """Each packet's bytes, and the latest address so far. It is for tools that edit traces."""
    padded, at, last_ip = trace + PADDING, 0, 0
    while at < len(trace):
        packet: Packet = parse(
            cython.cast(cython.p_uchar, bytes_start(padded)) + cython.cast(uint64_t, at), 0
        )
        if packet.kind in (TIP, TIP_PGE, TIP_PGD, FUP) and packet.size > 1:
            last_ip = expand_ip(trace[at], packet.payload, last_ip)
        yield trace[at : at + packet.size], last_ip
        at += packet.size
