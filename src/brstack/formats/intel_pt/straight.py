"""Moves a walker through code that needs no packets, to where an event took place."""

from collections.abc import Iterator
from itertools import accumulate

from brstack.formats.intel_pt.settings import Settings
from brstack.formats.intel_pt.walker import MismatchError, Walker, mismatch
from brstack.model.branch import BranchType
from brstack.symbols.blocks import DecodedBlock, ProcessImage

_MOST_BLOCKS = 1 << 16
_MOVE_TO_CR3 = tuple(bytes([0x0F, 0x22, 0xD8 + register]) for register in range(8))


def walk_to(walker: Walker, table: ProcessImage, address: int) -> None:
    """Stops before the instruction at the address."""
    if walker.ip == address:
        return
    for block in _blocks(walker, table):
        if walker.ip < address < block.end and _enter(walker, block, address):
            return
        if _needs_packet(block):
            break
        _leave(walker, block)
        if walker.ip == address:
            return
    raise mismatch(table, walker.ip, f"does not lead to {address:#x}, where the trace goes on")


def walk_out(walker: Walker, table: ProcessImage, target: int | None, settings: Settings) -> None:
    """Stops after the instruction that turned tracing off. The packet may give its target."""
    is_at_first_branch = target is None and _hides_exit(walker.ip, table, settings)
    for block in _blocks(walker, table):
        last = _end_of_cr3_change(block, walker.ip) if target is None else target
        if walker.ip < last <= block.end and _enter(walker, block, last):
            return
        leaves = block.target is not None and (
            block.target == target
            or is_at_first_branch
            or (target is None and _is_untraced(block.target, table, settings))
        )
        if leaves or _needs_packet(block):
            if block.type == BranchType.RET and not block.is_far:
                walker.pop()
            _enter(walker, block, block.end)
            return
        _leave(walker, block)
    raise mismatch(table, walker.ip, "loops for ever")


def pass_vm_entry(walker: Walker, table: ProcessImage) -> None:
    """Erratum SKD022: a VM entry that ends tracing looks as if it had been interrupted."""
    if table.code(walker.ip, 3) in (b"\x0f\x01\xc2", b"\x0f\x01\xc3"):
        walker.ip += 3
        walker.instructions += 1


def _blocks(walker: Walker, table: ProcessImage) -> Iterator[DecodedBlock]:
    if not walker.is_settled:
        raise mismatch(table, walker.ip, "has an indirect branch where the trace has none")
    for _ in range(_MOST_BLOCKS):
        block = table.block(walker.ip)
        if block is None:
            raise MismatchError(table.explain(walker.ip))
        yield block


def _needs_packet(block: DecodedBlock) -> bool:
    if block.type is None:
        return block.is_far
    return block.target is None or block.type == BranchType.COND


def _enter(walker: Walker, block: DecodedBlock, address: int) -> bool:
    """Runs the block's instructions up to an address, unless that lies inside one."""
    starts = list(accumulate(block.sizes, initial=walker.ip))
    if address in starts:
        walker.instructions += starts.index(address)
        walker.ip = address
    return address in starts


def _leave(walker: Walker, block: DecodedBlock) -> None:
    walker.instructions += len(block.sizes)
    walker.ip = block.end
    if block.type is not None and block.target is not None:
        if block.type == BranchType.CALL and block.target != block.end:
            walker.push(block.end)
        walker.jump(block.end - block.sizes[-1], block.target, block.type.flags)


def _end_of_cr3_change(block: DecodedBlock, start: int) -> int:
    if b"\x0f\x22" in block.code:
        for size, end in zip(block.sizes, accumulate(block.sizes), strict=True):
            if size <= 4 and block.code.endswith(_MOVE_TO_CR3, end - size, end):
                return start + end
    return 0


def _is_untraced(address: int, table: ProcessImage, settings: Settings) -> bool:
    if not settings.hides_filter_exit:
        return False
    if settings.is_filtered_out:
        return settings.is_filtered_out(table.space, address)
    return table.block(address) is None


def _hides_exit(address: int, table: ProcessImage, settings: Settings) -> bool:
    """Whether a direct branch left an unknown filter. Only the first such branch surely ran.

    Any other near branch would have given its target, and a far one explains the packet.
    """
    if not settings.hides_filter_exit or settings.is_filtered_out:
        return False
    for _ in range(_MOST_BLOCKS):
        block = table.block(address)
        if block is None or _end_of_cr3_change(block, address):
            return False
        if _needs_packet(block):
            return not block.is_far
        address = block.end if block.target is None else block.target
    return True
