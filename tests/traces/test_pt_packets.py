"""Packets that the exporter never writes, decoded by libipt too where it can."""

import random
import warnings

import pytest
from support import pt
from support.pt import OVF, PAD, PSB, PSBEND, fup, pgd, pge, psb, tip, tnt, tsc
from support.tools import run

import brstack
from brstack.model.events import TraceError
from brstack.model.runs import STARTS, RunBatch

SOURCE = """
top:     nop
loop:    dec %ecx
again:   jnz loop
direct:  call leaf
pointer: call *%rax
choice:  jz sys
jump:    jmp *%rbx
sys:     syscall
back:    nop
own:     call 1f
1:       pop %rax
paging:  mov %rax, %cr3
paged:   ptwrite %eax
written: jmp outside
leaf:    nop
leave:   ret
handler: nop
resume:  iretq
far:     ljmp *(%rax)
narrow:  .byte 0x40, 0x90   # two instructions in 32-bit code, and one in 64-bit code
wide:    nop
entry:   vmlaunch
spin:    jmp spin
chain:   .rept 100
         jmp .+2
         .endr
outside: nop
edge:    jz outside
end:     hlt
"""
MTC, CYC, LONG_CYC = b"\x59\x07", b"\x0b", b"\x0f\x03\x04"
CBR, TMA = b"\x02\x03\x1b\0", b"\x02\x73\x34\x12\0\x05\0"
PIP, VMCS, MNT = b"\x02\x43" + bytes(6), b"\x02\xc8\1\0\0\0\0", b"\x02\xc3\x88" + bytes(8)
PTW, PTW_WITH_FUP = b"\x02\x12\1\2\3\4", b"\x02\x92\1\2\3\4"
SLEEP = b"\x02\xc2" + bytes(8) + b"\x02\x22\0\0" + b"\x02\xe2"
WAKE, STOP = b"\x02\xa2" + bytes(5), b"\x02\x83"


def out(address):
    return fup(address) + pgd()


# Each gives the packets from the labels, and may name a processor.
AGREED = {
    "long TNT": lambda p: psb(p.top) + tnt("t" * 40 + "n") + out(p.leaf),
    "every address form": lambda p: psb(p.jump)
    + b"".join(tip(p.jump, form) for form in (1, 2, 3, 4, 6))
    + tip(p.top, 1)
    + out(p.again),
    "deferred TIP": lambda p: psb(p.direct) + tnt("ttt") + tip(p.leaf) + pgd(),
    "uncompressed return": lambda p: psb(p.direct) + tip(p.back) + out(p.own),
    "timing": lambda p: PSB + tsc(9) + TMA + CBR + pt.MODE_64 + fup(p.top) + PSBEND
    + (CYC + tnt("t") + MTC + PAD * 3 + LONG_CYC + tnt("tn") + tsc(99) + CBR + out(p.direct)),
    "interrupt": lambda p: psb(p.top) + fup(p.again) + tip(p.handler) + tip(p.again) + tnt("n")
    + out(p.leaf),
    "system call": lambda p: psb(p.sys) + tip(p.handler) + tip(p.back) + out(p.paging),
    "return across a gap": lambda p: psb(p.direct) + out(p.leave) + pge(p.leave) + tnt("t")
    + out(p.pointer),
    "transaction": lambda p: psb(p.top) + pt.TSX_BEGIN + fup(p.loop) + tnt("t") + pt.TSX_COMMIT
    + fup(p.again) + tnt("n") + out(p.leaf),
    "abort": lambda p: psb(p.top) + pt.TSX_BEGIN + fup(p.loop) + pt.TSX_ABORT + fup(p.again)
    + tip(p.leaf) + out(p.leave),
    "32-bit code": lambda p: psb(p.far) + pt.MODE_32 + tip(p.narrow) + out(p.entry),
    "paging and PTWRITE": lambda p: psb(p.back) + PIP + PTW + MNT + out(p.edge),
    "PTWRITE with a FUP": lambda p: psb(p.paged) + PTW_WITH_FUP + fup(p.paged) + tnt("n")
    + out(p.end),
    "sleep": lambda p: psb(p.top) + SLEEP + fup(p.loop) + WAKE + tnt("n") + out(p.leaf),
    "disabled by CR3": lambda p: psb(p.back) + pgd(),
    "disabled by a call": lambda p: psb(p.direct) + pgd(p.leaf) + pge(p.pointer) + pgd(p.leaf),
    "disabled by a condition": lambda p: psb(p.top) + tnt("t") + pgd(p.direct) + STOP,
    "PSB within a stretch": lambda p: psb(p.top) + tnt("n") + PSB + PIP + VMCS + pt.MODE_64
    + fup(p.leave) + PSBEND + tip(p.pointer) + out(p.pointer),
    "overflow first": lambda p: psb() + OVF + fup(p.top) + out(p.again),
    "overflow in a PSB": lambda p: PSB + pt.MODE_64 + OVF + fup(p.top) + out(p.again),
    "overflow, then enabled": lambda p: psb() + OVF + pge(p.top) + out(p.again),
    "overflow mid-trace": lambda p: psb(p.top) + tnt("tt") + OVF + fup(p.leaf) + tip(p.back)
    + out(p.own),
    "unmapped target": lambda p: psb(p.jump) + tip(0x999000) + tnt("t") + psb(p.top) + out(p.again),
    "TIP for a condition": lambda p: psb(p.top) + tip(p.leaf) + psb(p.leaf) + out(p.leave),
    "long step": lambda p: psb(p.chain) + tnt("n") + out(p.end),
    "BDM70": lambda p: (psb(p.top) + pge(p.top) + out(p.again), pt.BROADWELL),
    "SKD022": lambda p: (psb(p.wide) + out(p.entry), pt.SKYLAKE),
    "SKD007": lambda p: (psb(p.top) + tnt("t") + b"\x0f" + OVF + fup(p.leaf) + out(p.leave), 0x5E),
    "APL11": lambda p: (psb(p.top) + tnt("t") + OVF + pgd() + pge(p.leaf) + out(p.leave), 0x5C),
}  # fmt: skip


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return pt.assemble(tmp_path_factory.mktemp("packets"), SOURCE)


