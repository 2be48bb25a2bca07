"""What recordings carry about a guest, whose files no reader has: kallsyms, code and the vDSO.

They are kept by build id for as long as this process lives, because the profile that is made from
a recording outlasts it. Kallsyms also go to perf's build-id cache, where perf looks for them.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress

from brstack.model.errors import FormatError
from brstack.symbols.elf import open_regular

_contents: dict[bytes, bytes] = {}
# Stretches of code by address, and their addresses in order.
_code: dict[bytes, tuple[dict[int, bytes], list[int]]] = {}


def keep(build_id: bytes, contents: bytes) -> None:
    _contents[_key(build_id)] = contents


def find(build_id: bytes) -> bytes:
    return _contents.get(_key(build_id), b"")


def keep_code(build_id: bytes, stretches: Iterable[tuple[int, bytes]]) -> None:
    known, addresses = _code.setdefault(_key(build_id), ({}, []))
    for address, data in stretches:
        if address not in known:
            addresses.append(address)
        known[address] = data + known.get(address, b"")[len(data) :]
    addresses.sort()


def find_code(build_id: bytes, address: int, size: int) -> bytes:
    """May be short, or empty."""
    known, addresses = _code.get(_key(build_id), ({}, []))
    code = b""
    while len(code) < size and (index := bisect_right(addresses, address + len(code))):
        start = addresses[index - 1]
        if not (more := known[start][address + len(code) - start :][: size - len(code)]):
            break
        code += more
    return code


def _key(build_id: bytes) -> bytes:
    return build_id[:20].rstrip(b"\0")


def cache_root() -> str:
    return os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug")


def cached_kallsyms(build_id: bytes) -> bytes:
    with suppress(OSError, FormatError):
        path = f"{cache_root()}/[kernel.kallsyms]/{build_id.hex()}/kallsyms"
        with open_regular(path) as file:
            return file.read()
    return b""


def cache_kallsyms(build_id: bytes, text: bytes) -> None:
    """Replaces nothing that is there. A cache that cannot be written is no loss."""
    root, name = cache_root(), build_id.hex()
    folder = f"[kernel.kallsyms]/{name}"
    draft = f"{root}/{folder}/.{os.urandom(6).hex()}"
    with suppress(OSError):
        os.makedirs(f"{root}/{folder}", exist_ok=True)
        os.makedirs(f"{root}/.build-id/{name[:2]}", exist_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(text)
            os.link(draft, f"{root}/{folder}/kallsyms")
        finally:
            os.unlink(draft)
        os.symlink(f"../../{folder}", f"{root}/.build-id/{name[:2]}/{name[2:]}")
