"""The forms in which the public functions take paths."""

import os
from collections.abc import Iterable

Path = str | os.PathLike[str]


def as_names(paths: Path | Iterable[Path]) -> list[str]:
    """Takes one path, or several."""
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]
