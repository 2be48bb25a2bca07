"""Writes an x86 trace as an LLDB bundle, with the packets that Intel PT would have made."""

import json
import os
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import count

from brstack.execution.replay import ExecutedPiece, Execution
from brstack.execution.span import Span
from brstack.formats.intel_pt.encoder import OP, Encoder, Op
from brstack.model.branch import INTERRUPTIONS, BranchType
from brstack.model.errors import BrstackError, UsageError, warn
from brstack.model.runs import CODE_32, HEADER, STARTS, STOPS
from brstack.outputs.traces.modules import ExecutedCode, ModuleStore
from brstack.symbols.blocks import DecodedBlock

_T = BranchType
_MOST_VERSIONS = 1000
# LLDB needs a real processor. This one has no erratum that changes what our packets mean.
_MODEL = 0x7A
# Above the highest id that Linux gives.
_FIRST_MADE_UP_ID = 1 << 22
_WRITE_SIZE = 1 << 18
# A TSC packet has 56 bits, which here count nanoseconds.
_TSC_BITS = 56


def write_bundle(execution: Execution, folder: str) -> int:
    """Returns the size of the packets. The folder appears whole or not at all."""
    target = os.path.realpath(folder)
    if folder == "-" or (os.path.exists(target) and not _is_replaceable(target)):
        raise UsageError(f"cannot write a bundle to {folder}: give -o a new or empty folder")
    draft = os.path.join(os.path.dirname(target), f".brstack-{os.urandom(6).hex()}")
    try:
        os.mkdir(draft, 0o700)
        size = _BundleWriter(execution, draft).write()
        os.replace(draft, target)
    except OSError as error:
        raise BrstackError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return size


def _is_replaceable(path: str) -> bool:
    return os.path.isdir(path) and not os.listdir(path)


class _BundledProcess:
    """A bundle gives a process one image, so each version of its code is a process of its own."""

    def __init__(self, pid: int, version: object) -> None:
        self.pid, self.version = pid, version
        self.memory = ExecutedCode()
        self.threads: dict[int, _BundledThread] = {}


class _BundledThread:
    def __init__(self, tid: int, encoder: Encoder, folder: str) -> None:
        self.tid, self.encoder, self.file = tid, encoder, f"{tid}.intelpt"
        self.end = self.size = 0
        self._path = f"{folder}/{self.file}"
        self._waiting = bytearray()

    def flush(self, least: int = 0) -> None:
        self._waiting += self.encoder.take()
        if len(self._waiting) >= least:
            with open(self._path, "ab") as file:
                self.size += file.write(self._waiting)
            self._waiting.clear()


