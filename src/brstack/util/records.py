"""Turns named tuples into what JSON can hold."""

from brstack.util.text import printable


def as_plain(value: object) -> object:
    """Bytes that are not UTF-8 would become lone surrogates, which strict parsers refuse."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    return printable(value) if isinstance(value, str) else value
