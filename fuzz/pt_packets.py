"""Puts well-formed Intel PT packets where they do not belong."""

from random import Random

from mutate import NUMBERS, few, mutated

from brstack.formats.intel_pt.packets import PSB_BYTES, split

_TIP, _ENABLE, _DISABLE, _FUP = 0x0D, 0x11, 0x01, 0x1D
_PSB_END, _OVERFLOW = b"\x02\x23", b"\x02\xf3"


def damaged(random: Random, data: bytes) -> bytes:
    packets, addresses = _split(data)
    for _ in few(random):
        at = random.randrange(len(packets) + 1)
        packets[at : at + random.choice((0, 0, 1, 9))] = [_invented(random, addresses)]
    result = b"".join(packets)
    return mutated(random, result, packets or [PSB_BYTES]) if random.random() < 0.3 else result


def _split(data: bytes) -> tuple[list[bytes], list[int]]:
    found = list(split(data))
    return [packet for packet, _ in found], [0, *dict.fromkeys(ip for _, ip in found)]


def _invented(random: Random, addresses: list[int]) -> bytes:
    def with_address(opcode: int) -> bytes:
        near = random.choice(addresses) + random.choice((0, 0, random.randrange(16)))
        address = random.choice(NUMBERS) if random.random() < 0.1 else near
        form, size = random.choice(((0, 0), (1, 2), (2, 4), (3, 6), (4, 6), (6, 8), (6, 8)))
        return bytes([opcode | form << 5]) + (address % 2**64).to_bytes(8, "little")[:size]

    def extended(opcode: int, size: int) -> bytes:
        return bytes([2, opcode]) + random.randbytes(size)

    time = b"\x19" + (random.choice(NUMBERS) % 2**56).to_bytes(7, "little")
    clock = time + b"\x02\x73" + random.randbytes(2) + b"\0\x05\0" + extended(0x03, 2)
    mode = bytes([0x99, random.choice((1, 2, 0x20, 0x21, 0x22))])
    ticks = b"".join(random.choices((b"\x59\x03", b"\x59\xfe", b"\x53", b"\xff\xff\xfe"), k=3))
    return random.choice(
        (
            with_address(random.choice((_TIP, _ENABLE, _DISABLE, _FUP))),
            with_address(_FUP) + with_address(random.choice((_TIP, _DISABLE))),
            with_address(_DISABLE) + with_address(_ENABLE),
            _OVERFLOW + with_address(random.choice((_FUP, _TIP, _ENABLE))),
            mode + with_address(_FUP) + with_address(_TIP),
            PSB_BYTES
            + clock
            + mode
            + with_address(_FUP)
            + random.choice((_PSB_END, _OVERFLOW, b"")),
            clock + ticks,
            random.choice((mode, ticks, time)),
            extended(0xA3, 6) * random.choice((1, 40)),
            bytes([random.randrange(4, 256, 2)]),
            extended(*random.choice(((0x63, 1), (0x33, 0), (0x83, 0), (0x92, 4), (0x13, 2)))),
        )
    )
