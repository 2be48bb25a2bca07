"""Follows a recording's mappings, forks and names, to know each process at each moment."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from collections.abc import Mapping as Table
from functools import cache, partial
from itertools import count

from brstack.model.binary import Binary, Stamp
from brstack.model.embedded import EmbeddedFiles
from brstack.model.events import KERNEL_PID, Comm, Event, Exit, Fork, Mapping
from brstack.model.runs import MODE_KERNEL, MODE_MASK, MODE_USER
from brstack.symbols.files import VDSO, canonical_id
from brstack.symbols.generated import JITDUMP_PATH, Reuse, perf_map_path
from brstack.symbols.generated_image import JitImage
from brstack.symbols.image import Image
from brstack.symbols.images import Images
from brstack.symbols.kernel import KERNEL
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.symbols.space import Region, Space
from brstack.util.rows import ALL_BITS

_KERNEL_PIDS = (KERNEL_PID, 2**32 - 1)
_DELETED = " (deleted)"
_PROT_EXEC = 4
_HUGE_PAGE = 2 << 20
# Samples can follow a process's exit, so its mappings are kept until this many more have ended.
_KEPT_AFTER_EXIT = 4096


class AddressSpaces:
    """Every process's mappings and every thread's name, as of the latest event.

    `build_ids` holds the recording's ids by path, and may grow while it is read. `stamp` says when
    and where it was made; without that, a file that has no id is taken to be the one at its path.
    """

    def __init__(
        self,
        build_ids: Table[str, bytes],
        options: SymbolOptions = DEFAULT_OPTIONS,
        release: str = "",
        embedded: EmbeddedFiles | None = None,
        stamp: Stamp | None = None,
    ) -> None:
        self._stamp = stamp
        # By path and inode, the files that have no id, each with its version.
        self._stamps: dict[tuple[str, int], list[tuple[Stamp, int]]] = {}
        self._versions: defaultdict[str, Iterator[int]] = defaultdict(count)
        # The processes in which generated code has replaced other code.
        self._reusing: set[int] = set()
        self.images = Images(options, release, embedded)
        self.kernel = Space()
        self._nowhere = Space()
        self._build_ids = build_ids
        self._spaces: dict[int, Space] = {}
        self._names = {0: "swapper"}
        self._threads: dict[int, set[int]] = {}
        self._ended: deque[tuple[int, int]] = deque()
        self._sources: dict[Binary, Callable[[], Image]] = {}

    def of(self, pid: int) -> Space:
        """A process's mappings, with the kernel's behind them."""
        space = self._spaces.get(pid)
        if space is None:
            space = self._spaces[pid] = Space(self.kernel)
        return space

    def of_ip(self, pid: int, run_flags: int, ip: int) -> Space:
        """Where perf looks for a sample's own address: only on the side that the sample names."""
        mode = run_flags & MODE_MASK
        if mode == MODE_KERNEL:
            return self.kernel
        space = self.of(pid)
        return space if mode == MODE_USER and space.peek(ip) else self._nowhere

    def has_threads(self, pid: int) -> bool:
        return bool(self._threads.get(pid))

    def comm(self, tid: int) -> str:
        return self._names.get(tid) or f":{-1 if tid in _KERNEL_PIDS else tid}"

    def apply(self, event: Event) -> None:
        if isinstance(event, Mapping):
            if event.contents:
                self.images.embedded.add_file(event.build_id, event.contents)
            if event.pid in _KERNEL_PIDS:
                self._map_kernel(event)
            elif event.size:
                self._map(event)
        elif isinstance(event, Comm):
            # Like perf, keep the old program's mappings at an exec: the next stacks still hold
            # its branches, and the new program's mappings replace those that are in the way.
            self._names[event.tid] = event.name
            self._threads.setdefault(event.pid, {event.pid}).add(event.tid)
        elif isinstance(event, Fork):
            self._fork(event)
        elif isinstance(event, Exit):
            self._exit(event)

    def _fork(self, fork: Fork) -> None:
        if fork.parent_tid in self._names:
            self._names[fork.tid] = self._names[fork.parent_tid]
        else:
            self._names.pop(fork.tid, None)
        self._threads.setdefault(fork.pid, {fork.pid}).add(fork.tid)
        # perf makes up a fork, at time 0, for each process that was already running. Old versions
        # do not mark it.
        made_up = fork.is_synthetic or (not fork.time and fork.pid in self._spaces)
        if fork.pid != fork.parent_pid and not made_up:
            self._spaces[fork.pid] = space = self.of(fork.parent_pid)
            space.shared = True

    def _exit(self, event: Exit) -> None:
        self._threads.get(event.pid, set()).discard(event.tid)
        self._ended.append((event.pid, event.tid))
        if len(self._ended) > _KEPT_AFTER_EXIT:
            pid, _ = self._ended.popleft()
            if self._threads.get(pid) == set():
                del self._threads[pid]
                self._spaces.pop(pid, None)

    def _map(self, mapping: Mapping) -> None:
        start, end = mapping.start, min(mapping.start + mapping.size, ALL_BITS)
        path = mapping.path.removesuffix(_DELETED)
        space = self.of(mapping.pid)
        if mapping.symbol:
            region = Region(
                start, end, start, self._source(Binary(b"", path, symbol=mapping.symbol))
            )
        elif mapping.is_anonymous and mapping.path not in self._build_ids:
            is_code = mapping.protection & _PROT_EXEC
            name = perf_map_path(mapping.pid) if is_code else mapping.path
            region = Region(start, end, 0, self._source(Binary(b"", name)))
            if isinstance(mapping, Reuse):
                self._reusing.add(mapping.pid)
                source = self._source(Binary(b"", name, version=mapping.generation))
                region = Region(start, end, 0, source)
            elif is_code and mapping.pid in self._reusing:
                self._spaces[mapping.pid] = _with_gaps_filled(space, region)
                return
            elif is_code:
                region = _text_under(region, space.peek(start), space.peek(max(start - 1, 0)))
        else:
            base = start if path == VDSO else (start - mapping.offset) & ALL_BITS
            region = Region(start, end, base, self._source(self._binary_of(mapping)))
            if path.endswith(".dump") and JITDUMP_PATH.fullmatch(path):
                self.images.embedded.jitdump_paths[perf_map_path(mapping.pid)] = path
            before = space.peek(max(start - 1, 0))
            if before and before.base == 0 and before.image.path.startswith("/tmp/perf-"):
                space = space.with_region(_text_under(before, None, region))
        self._spaces[mapping.pid] = space.with_region(region)

    def _binary_of(self, mapping: Mapping) -> Binary:
        path = mapping.path.removesuffix(_DELETED)
        build_id, is_deleted = canonical_id(mapping.build_id), path != mapping.path
        binary = Binary(build_id, path, deleted=is_deleted, checksum=mapping.checksum)
        if self._stamp is None or build_id or mapping.checksum or mapping.path in self._build_ids:
            return binary
        same = self._stamps.setdefault((path, mapping.inode), [])
        # A mapping that was read from /proc has no generation.
        for stamp, version in reversed(same):
            if not mapping.generation or stamp.generation in (0, mapping.generation):
                return binary._replace(stamp=stamp, version=version)
        stamp = self._stamp._replace(inode=mapping.inode, generation=mapping.generation)
        if mapping.protection & _PROT_EXEC:
            stamp = stamp._replace(offset=mapping.offset, size=mapping.size)
        version = next(self._versions[path]) if mapping.inode else 0
        same.append((stamp, version))
        return binary._replace(stamp=stamp, version=version)

    def _map_kernel(self, mapping: Mapping) -> None:
        start, end = mapping.start, min(mapping.start + mapping.size, ALL_BITS)
        path, base = mapping.path, start
        if path.startswith(KERNEL[:-1]):
            # The offset is the address of the symbol that the path ends with, unless hidden.
            reference = path[len(KERNEL) :]
            base = mapping.offset if reference else 0
            path = KERNEL + reference if base else KERNEL
            if start == end == 0:
                start, end = 1 << 63, ALL_BITS
        elif not path.startswith(("/", "[")):
            return
        if start >= end:
            return
        binary = Binary(canonical_id(mapping.build_id), path, in_kernel=True)
        source = self._source(binary._replace(base=base) if path.startswith(KERNEL) else binary)
        if path.startswith(KERNEL):
            # Modules are named through the kernel's kallsyms, even if it has no samples itself.
            source()
        self.kernel = Space(None, self.kernel).with_region(Region(start, end, base, source))
        self._spaces = {pid: Space(self.kernel, old) for pid, old in self._spaces.items()}

    def _source(self, binary: Binary) -> Callable[[], Image]:
        if binary not in self._sources:
            self._sources[binary] = cache(partial(self._image, binary))
        return self._sources[binary]

    def _image(self, binary: Binary) -> Image:
        path = KERNEL if binary.path.startswith(KERNEL) else binary.path
        if binary.deleted and path + _DELETED in self._build_ids:
            path += _DELETED
        listed = canonical_id(self._build_ids.get(path, b""))
        if listed and not (binary.build_id or binary.checksum):
            binary = binary._replace(build_id=listed, stamp=None, version=0)
        return self.images[binary]


def _with_gaps_filled(space: Space, anonymous: Region) -> Space:
    """Memory is announced again whenever its protection changes, and then keeps its code."""
    at = anonymous.start
    while at < anonymous.end:
        _, last, old = space.extent(at)
        end = min(last + 1, anonymous.end)
        if old is None or not isinstance(old.image, JitImage):
            space = space.with_region(anonymous.spanning(at, end))
        at = end
    return space


def _text_under(anonymous: Region, replaced: Region | None, beside: Region | None) -> Region:
    """Some programs move their code to anonymous huge pages. It is still the file's code."""
    start, end = anonymous.start, anonymous.end
    if start % _HUGE_PAGE or end % _HUGE_PAGE:
        return anonymous
    if replaced and end <= replaced.end:
        return replaced.spanning(start, end)
    elf = beside.image.elf if beside else None
    if beside and elf:
        first, last = beside.file_offset(start), beside.file_offset(end - 1)
        for segment in elf.segments:
            low = segment.offset - segment.offset % 4096
            if segment.executable and low <= first <= last < segment.offset + segment.file_size:
                return beside.spanning(start, end)
    return anonymous
