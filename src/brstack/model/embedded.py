"""What a recording holds that no reader has: a guest's kallsyms, code and vDSO, and JITs' names."""

from collections.abc import Iterable


class EmbeddedFiles:
    """The files and code found in recordings so far, by build id."""

    def __init__(self) -> None:
        # By the path of a process's perf map: its saved jitdump, and where it wrote one itself.
        self.generated: dict[str, bytes] = {}
        self.jitdump_paths: dict[str, str] = {}
        # The perf maps whose code is looked up as it was at each sample's time.
        self.timed: set[str] = set()
        self._contents: dict[bytes, bytes] = {}
        # Stretches of code by address, and their addresses in order.
        self._code: dict[bytes, tuple[dict[int, bytes], list[int]]] = {}

    def add_file(self, build_id: bytes, contents: bytes) -> None:
        self._contents[_key(build_id)] = contents

    def file(self, build_id: bytes) -> bytes:
        return self._contents.get(_key(build_id), b"")

    def add_code(self, build_id: bytes, stretches: Iterable[tuple[int, bytes]]) -> None:
        known, addresses = self._code.setdefault(_key(build_id), ({}, []))
        for address, data in stretches:
            if address not in known:
                addresses.append(address)
            known[address] = data + known.get(address, b"")[len(data) :]
        addresses.sort()

    def code(self, build_id: bytes, address: int, size: int) -> bytes:
        """May be short, or empty."""
        from bisect import bisect_right

        known, addresses = self._code.get(_key(build_id), ({}, []))
        code = b""
        while len(code) < size and (index := bisect_right(addresses, address + len(code))):
            start = addresses[index - 1]
            if not (more := known[start][address + len(code) - start :][: size - len(code)]):
                break
            code += more
        return code

    def update(self, other: "EmbeddedFiles | None") -> None:
        if other is not None and other is not self:
            self._contents |= other._contents
            self.generated |= other.generated
            self.jitdump_paths |= other.jitdump_paths
            self.timed |= other.timed
            for build_id, (known, _) in other._code.items():
                self.add_code(build_id, known.items())


def _key(build_id: bytes) -> bytes:
    return build_id[:20].rstrip(b"\0")
