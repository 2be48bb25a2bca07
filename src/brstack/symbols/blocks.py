"""Each traced process's machine code at each moment, decoded up to each branch."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

from brstack.arch.instruction import Instruction
from brstack.arch.processors import decoder_for
from brstack.model.branch import BranchType
from brstack.model.errors import UnsupportedError
from brstack.model.events import KERNEL_PID, Code, Event, Exit, Fork, Mapping
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces

PAGE_SHIFT = 12
_PAGE = 1 << PAGE_SHIFT
_WINDOW = 128
_MOST_WINDOWS = 1024
# A process's last runs may follow its exit, so its code is kept until this many more have ended.
_KEPT_AFTER_EXIT = 8
_keys = count(1)

# A page's bytes, and a 1 for each that is known. Pages are replaced whole, so forks share them.
_Pages = dict[int, tuple[bytes, bytes]]


class DecodedBlock(NamedTuple):
    """Some decoded instructions in a row.

    Instructions up to `end`, of which only the last can branch. The rest describes that one.
    """

    code: bytes
    sizes: bytes
    end: int
    type: BranchType | None = None
    target: int | None = None
    is_far: bool = False


def pages_of(start: int, end: int) -> range:
    return range(start >> PAGE_SHIFT, (end + _PAGE - 1) >> PAGE_SHIFT)


class ProcessImage:
    """One traced process's code, decoded on demand.

    One process's blocks. `changes` lists the ranges in which any were forgotten.
    """

    def __init__(self, images: "ProcessImages", pid: int, machine: str) -> None:
        decoder = decoder_for(machine)
        if decoder is None:
            raise UnsupportedError(f"cannot follow the instructions of a {machine!r} processor")
        self.decoder = decoder
        self.has_faulting_branches = machine == "x86_64" and not images.all_retired
        self.key = next(_keys)
        self.changes: list[tuple[int, int]] = []
        self._images, self._pid = images, pid
        self._leading: Callable[[bytes, int], tuple[bytearray, Instruction | None]] = getattr(
            decoder, "leading", lambda code, address: (bytearray(), decoder.decode(code, address))
        )
        # Some recent pages, each with the start of the next.
        self._windows: dict[int, bytes] = {}
        self._blocks: dict[int, DecodedBlock | None] = {}
        self._by_page: defaultdict[int, list[int]] = defaultdict(list)

    @property
    def space(self) -> Space:
        return self._images.spaces.of(self._pid)

    def block(self, address: int) -> DecodedBlock | None:
        """None if there is no instruction at the address: `explain` says why."""
        block = self._blocks.get(address)
        if block is None and address not in self._blocks:
            block = self._blocks[address] = self._decode(address)
            first, last = address >> PAGE_SHIFT, address + _WINDOW - 1 >> PAGE_SHIFT
            self._by_page[first].append(address)
            if last != first:
                self._by_page[last].append(address)
        return block

    def code(self, address: int, size: int) -> bytes:
        return self._images.read(self._pid, address, size)

    def explain(self, address: int) -> str:
        region = self.space.find(address)
        if region is None:
            return f"no code at {address:#x}: nothing is mapped there"
        image = region.image
        if self.code(address, 1):
            return f"no instruction at {address:#x}: {image.path} is not the code that ran"
        return f"no code at {address:#x}: {image.why_no_code()}"

    def forget(self, start: int, end: int) -> None:
        for page in pages_in(self._windows, pages_of(start - _WINDOW, end)):
            del self._windows[page]
        for page in pages_in(self._by_page, pages_of(start, end)):
            kept = []
            for address in self._by_page[page]:
                block = self._blocks.get(address)
                if address < end and start < (block.end if block else address + _WINDOW):
                    self._blocks.pop(address, None)
                elif address in self._blocks:
                    kept.append(address)
            if len(kept) < len(self._by_page[page]) and self.changes[-1:] != [(start, end)]:
                self.changes.append((start, end))
            self._by_page[page] = kept

    def _decode(self, start: int) -> DecodedBlock | None:
        code = self._window(start)
        sizes, found = self._leading(code, start)
        at = sum(sizes)
        while found:
            size, kind, _, target, is_far = found
            sizes.append(size)
            at += size
            if kind is not None or is_far:
                return DecodedBlock(code[:at], bytes(sizes), start + at, kind, target, is_far)
            found = self.decoder.decode(code[at:], start + at)
        return DecodedBlock(code[:at], bytes(sizes), start + at) if at else None

    def _window(self, start: int) -> bytes:
        page, skip = start >> PAGE_SHIFT, start & _PAGE - 1
        if page not in self._windows:
            if len(self._windows) >= _MOST_WINDOWS:
                self._windows.clear()
            self._windows[page] = self.code(start - skip, _PAGE + _WINDOW)
        code = self._windows[page][skip : skip + _WINDOW]
        return code if len(code) == _WINDOW else self.code(start, _WINDOW)


class ProcessImages:
    """The code of every process in a trace: what its files hold, and what it generated.

    Follows a trace's events, and passes them on to `spaces`. Hardware records only the branches
    that have *retired*, but the other engines also one that faults.
    """

    def __init__(self, spaces: AddressSpaces, machine: str, all_retired: bool = False) -> None:
        self.spaces, self.all_retired = spaces, all_retired
        self._machine = machine or os.uname().machine
        self._ended: deque[int] = deque()
        self._pages: defaultdict[int, _Pages] = defaultdict(dict)
        self._tables: defaultdict[int, dict[str, ProcessImage]] = defaultdict(dict)

    def table(self, pid: int, is_32_bit: bool = False) -> ProcessImage:
        machine, tables = "i686" if is_32_bit else self._machine, self._tables[pid]
        if machine not in tables:
            tables[machine] = ProcessImage(self, pid, machine)
        return tables[machine]

    def apply(self, event: Event) -> None:
        if isinstance(event, Mapping):
            return self._map(event)
        self.spaces.apply(event)
        if isinstance(event, Code):
            self._store(event)
        elif isinstance(event, Fork) and event.pid != event.parent_pid and not event.is_synthetic:
            self._pages[event.pid] = dict(self._pages.get(event.parent_pid, {}))
            self._tables.pop(event.pid, None)
        elif isinstance(event, Exit) and not self.spaces.has_threads(event.pid):
            self._ended.append(event.pid)
            if len(self._ended) > _KEPT_AFTER_EXIT:
                pid = self._ended.popleft()
                if not self.spaces.has_threads(pid):  # or else another process has its number
                    self._tables.pop(pid, None)
                    self._pages.pop(pid, None)

    def read(self, pid: int, address: int, size: int) -> bytes:
        """Up to `size` bytes: as many as are known."""
        page, skip = divmod(address, _PAGE)
        wanted = min(size, _PAGE - skip)
        if stored := self._pages[pid].get(page) or self._pages[KERNEL_PID].get(page):
            unknown = stored[1].find(0, skip, skip + wanted)
            found = stored[0][skip : skip + wanted if unknown < 0 else unknown]
        else:
            found = self.spaces.of(pid).code(address, wanted) if address < 1 << 64 else b""
        if wanted == len(found) < size:
            return found + self.read(pid, address + wanted, size - wanted)
        return found

    def _map(self, mapping: Mapping) -> None:
        """Memory is announced again whenever its protection changes, and then keeps its code."""
        pid, start, end = mapping.pid, mapping.start, mapping.start + mapping.size
        before = self.spaces.of(pid).peek(start)
        self.spaces.apply(mapping)
        pages, is_file = self._pages[pid], mapping.path and not mapping.path.startswith("//")
        replaced = pages_in(pages, pages_of(start, end)) if is_file else []
        for page in replaced:
            del pages[page]
        if replaced or before is None or self.spaces.of(pid).peek(start) is not before:
            self._forget(pid, start, end)

    def _store(self, code: Code) -> None:
        pages = self._pages[code.pid]
        for page in pages_of(code.address, code.address + len(code.data)):
            base = page << PAGE_SHIFT
            low = max(code.address - base, 0)
            new = code.data[base + low - code.address : base + _PAGE - code.address]
            if page not in pages:
                filed = self.read(code.pid, base, _PAGE)
                pages[page] = filed.ljust(_PAGE, b"\0"), (b"\1" * len(filed)).ljust(_PAGE, b"\0")
            data, known = pages[page]
            high, ones = low + len(new), b"\1" * len(new)
            changed = _differences(data[low:high], new) | _differences(known[low:high], ones)
            if changed:
                pages[page] = data[:low] + new + data[high:], known[:low] + ones + known[high:]
                first, last = (changed & -changed).bit_length() - 1, changed.bit_length() - 1
                self._forget(code.pid, base + low + first // 8, base + low + last // 8 + 1)

    def _forget(self, pid: int, start: int, end: int) -> None:
        for tables in self._tables.values() if pid == KERNEL_PID else [self._tables[pid]]:
            for table in tables.values():
                table.forget(start, end)


def _differences(one: bytes, other: bytes) -> int:
    return int.from_bytes(one, "little") ^ int.from_bytes(other, "little")


def pages_in(known: Iterable[int], pages: range) -> list[int]:
    """The pages that are in a table, found without walking through a huge range."""
    if pages.stop - pages.start < 64:
        return [page for page in pages if page in known]
    return [page for page in known if page in pages]