def decode(bundle):
    """The addresses, the errors, and the number of instructions by the faster way."""
    with brstack.open_trace(bundle) as trace, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        errors = [event.message for event in trace.events() if isinstance(event, TraceError)]
        try:
            return [a for chunk in trace.addresses() for a in chunk], errors, trace.count()
        except brstack.BrstackError:
            return [], errors, 0


@pytest.mark.parametrize("case", AGREED)
def test_agrees_with_libipt(program, libipt, case):
    made = AGREED[case](program)
    bundle = pt.write_bundle(program, *made if isinstance(made, tuple) else [made])
    expected = run(*pt.libipt_command(libipt, "list", bundle)).stdout.split()
    found, errors, count = decode(bundle)
    assert list(map(hex, found)) == [word for word in expected if word != "error"] != []
    assert (len(errors), count) == (expected.count("error"), len(found))


def test_newer_packets_are_passed_over(program):
    p = program
    state = b"\x02\x63\x04" + b"\x0c" + bytes(range(8)) + b"\x02\xb3" + fup(p.loop)
    event = b"\x02\x53\0" + bytes(8) + b"\x02\x13\x81\x0e" + fup(p.again) + b"\xd9\x40\1\2\0"
    found, errors, _ = decode(
        pt.write_bundle(p, psb(p.top) + state + event + tnt("n") + out(p.leaf))
    )
    assert (found, errors) == ([p.top, p.loop, p.again, p.direct], [])


def test_skl014_stops_at_the_filter_edge_and_carries_nothing_on(program):
    p = program
    packets = psb() + pge(p.edge) + tnt("tn") + out(p.end) + pge(p.top) + tnt("tn") + pgd()
    packets += pge(p.paged) + pgd() + pge(p.top) + tnt("n") + pgd(p.leaf)
    found, errors, _ = decode(pt.write_bundle(p, packets, pt.SKYLAKE))
    regions = [p.edge, p.outside, p.edge], [p.top, *[p.loop, p.again] * 2, p.direct]
    assert found == [*regions[0], *regions[1], p.paged, p.written, p.top, p.loop, p.again, p.direct]
    assert not errors


def test_bdm64_wrong_branch_before_an_abort(program):
    p = program
    packets = psb(p.choice) + tnt("n") + pt.TSX_ABORT + fup(p.sys) + tip(p.leaf) + out(p.leave)
    assert decode(pt.write_bundle(p, packets, pt.BROADWELL))[:2] == ([p.choice, p.leaf], [])


def test_skd010_overflow_without_its_fup(program):
    p = program
    packets = psb(p.top) + tnt("t") + OVF + tnt("tt") + tip(p.leaf) + out(p.leave)
    assert decode(pt.write_bundle(p, packets))[0] == [p.top, p.loop, p.again, p.leaf]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (PSB + pt.MODE_64 + tnt("t"), "a PSB has no PSBEND, at offset 0x1c"),
        (PSB + pt.MODE_64, "a PSB has no PSBEND, at offset 0x1c"),
        (b"\x02\xff", "no packet starts with 02 ff, at offset 0x1c"),
        (PSB + pt.MODE_32 + fup(0x401001) + PSBEND, "contradicts the code's mode, at offset 0x1c"),
    ],
)
def test_damage_is_reported_and_decoding_resumes_at_the_next_psb(program, damage, message):
    p = program
    packets = psb(p.top) + tnt("t") + damage + psb(p.leaf) + out(p.leave)
    found, (error,), _ = decode(pt.write_bundle(p, packets))
    assert found == [p.top, p.loop, p.again, p.leaf]
    assert message in error


def test_a_pip_at_the_end_vouches_for_its_move_to_cr3(program):
    p = program
    assert decode(pt.write_bundle(p, psb(p.paging) + PIP)) == ([p.paging], [], 1)


def test_an_endless_loop_of_jumps_ends(program):
    _, (error,), _ = decode(pt.write_bundle(program, psb(program.spin) + tnt("t")))
    assert "loops for ever" in error


def test_an_overflow_is_a_gap_and_invents_no_call(program):
    p = program
    bundle = pt.write_bundle(p, psb(p.top) + tnt("t") + OVF + fup(p.leaf) + out(p.leave))
    with brstack.open_trace(bundle) as trace, pytest.warns(match="overflowed"):
        assert {call.depth for call in trace.calls()} == {0}
        runs = [run for event in trace.events() if isinstance(event, RunBatch) for run in event]
    assert [run.addr for run in runs if run.flags & STARTS] == [p.top, p.leaf]


def test_damaged_packets_never_upset_the_decoder(program):
    generator = random.Random(5)
    made = (case(program) for case in AGREED.values())
    packets = b"".join(each for each in made if isinstance(each, bytes))
    description = pt.save(pt.bundle_of(program, b"", pt.SKYLAKE), program.path.parent)
    for _ in range(100):
        data = bytearray(packets[: generator.randrange(200, len(packets))])
        for _ in range(20):
            data[generator.randrange(len(data))] = generator.randrange(256)
        description.with_name("7.pt").write_bytes(data)
        found, _, count = decode(description)
        assert count == len(found)