class _BundleWriter:
    def __init__(self, execution: Execution, folder: str) -> None:
        self._execution, self._folder = execution, folder
        self._processes: list[_BundledProcess] = []
        self._current: dict[int, _BundledProcess] = {}
        self._tids: set[int] = set()
        self._made_up = count(_FIRST_MADE_UP_ID)
        self._versions = self._zero = 0

    def write(self) -> int:
        for steps in self._execution:
            if isinstance(steps, ExecutedPiece):
                self._add(steps)
        store, processes, size = ModuleStore(self._folder), [], 0
        for process in self._processes:
            for thread in process.threads.values():
                thread.encoder.stop(thread.end)
                thread.flush()
                size += thread.size
            threads = [{"tid": t.tid, "iptTrace": t.file} for t in process.threads.values()]
            modules = list(process.memory.modules(store))
            ids = {"pid": process.pid, "triple": "x86_64-unknown-linux"}
            processes.append({**ids, "threads": threads, "modules": modules})
        description = {
            "type": "intel-pt",
            "cpuInfo": {"vendor": "GenuineIntel", "family": 6, "model": _MODEL, "stepping": 0},
            "tscPerfZeroConversion": {"timeMult": 1, "timeShift": 0, "timeZero": str(self._zero)},
            "processes": processes,
        }
        with open(f"{self._folder}/trace.json", "x") as file:
            json.dump(description, file, indent=2)
        if self._versions:
            warn(
                f"code was replaced {self._versions} times, which a bundle cannot show: each time "
                f"the threads go on in a new process, with ids from {_FIRST_MADE_UP_ID} up"
            )
        return size

    def _add(self, steps: ExecutedPiece) -> None:
        piece, process = steps.piece, self._process(steps)
        if piece.tid not in process.threads:
            tid = next(self._made_up) if piece.tid in self._tids else piece.tid
            self._tids.add(tid)
            encoder = Encoder(partial(self._program, process.memory))
            process.threads[piece.tid] = _BundledThread(tid, encoder, self._folder)
        thread = process.threads[piece.tid]
        encoder, numbers = thread.encoder, steps.numbers
        if piece.flags & STARTS:
            encoder.stop(thread.end)
        encoder.is_32_bit, thread.end = bool(piece.flags & CODE_32), piece.end
        for time, *_, first, size, _, _ in HEADER.iter_unpack(piece.headers):
            if time >> _TSC_BITS and not self._zero:
                self._zero = time >> _TSC_BITS << _TSC_BITS
            encoder.time = max(time - self._zero, 0)
            encoder.add(numbers[4 * first : 4 * (first + size)])
        encoder.add(numbers[4 * piece.entry_count :])
        if piece.flags & STOPS:
            encoder.stop(thread.end)
        thread.flush(_WRITE_SIZE)

    def _process(self, steps: ExecutedPiece) -> _BundledProcess:
        pid, table = steps.piece.pid, self._execution.images.table(steps.piece.pid)
        known, version = self._current.get(pid), (table.key, len(table.changes))
        if known and known.version == version:
            return known
        self._versions += known is not None
        if self._versions > _MOST_VERSIONS:
            raise UsageError(
                f"code was replaced over {_MOST_VERSIONS} times, which a bundle cannot show: "
                "trace less of the program, with --function or --last"
            )
        self._current[pid] = _BundledProcess(next(self._made_up) if known else pid, version)
        self._processes.append(self._current[pid])
        return self._current[pid]

    def _program(self, memory: ExecutedCode, number: int) -> bytes:
        span = self._execution.spans[number]
        memory.add(span)
        return b"".join(OP.pack(*operation) for operation in _operations(span))


def _operations(span: Span) -> Iterator[tuple[Op, int]]:
    yield Op.BEGIN, span.start
    at, branch = span.start, None if span.error else span.branch
    is_interrupted = branch is not None and branch.type in INTERRUPTIONS
    while (block := span.table.block(at)) and block.end <= span.end:
        at = block.end
        if at == span.end and branch and not is_interrupted:
            yield from _taken(block, branch.target)
        elif at == span.end and not branch and block.type != _T.COND:
            if block.type is not None or block.is_far:
                yield Op.DISABLE, block.target or 0
                return
        elif block.type == _T.COND:
            yield Op.BIT, 0
        elif block.is_far:
            # As when only user code is traced.
            yield from ((Op.DISABLE, 0), (Op.ENABLE, at))
        else:
            yield from _taken(block, at)
    if branch and is_interrupted:
        yield from ((Op.FUP, branch.source), (Op.TIP, branch.target))
    elif not branch:
        yield from ((Op.FUP, span.end), (Op.DISABLE, 0))


def _taken(block: DecodedBlock, target: int) -> Iterator[tuple[Op, int]]:
    kind = None if block.is_far else block.type
    if kind == _T.IND_CALL or (kind == _T.CALL and target != block.end):
        yield Op.CALL, block.end
    if kind == _T.COND:
        yield Op.BIT, 1
    elif kind == _T.RET:
        yield Op.RETURN, target
    elif block.is_far or kind in (_T.IND, _T.IND_CALL):
        yield Op.TIP, target
