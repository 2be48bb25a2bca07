"""Decodes the last instruction of each block that QEMU has translated."""

import struct
from functools import cache

from brstack.arch.processors import decoder_for
from brstack.engines.emulator.follow import KERNEL, NOWHERE, USER
from brstack.engines.emulator.log import CELL
from brstack.model.branch import PRIVILEGE_SHIFT, BranchType, Privilege
from brstack.model.filters import BranchFilter, kinds_of
from brstack.stream.sample import KINDS_SHIFT

_GIVEN = struct.Struct("4Q")
_FINDINGS = struct.Struct("3Q4H")
_ENTER_KERNEL = (BranchType.SYSCALL, BranchType.UNKNOWN)
_CONDITIONAL = (BranchType.COND, BranchType.COND_CALL, BranchType.COND_RET)
# POWER's interrupt vectors run with translation off, at the kernel's physical addresses.
_POWER_VECTORS, _POWER_KERNEL = 1 << 16, 0xC000000000000000


class BlockDecoder:
    """Finds the branch that ends each translated block, and notes it there for the followers.

    `wanted` has the levels to record. For a sampler, flag words also hold filter kinds.
    """

    def __init__(
        self, heap: memoryview, machine: str, wanted: BranchFilter, is_for_sampler: bool
    ) -> None:
        found = decoder_for(machine)
        assert found
        self._decode = found.decode
        self._heap = heap
        self._levels = int(wanted) & (USER | KERNEL)
        self._saves_privilege = BranchFilter.PRIV in wanted
        self._is_for_sampler = is_for_sampler
        self._physical_below = _POWER_VECTORS if machine.startswith("ppc") else 0
        self._flags = cache(self._make_flags)

    def virtual(self, address: int) -> int:
        return address + _POWER_KERNEL if address < self._physical_below else address

    def exception_flags(self, found: BranchType, address: int) -> int:
        return self._flags(found, kinds_of(found), address >> 63)

    def decode(self, cell: int) -> tuple[int, int, int]:
        """Fills in the block, and returns its start, its size and the cell of its area."""
        at = cell * CELL
        start, last, size, area = _GIVEN.unpack_from(self._heap, at)
        if start < self._physical_below:
            start, last = start + _POWER_KERNEL, last + _POWER_KERNEL
            _GIVEN.pack_into(self._heap, at, start, last, size, area)
        level = KERNEL if start >> 63 else USER
        is_wanted = bool(level & self._levels)
        end = start + size & NOWHERE
        code = self._heap[at + CELL + last - start : at + CELL + size]
        instruction = self._decode(bytes(code), last) if is_wanted or level == USER else None
        if instruction is None or instruction.type is None:
            # x86's `rep` instructions run as blocks that repeat themselves.
            findings = end, last, 0, level, not is_wanted, False, False
        else:
            found, kinds, target = instruction.type, instruction.kinds, instruction.target
            enters_kernel = found in _ENTER_KERNEL
            findings = (
                end if enters_kernel or found in _CONDITIONAL else NOWHERE,
                NOWHERE if target is None else target,
                self._flags(found, kinds, start >> 63),
                level,
                target is None and not enters_kernel,
                is_wanted,
                enters_kernel,
            )
        _FINDINGS.pack_into(self._heap, at + _GIVEN.size, *findings)
        return start, size, area

    def code(self, cell: int, size: int) -> bytes:
        return bytes(self._heap[(cell + 1) * CELL :][:size])

    def area(self, cell: int) -> tuple[int, bytes]:
        """How far QEMU's addresses lie above the guest's, and a line of QEMU's /proc/PID/maps."""
        (shift,) = struct.unpack_from("Q", self._heap, cell * CELL + 16)
        return shift, bytes(self._heap[cell * CELL + 24 :][:8192]).partition(b"\n\0")[0]

    def _make_flags(self, found: BranchType, kinds: BranchFilter, in_kernel: int) -> int:
        flags = found.flags | (int(kinds) << KINDS_SHIFT if self._is_for_sampler else 0)
        privilege = Privilege.KERNEL if in_kernel else Privilege.USER
        return flags | (privilege << PRIVILEGE_SHIFT if self._saves_privilege else 0)
