"""Keeps a recording's names and paths from acting on a terminal."""

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
# os.fsdecode turns each byte that is not UTF-8 into one of these surrogates.
_ESCAPES |= {0xDC00 + code: f"\\x{code:02x}" for code in range(0x80, 0x100)}


def printable(text: str) -> str:
    """The text on one line, with control characters and stray bytes spelled as `\\xNN`."""
    return text if text.isprintable() else text.translate(_ESCAPES)
