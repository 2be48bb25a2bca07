"""The `brstackinsn` field: the instructions that ran between a stack's branches."""

import os
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from brstack.arch.processors import decoder_for
from brstack.model.branch import Branch
from brstack.model.errors import UnsupportedError
from brstack.model.runs import ENTRY, RunBatch
from brstack.outputs.script.addresses import AddressFormatter
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces

_LONGEST_BLOCK = 16384 - 15
# How far to look for a branch that the hardware missed.
_SEARCH = 128
_NOTES = b" MISPRED", b" PRED", b" INTX", b" ABORT"

# A symbol table's identity, and a symbol in it.
_Symbol = tuple[int, int] | None


class _Block(NamedTuple):
    """`text` stops where the last instruction's notes would go, if that was reached."""

    text: bytes
    instructions: int
    last_symbol: _Symbol


class InstructionFormatter:
    """Lists the instructions of each sample's branch stack, as perf does."""

    def __init__(self, arch: str, names: AddressFormatter, spaces: AddressSpaces) -> None:
        found = decoder_for(arch or os.uname().machine)
        if found is None:
            raise UnsupportedError(f"brstackinsn cannot decode the instructions of {arch}")
        self._decoder = found
        self._names = names
        self._spaces = spaces
        self._block = lru_cache(maxsize=1 << 16)(self._decode_block)
        self._last_block = lru_cache(maxsize=1 << 14)(self._decode_last_block)

    def __call__(self, batch: RunBatch, index: int) -> bytes:
        run = batch.header(index)
        stack = batch.entries[run.first * ENTRY.size : (run.first + run.entries) * ENTRY.size]
        if not stack:
            return b""
        space, parts = self._spaces.of(run.pid), [b"\n"]
        symbol: _Symbol = None
        start, total, is_first, may_skip = ENTRY.unpack_from(stack)[0], 0, True, True
        for source, target, flags in ENTRY.iter_unpack(stack):
            if (start ^ source) >> 63 and may_skip:
                # The entry into the kernel was filtered out, and this is the return from it.
                may_skip = False
                continue
            text, count, symbol = self._block(space, start, source, symbol)
            parts.append(text)
            if count:
                cycles = flags >> 4 & 0xFFFF
                parts.append(_notes(flags & 15))
                if cycles:
                    total += cycles
                    parts.append(b" %d cycles [%d]" % (cycles, total))
                    parts.append(b"" if is_first else b" %.2f IPC" % (count / cycles))
                parts.append(b"\n")
            start, is_first, may_skip = target, False, True
        if source != run.ip and not Branch(source, target, flags).abort:
            parts.append(self._last_block(space, target, run.ip, symbol))
        return b"".join(parts)

    def _decode_block(self, space: Space, start: int, end: int, symbol: _Symbol) -> _Block:
        lines: list[bytes] = []
        for count, (address, text, _) in enumerate(self._instructions(space, start, end), 1):
            label, symbol = self._label(space, address, symbol)
            if address == end:
                lines.append(b"%b\t%016x\t%-30b\t#" % (label, address, text))
                return _Block(b"".join(lines), count, symbol)
            lines.append(b"%b\t%016x\t%b\n" % (label, address, text))
        mismatch = b"\tmismatch of LBR data and executable\n" if lines else b""
        return _Block(b"".join(lines) + mismatch, 0, symbol)

    def _decode_last_block(self, space: Space, start: int, ip: int, symbol: _Symbol) -> bytes:
        """From the newest branch to the sample itself."""
        lines = [self._label(space, start, symbol)[0]]
        end = ip if ip >= start else start + _SEARCH
        found = [*self._instructions(space, start, end)] or self._instructions(space, ip, ip)
        for address, text, is_branch in found:
            lines.append(b"\t%016x\t%b\n" % (address, text))
            if is_branch and address != ip:
                lines.append(b"\t... not reaching sample ...\n")
                break
        return b"".join(lines)

    def _instructions(
        self, space: Space, start: int, end: int
    ) -> Iterator[tuple[int, bytes, bool]]:
        """The address and text of each that starts up to `end`, and whether it is a branch."""
        if not start or not 0 <= end - start <= _LONGEST_BLOCK:
            return
        longest = self._decoder.longest_instruction
        code, at = space.code(start, end - start + longest), 0
        while at < len(code) and start + at <= end:
            instruction = self._decoder.decode(code[at : at + longest], start + at)
            if instruction is None:
                yield start + at, b"<bad>", False
                return
            text = f"insn: {code[at : at + instruction.size].hex(' ')} ".encode()
            yield start + at, text, instruction.type is not None
            at += instruction.size

    def _label(self, space: Space, address: int, last: _Symbol) -> tuple[bytes, _Symbol]:
        """A line that names the address, if it lies in another symbol than the last."""
        region = space.find(address)
        if region is None:
            return b"", last
        table, offset = region.image.symbols, region.file_offset(address)
        symbol = table.find(offset)
        if not symbol or (id(table), symbol) == last:
            return b"", last
        inside = offset - table.start(symbol)
        name = table.name(symbol) + (b"%+d" % inside if inside else b"")
        return b"\t%b:%b\n" % (name, self._names.line(space, address, b"\t")), (id(table), symbol)


@lru_cache
def _notes(bits: int) -> bytes:
    return b"".join(_NOTES[bit] for bit in (1, 0, 2, 3) if bits >> bit & 1)
