"""The fields of a sampled memory access: its address, the data's source, and its latencies."""

import struct
from functools import lru_cache

from brstack.model.description import SampledEvent
from brstack.model.runs import RunBatch
from brstack.outputs.script.addresses import AddressFormatter
from brstack.symbols.spaces import AddressSpaces

# The types and configs of the page faults, the only events whose address perf names.
_FAULTS = (1, 2), (1, 5), (1, 6)

# The names of perf_mem_data_src's bits, from each field's lowest. Hits and misses come apart.
_OPERATIONS = "N/A", "LOAD", "STORE", "PFETCH", "EXEC"
_LEVELS = (
    *("N/A", "", "", "L1", "LFB/MAB", "L2", "L3", "Local RAM", "Remote RAM (1 hop)"),
    *("Remote RAM (2 hops)", "Remote Cache (1 hop)", "Remote Cache (2 hops)", "I/O", "Uncached"),
)
_LEVEL_NUMBERS = {9: "CXL", 10: "I/O", 11: "Any cache", 12: "LFB/MAB", 13: "RAM", 14: "PMEM"}
_SNOOPS = "N/A", "None", "Hit", "Miss", "HitM"
_TLBS = "N/A", "", "", "L1", "L2", "Walker", "Fault"
_HOPS = {1: "core, same node", 2: "node, same socket", 3: "socket, same board", 4: "board"}


class AccessFormatter:
    """Formats those fields for one event's samples."""

    def __init__(
        self,
        event: SampledEvent,
        fields: frozenset[str],
        names: AddressFormatter,
        spaces: AddressSpaces,
    ) -> None:
        self._fields = fields
        self._names = names if (event.type, event.config) in _FAULTS else None
        self._is_split = "weight_struct" in event.fields
        self._spaces = spaces
        self._widest = 0

    def __call__(self, batch: RunBatch, index: int) -> bytes:
        text = b""
        if "addr" in self._fields:
            run = batch.header(index)
            text = b"%16x" % run.addr
            if self._names:
                text += self._names.names(self._spaces.of(run.pid), run.addr)
        weight, source = (0, 0)
        if batch.accesses:
            weight, source = struct.unpack_from("=QQ", batch.accesses, 16 * index)
        if "data_src" in self._fields:
            self._widest = max(self._widest, len(_data_source(source)))
            text += _data_source(source).ljust(self._widest)
        parts = weight & 0xFFFFFFFF, weight >> 32 & 0xFFFF, weight >> 48
        numbers = parts if self._is_split else (weight, 0, 0)
        for field, number in zip(("weight", "ins_lat", "retire_lat"), numbers, strict=True):
            text += b"%16d" % number if field in self._fields else b""
        return text


@lru_cache(maxsize=1024)
def _data_source(bits: int) -> bytes:
    operation = (*_named(bits, _OPERATIONS), "No")[0]
    hops, number = _HOPS.get(bits >> 43 & 7), bits >> 33 & 15
    levels = [] if hops else _named(bits >> 5, _LEVELS)
    if number:
        levels.append("N/A" if number == 15 else _LEVEL_NUMBERS.get(number, f"L{number}"))
    level = "Remote " * (bits >> 37 & 1) + (f"{hops} " if hops else "") + " or ".join(levels)
    snoop = " or ".join(_named(bits >> 19, _SNOOPS) + _named(bits >> 38, ("Fwd", "Peer")))
    tlb = " or ".join(_named(bits >> 26, _TLBS))
    lock = (*_named(bits >> 24, ("N/A", "Yes")), "No")[0]
    blocked = "" if bits >> 40 & 1 else " ".join(_named(bits >> 41, ("Data", "Addr")))
    return (
        f"{bits:16x} |OP {operation}|LVL {level or 'N/A'}{_result(bits >> 5)}|SNP {snoop or 'N/A'}"
        f"|TLB {tlb or 'N/A'}{_result(bits >> 26)}|LCK {lock}|BLK  {blocked or 'N/A'}"
    ).encode()[:99]


def _named(bits: int, names: tuple[str, ...]) -> list[str]:
    return [name for bit, name in enumerate(names) if name and bits >> bit & 1]


def _result(bits: int) -> str:
    return "".join(_named(bits, ("", " hit", " miss")))
