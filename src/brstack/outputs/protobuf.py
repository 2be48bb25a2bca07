"""Encodes the fields of a protocol buffer."""


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number: int, *value: int | str | bytes) -> bytes:
    """A number, a string, or a message made of these fields."""
    if isinstance(value[0], int):
        return varint(number << 3) + varint(value[0])
    data = b"".join(part.encode() if isinstance(part, str) else bytes(part) for part in value)
    return heading(number, len(data)) + data


def heading(number: int, size: int) -> bytes:
    """What comes before a string or a message of that size."""
    return varint(number << 3 | 2) + varint(size)
