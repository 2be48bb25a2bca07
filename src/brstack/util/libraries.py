"""Names a library that is not installed, and says how to get it."""

from collections.abc import Iterator
from contextlib import contextmanager

from brstack.model.errors import UnsupportedError

# pip leaves this out on processors that it has no wheel for.
_BUILT_WITH_RUST = "iced-x86"


@contextmanager
def needs_library(package: str, feature: str) -> Iterator[None]:
    """Goes round the import of `package`, which is named as pip knows it."""
    try:
        yield
    except ModuleNotFoundError:
        message = f"{feature} needs the {package} library: run `pip install {package}`"
        if package == _BUILT_WITH_RUST:
            message += ", which takes a Rust compiler where there is no wheel"
        raise UnsupportedError(message) from None
