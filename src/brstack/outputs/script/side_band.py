"""perf's lines for mappings, names, forks, exits and losses."""

from brstack.model.events import Comm, Fork, Lost, Mapping, SideBand
from brstack.util.text import printable


def record_line(event: SideBand) -> bytes:
    return f"PERF_RECORD_{_text(event)}\n".encode()


def _text(event: SideBand) -> str:
    match event:
        case Mapping():
            return _mapping(event)
        case Comm():
            return f"COMM{' exec' * event.is_exec}: {printable(event.name)}:{event.pid}/{event.tid}"
        case Lost():
            return f"LOST lost {event.number}"
    kind = "FORK" if isinstance(event, Fork) else "EXIT"
    return f"{kind}({event.pid}:{event.tid}):({event.parent_pid}:{event.parent_tid})"


def _mapping(mapping: Mapping) -> str:
    start, size, offset = (
        hex(number) if number else "0" for number in (mapping.start, mapping.size, mapping.offset)
    )
    where = f"{mapping.pid}/{mapping.tid}: [{start}({size}) @ {offset}"
    rights = [letter if mapping.protection >> bit & 1 else "-" for bit, letter in enumerate("rwx")]
    path = printable(mapping.path)
    if mapping.is_brief:
        return f"MMAP {where}]: {'x' if 'x' in rights else 'r'} {path}"
    file = f"{mapping.major:02x}:{mapping.minor:02x} {mapping.inode} {mapping.generation}"
    identity = f"<{mapping.build_id.hex()}>" if mapping.build_id else file
    return f"MMAP2 {where} {identity}]: {''.join(rights)}{'ps'[mapping.shared]} {path}"
