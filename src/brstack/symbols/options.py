"""Where to look for names, and how to spell them."""

from typing import NamedTuple


class SymbolOptions(NamedTuple):
    """Where to find the recorded binaries, and how to show their symbols.

    `symfs` is a folder that stands for the recorded machine's root.

    `binaries` are programs, libraries or debug files, under any name, to be matched by build id.
    `parameters` keeps the parameter lists in demangled C++ names.
    """

    symfs: str | None = None
    vmlinux: str | None = None
    kallsyms: str | None = None
    demangle: bool = True
    binaries: tuple[str, ...] = ()
    parameters: bool = False


DEFAULT_OPTIONS = SymbolOptions()
