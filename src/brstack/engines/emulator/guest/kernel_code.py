"""Reads the kernel's functions from the guest's memory, as the kernel has patched them."""

from bisect import bisect_right

from brstack.engines.common import procfs
from brstack.engines.emulator.log import SharedFile
from brstack.model.events import KERNEL_PID, Code, Mapping


class KernelCode:
    """Gives the code of each kernel function that runs, so that the recording can carry it.

    `mapping` is the kernel's, with its symbols.
    """

    def __init__(self, mapping: Mapping, memory: SharedFile, qemu: int) -> None:
        self.mapping = mapping
        self._memory = memory.memory
        self._views = [area for area in procfs.areas(qemu) if area.inode == memory.inode]
        starts = {int(line[:16], 16) for line in mapping.contents.splitlines()}
        self._starts = sorted(start for start in starts if start <= mapping.start + mapping.size)
        self._given: set[int] = set()

    def new_function(self, address: int, in_qemu: int) -> Code | None:
        """The function around an address, the first time. `in_qemu` is QEMU's pointer to that."""
        index = bisect_right(self._starts, address)
        if index in self._given or not 0 < index < len(self._starts):
            return None
        self._given.add(index)
        start, end = self._starts[index - 1 : index + 1]
        for view in self._views:
            if view.start <= in_qemu < view.end:
                at = in_qemu - view.start + view.offset - (address - start)
                return Code(0, KERNEL_PID, start, bytes(self._memory[at : at + end - start]))
        return None
