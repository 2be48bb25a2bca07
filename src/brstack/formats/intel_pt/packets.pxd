from libc.stdint cimport uint64_t

# The kinds of packet, by their names in Intel's manual.
cdef enum:
    UNKNOWN
    IGNORED
    # Taken/not-taken bits, a branch's target, tracing enabled and disabled, and a position.
    TNT
    TIP
    TIP_PGE
    TIP_PGD
    FUP
    # PTW, EXSTOP, BEP, CFE or TRIG, saying that the next FUP is its own.
    CLAIMS_FUP
    MODE_EXEC
    MODE_TSX
    # A change of page tables.
    PIP
    # A point at which decoding can start, and the end of the status packets that follow it.
    PSB
    PSBEND
    OVF
    STOP
    TSC
    TMA
    CBR
    MTC_OR_CYC
    # A block of processor state begins, with items of 4 or 8 bytes, or ends.
    BBP
    BEP

# `payload` is what follows the opcode, as a little-endian number.
cdef struct Packet:
    int kind
    unsigned int size
    uint64_t payload

cdef Packet parse(const unsigned char *data, unsigned int item_size) noexcept


cdef inline uint64_t ip_size(uint64_t first_byte) noexcept:
    """The bytes of address in a TIP or a FUP: a digit for each form. Two forms are reserved."""
    return 0x08066420ULL >> (first_byte >> 5 << 2) & 15


cdef inline uint64_t expand_ip(uint64_t first_byte, uint64_t payload, uint64_t last_ip) noexcept:
    """The address in a packet that has one. It holds only the bytes that differ from the last."""
    cdef uint64_t low = ~0ULL >> (64 - 8 * ip_size(first_byte))
    cdef uint64_t sign = -(payload >> 47 & 1)
    return payload & low | (sign if first_byte >> 5 == 3 else last_ip) & ~low
