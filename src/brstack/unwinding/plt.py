"""Says how deep the stack is in a PLT's stubs, to which lld and mold give no unwind table."""

from iced_x86 import Code, Decoder, FlowControl

from brstack.symbols.elf import Elf
from brstack.symbols.plt import PLT_SECTIONS

_SLOT = 16
# The loader's resolver is given the stub's number and the binary's link map.
_RESOLVERS_WORDS = 2


class Plt:
    def __init__(self, elf: Elf) -> None:
        sections = filter(None, map(elf.section, PLT_SECTIONS))
        self._tables = [(each.address, elf.contents(each)) for each in sections]

    def words_pushed(self, address: int) -> int | None:
        """Since the call of the stub. None outside the stubs, or in ones that make calls."""
        for start, code in self._tables:
            if 0 <= address - start < len(code) and not _has_calls(code[: 2 * _SLOT]):
                within = (address - start) % _SLOT
                return _words_pushed(code[address - start - within :][:_SLOT], within)
        return None


def _has_calls(code: bytes) -> bool:
    """As retpolines do."""
    return any(each.flow_control == FlowControl.CALL for each in Decoder(64, code))


def _words_pushed(slot: bytes, within: int) -> int:
    pushes = [each for each in Decoder(64, slot) if each.stack_pointer_increment < 0]
    done = sum(each.ip < within for each in pushes)
    is_header = any(each.code == Code.PUSH_RM64 for each in pushes)
    return done + is_header * (_RESOLVERS_WORDS - len(pushes))
