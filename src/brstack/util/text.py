"""Keeps a recording's names and paths from acting on a terminal."""

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
# These break a line or reorder it.
_UNRULY = 0x61C, 0x200E, 0x200F, *range(0x2028, 0x202F), *range(0x2066, 0x206A)
_ESCAPES |= {code: f"\\u{code:04x}" for code in _UNRULY}
# os.fsdecode turns each byte that is not UTF-8 into one of these surrogates.
_ESCAPES |= {0xDC00 + code: f"\\x{code:02x}" for code in range(0x80, 0x100)}


def printable(text: str) -> str:
    """The text on one line, with control characters and stray bytes spelled as `\\xNN`."""
    return text if text.isprintable() else text.translate(_ESCAPES)
