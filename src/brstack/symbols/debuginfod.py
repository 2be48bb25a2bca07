"""Fetches files by build id from the servers in DEBUGINFOD_URLS, into elfutils' own cache."""

import os
import shutil
import tempfile
import urllib.error
import urllib.request
from http.client import HTTPException

from brstack.model.errors import FormatError, warn
from brstack.symbols.elf import Elf

# Each server that cannot be reached costs one time-out, however many images there are.
_unreachable: set[str] = set()


def download(build_id: bytes, kind: str) -> str | None:
    """The path of a build's `executable` or `debuginfo`, if any server has it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = os.environ.get("DEBUGINFOD_CACHE_PATH") or f"{home}/debuginfod_client"
    path = f"{cache}/{build_id.hex()}/{kind}"
    if _is_build(path, build_id):
        return path
    for server in os.environ["DEBUGINFOD_URLS"].split():
        if server in _unreachable:
            continue
        try:
            if _fetch(f"{server.rstrip('/')}/buildid/{build_id.hex()}/{kind}", path, build_id):
                return path
        except urllib.error.HTTPError as refusal:
            refusal.close()
        except (OSError, ValueError, HTTPException) as error:
            _unreachable.add(server)
            warn(f"not using debuginfod at {server}: {error}")
    return None


def _fetch(url: str, path: str, build_id: bytes) -> bool:
    timeout = float(os.environ.get("DEBUGINFOD_TIMEOUT") or 90)
    with urllib.request.urlopen(url, timeout=timeout if timeout > 0 else None) as response:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
            partial = f"{folder}/partial"
            with open(partial, "wb") as file:
                shutil.copyfileobj(response, file)
            # What is left of the promised length, if the server hung up early.
            if getattr(response, "length", None) or not _is_build(partial, build_id):
                return False
            os.replace(partial, path)
    return True


def _is_build(path: str, build_id: bytes) -> bool:
    try:
        with Elf.open(path) as elf:
            return elf.build_id == build_id
    except (OSError, FormatError):
        return False
