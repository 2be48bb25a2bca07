"""Keeps a guest kernel's symbols in perf's build-id cache, where perf looks for them too."""

import os
from contextlib import suppress

from brstack.symbols.elf import read_regular


def cache_root() -> str:
    return os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug")


def cached_kallsyms(build_id: bytes) -> bytes:
    return read_regular(f"{cache_root()}/[kernel.kallsyms]/{build_id.hex()}/kallsyms")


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
