"""JSON from a recording: of a bounded size in memory, and with names that files can have."""

import json
import re
from typing import Any

from brstack.model.errors import LimitError

_MOST_VALUES = 1 << 21
# os.fsdecode makes only the other surrogates.
_NOT_IN_NAMES = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def load(text: bytes, subject: str, most_values: int = _MOST_VALUES) -> Any:
    """Raises ValueError if it is not JSON."""
    if sum(map(text.count, b",[{")) > most_values:
        raise LimitError(f"{subject} holds more than {most_values:,} JSON values")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def as_name(value: object, longest: int = 1 << 13) -> str:
    if not isinstance(value, str) or len(value) > longest or _NOT_IN_NAMES.search(value):
        raise ValueError("a name is too long, or has a character that no name can have")
    return value
