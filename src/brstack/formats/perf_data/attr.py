"""perf_event_attr: the part of it that says how an event's records are laid out."""

import struct
from typing import NamedTuple

from brstack.formats.perf_data.abi import SAMPLE_BITS, AttrFlag, Sample
from brstack.model.description import SampledEvent
from brstack.model.filters import LEVELS, BranchFilter

# The size that Linux 4.1 defined. Older readers refuse larger ones.
WRITTEN_SIZE = 112
_LAYOUT = "II5Q24xQQ"
_KNOWN_SIZE = struct.calcsize(f"={_LAYOUT}")
_S = Sample
# The one-word fields: those that start a sample, and those that end any other record.
_LEADING = _S.IDENTIFIER, _S.IP, _S.TID, _S.TIME, _S.ADDR, _S.ID, _S.STREAM_ID, _S.CPU, _S.PERIOD
_TRAILING = _S.TID, _S.TIME, _S.ID, _S.STREAM_ID, _S.CPU, _S.IDENTIFIER
_BRANCHES_EVENT = 0, 4
_CLOCK_ID_OFFSET, _CLOCK_MONOTONIC = 92, 1
_EXCLUSIONS = {
    BranchFilter.U: AttrFlag.EXCLUDE_USER,
    BranchFilter.K: AttrFlag.EXCLUDE_KERNEL,
    BranchFilter.HV: AttrFlag.EXCLUDE_HV,
}


class Attr(NamedTuple):
    """The kernel's description of one sampled event.

    `rate` is a period, or with the FREQ flag a frequency.
    """

    type: int
    size: int
    config: int
    rate: int
    sample_type: int
    read_format: int
    flags: int
    branch_sample_type: int
    user_registers: int = 0

    @classmethod
    def of(cls, event: SampledEvent) -> "Attr":
        flags = AttrFlag.DISABLED | AttrFlag.INHERIT | AttrFlag.SAMPLE_ID_ALL | AttrFlag.TASK
        flags |= AttrFlag.MMAP | AttrFlag.MMAP2 | AttrFlag.COMM | AttrFlag.COMM_EXEC
        levels = event.branch_filter & LEVELS or LEVELS
        flags |= sum(flag for level, flag in _EXCLUSIONS.items() if not levels & level)
        flags |= AttrFlag.FREQ if event.frequency else 0
        flags |= AttrFlag.USE_CLOCK_ID if event.is_monotonic else 0
        rate = event.frequency or event.period or 1
        if rate == 1 and (event.type, event.config) == _BRANCHES_EVENT:
            # perf would take this for Intel BTS, and print no stacks. Samples hold their period.
            rate = 0
        sample_type = sum(SAMPLE_BITS.get(field, 0) for field in event.fields)
        branches = int(event.branch_filter)
        return cls(event.type, WRITTEN_SIZE, event.config, rate, sample_type, 0, flags, branches)

    @classmethod
    def unpack(cls, data: bytes, order: str = "=") -> "Attr":
        """Reads an attr of any size, in the byte order that `struct` calls `order`."""
        attr = cls._make(struct.unpack_from(order + _LAYOUT, data.ljust(_KNOWN_SIZE, b"\0")))
        clock = data[_CLOCK_ID_OFFSET : _CLOCK_ID_OFFSET + 4]
        is_monotonic = clock == struct.pack(order + "i", _CLOCK_MONOTONIC)
        if order == ">":
            # Big-endian compilers fill bit-fields from the top, and keep each field's own order.
            flags = int(f"{attr.flags:064b}"[::-1], 2)
            low, high = flags >> AttrFlag.PRECISE_SHIFT & 1, flags >> AttrFlag.PRECISE_SHIFT + 1 & 1
            attr = attr._replace(flags=flags ^ (low ^ high) * 3 << AttrFlag.PRECISE_SHIFT)
        # So that the flag stands for the one clock that brstack knows.
        return attr if is_monotonic else attr._replace(flags=attr.flags & ~AttrFlag.USE_CLOCK_ID)

    def pack(self) -> bytes:
        """The only clock that brstack asks for is the monotonic one."""
        packed = struct.pack(f"<{_LAYOUT}", *self)
        if self.flags & AttrFlag.USE_CLOCK_ID:
            packed = packed.ljust(_CLOCK_ID_OFFSET, b"\0") + struct.pack("<i", _CLOCK_MONOTONIC)
        return packed.ljust(self.size, b"\0")

    @property
    def sample_id_type(self) -> int:
        """The fields that follow each record that is not a sample."""
        return self.sample_type & sum(_TRAILING) if self.flags & AttrFlag.SAMPLE_ID_ALL else 0

    @property
    def fixed_words(self) -> int:
        """The size of a sample's header and one-word fields."""
        return 1 + (self.sample_type & sum(_LEADING)).bit_count()

    def word_of(self, field: int) -> int:
        """The index of a one-word field among a sample's words, or -1."""
        before = self.sample_type & sum(_LEADING[: _LEADING.index(field)])
        return 1 + before.bit_count() if self.sample_type & field else -1

    def trailing_word_of(self, field: int) -> int:
        """How many words before the end of any other record the field starts, or -1."""
        onwards = self.sample_id_type & sum(_TRAILING[_TRAILING.index(field) :])
        return onwards.bit_count() if self.sample_id_type & field else -1

    def describe(self, name: str) -> SampledEvent:
        by_frequency = self.flags & AttrFlag.FREQ
        return SampledEvent(
            name,
            BranchFilter(self.branch_sample_type),
            period=None if by_frequency else self.rate or 1,
            frequency=(self.rate or 1) if by_frequency else None,
            type=self.type,
            config=self.config,
            is_monotonic=bool(self.flags & AttrFlag.USE_CLOCK_ID),
            fields=frozenset(field for field, bit in SAMPLE_BITS.items() if self.sample_type & bit),
        )
