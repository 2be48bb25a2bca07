"""Mappings over time, in the layouts that have misled other tools."""

import struct

import pytest
from support.synthetic import (
    BASE,
    addresses,
    build_id,
    code_segment,
    compile_program,
    mapping,
    space_with,
)
from support.tools import needs_x86_64, run, tool

from brstack.model.events import KERNEL_PID, Code, Comm, Exit, Fork, Mapping
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.elf import Elf, find_build_id, load_bias
from brstack.symbols.spaces import AddressSpaces

SOURCE = "int helper(int n) { return n; } int main(int n, char **v) { return helper(n); }"
LLD_64K = "-fuse-ld=lld", "-Wl,-z,max-page-size=65536"
HUGE = 2 << 20


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("program"), SOURCE)


def assert_finds_helper(binary, event):
    at = addresses(binary)["helper"]
    region = space_with(event).find(BASE + at + 1)
    assert space_with(event).symoff(BASE + at + 1) == b"helper+0x1"
    assert region.image.address_of(region.file_offset(BASE + at)) == at
    with Elf.open(binary) as elf:
        assert load_bias(elf.segments, event.start, event.size, event.offset) == BASE


def test_small_lld_program_whose_segments_share_a_page(tmp_path):
    binary = compile_program(tmp_path, SOURCE, *LLD_64K, compiler="clang-19")
    with Elf.open(binary) as elf:
        assert [segment.offset // 65536 for segment in elf.segments] == [0, 0, 0, 0]
    assert_finds_helper(binary, mapping(binary))


def test_segment_is_mapped_from_a_page_smaller_than_its_alignment(tmp_path):
    source = "const char filler[0x14000] = {1};" + SOURCE
    binary = compile_program(tmp_path, source, *LLD_64K, compiler="clang-19")
    event = mapping(binary)
    assert event.offset % 65536 and code_segment(binary)[0] % 4096
    assert_finds_helper(binary, event)


def test_each_process_has_its_own_base_and_a_fork_inherits(program):
    main = addresses(program)["main"]
    other = BASE + 0x10_0000
    events = mapping(program), mapping(program, other, pid=2), Fork(5, 3, 3, 2, 2)
    names = {
        pid: [space_with(*events, pid=pid).symbol(base + main) for base in (BASE, other)]
        for pid in (1, 2, 3)
    }
    assert names == {
        1: [b"main", b"[unknown]"],
        2: [b"[unknown]", b"main"],
        3: [b"[unknown]", b"main"],
    }


def test_a_childs_mapping_does_not_reach_its_parent(program):
    events = Fork(5, 2, 2, 1, 1), mapping(program, pid=2)
    at = BASE + addresses(program)["main"]
    assert [space_with(*events, pid=pid).symbol(at) for pid in (1, 2)] == [b"[unknown]", b"main"]


@pytest.mark.parametrize("marked", [True, False])
def test_made_up_fork_keeps_the_childs_own_mappings(program, marked):
    parent = Mapping(0, 1, 1, BASE, 1 << 20, 0, "/sbin/init")
    events = parent, mapping(program, pid=2, time=0), Fork(0, 2, 2, 1, 1, is_synthetic=marked)
    assert space_with(*events, pid=2).symbol(BASE + addresses(program)["main"]) == b"main"


def test_a_later_mapping_replaces_only_what_it_covers():
    space = space_with(
        Mapping(1, 1, 1, 0x10000, 0x3000, 0x5000, "/old"),
        Comm(2, 1, 1, "new", is_exec=True),
        Mapping(3, 1, 1, 0x11000, 0x1000, 0, "/new"),
    )
    points = 0xFFFF, 0x10FFF, 0x11000, 0x12000, 0x13000
    assert [(space.dso(at), space.offset(at)) for at in points] == [
        (b"[unknown]", 0xFFFF),
        (b"/old", 0x5FFF),
        (b"/new", 0),
        (b"/old", 0x7000),
        (b"[unknown]", 0x13000),
    ]


def test_key_changes_only_when_an_answer_would():
    spaces = AddressSpaces({})

    def key_after(start, path):
        spaces.apply(Mapping(1, 1, 1, start, 0x1000, 0, path))
        return spaces.of(1).key

    first = key_after(0x1000, "/a")
    assert key_after(0x1000, "/a") == key_after(0x2000, "/b") == first
    replaced = key_after(0x1000, "/c")
    assert replaced != first
    assert spaces.of(1).dso(0x9000) == b"[unknown]"
    assert key_after(0x9000, "/d") != replaced


def test_process_is_forgotten_long_after_its_last_thread_exits():
    spaces = AddressSpaces({})
    for pid in (1, 2):
        spaces.apply(Comm(1, pid, pid, "name"))
        spaces.apply(Mapping(1, pid, pid, 0x1000, 0x1000, 0, "/a"))
    for event in Fork(2, 2, 3, 2, 2), Exit(3, 1, 1, 0, 0), Exit(3, 2, 2, 0, 0):
        spaces.apply(event)
    assert spaces.of(1).dso(0x1000) == b"/a"
    for pid in range(10, 10_000):
        spaces.apply(Exit(4, pid, pid, 0, 0))
    assert [spaces.of(pid).dso(0x1000) for pid in (1, 2)] == [b"[unknown]", b"/a"]


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("name", ["//anon", "/anon_hugepage (deleted)"])
def test_text_moved_to_huge_pages_is_still_the_files(tmp_path, name, attached):
    source = 'asm(".text; .skip 3 << 20"); int middle(void) { return 1; } asm(".skip 3 << 20");'
    binary = compile_program(tmp_path, source + SOURCE, "-fno-toplevel-reorder")
    whole = mapping(binary)
    huge = Mapping(2, 1, 1, BASE + HUGE, HUGE, 0, name)
    # Attaching later shows only the pieces that remain.
    first = whole._replace(size=huge.start - whole.start) if attached else whole
    space = space_with(first, huge)
    at = BASE + addresses(binary)["middle"]
    assert huge.start < at < huge.start + HUGE
    assert (space.symoff(at), space.dso(at)) == (b"middle+0x0", bytes(binary))


def test_generated_code_is_named_by_the_runtimes_map(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp/perf-77.map").write_bytes(
        b"1000 20 stale\nrubbish\n0x1000 0x10 JS:*add file.js:1\r\n1040 8 evil\x1b[2J\n1050 8"
    )
    events = Mapping(1, 77, 77, 0x1000, 0x1000, 0x1000, "//anon"), Fork(2, 78, 78, 77, 77)
    space = space_with(*events, pid=78, symfs=str(tmp_path))
    assert space.dso(0x1004) == b"/tmp/perf-77.map"
    assert [space.symoff(at) for at in (0x1004, 0x1018, 0x1041)] == [
        b"JS:*add file.js:1+0x4",
        b"[unknown]",
        b"evil\\x1b[2J+0x1",
    ]


@pytest.mark.parametrize("padded", [False, True])
def test_eight_byte_build_id(tmp_path, padded):
    binary = compile_program(tmp_path, SOURCE, "-Wl,--build-id=0x0123456789abcdef")
    short = bytes.fromhex("0123456789abcdef")
    with Elf.open(binary) as elf:
        assert elf.build_id == elf.read_at(elf.build_id_address, 8) == short == build_id(binary)
    assert_finds_helper(binary, mapping(binary, build_id=short + bytes(12 * padded)))


def test_build_id_follows_a_note_of_odd_size():
    notes = struct.pack("<3I", 6, 5, 1) + b"Linux\0\0\0" + b"12345\0\0\0"
    notes += struct.pack("<3I", 4, 8, 3) + b"GNU\0" + b"abcdefgh"
    assert find_build_id(notes, "<") == (b"abcdefgh", len(notes) - 8)


def test_vdso_is_named_only_if_it_is_this_kernels():
    with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", 0) as memory:
        span = next(line for line in maps if "[vdso]" in line).split()[0]
        start, end = (int(number, 16) for number in span.split("-"))
        memory.seek(start)
        own = Elf(memory.read(end - start))
    event = Mapping(1, 1, 1, BASE, end - start, 0, "[vdso]")

    def names(wanted):
        space = space_with(event, build_ids={"[vdso]": wanted})
        return b" ".join({space.symbol(at) for at in range(BASE, BASE + end - start)})

    assert b"clock_gettime" in names(own.build_id)
    assert names(b"") == b"[unknown]"
    with pytest.warns(UserWarning, match="wants 6f74686572"):
        assert names(b"other") == b"[unknown]"


KERNEL_TEXT = 0xFFFF_FFFF_9A00_0000
MODULE_TEXT = 0xFFFF_FFFF_C010_0000
KERNEL_EVENTS = (
    Mapping(0, KERNEL_PID, 0, KERNEL_TEXT, 1 << 24, KERNEL_TEXT, "[kernel.kallsyms]_text"),
    Mapping(0, KERNEL_PID, 0, MODULE_TEXT, 1 << 16, 0, "/lib/modules/x/snd-hda.ko.xz"),
)


@pytest.mark.parametrize(("encoding", "newline"), [("ascii", "\n"), ("utf-8-sig", "\r\n")])
def test_kallsyms_from_another_boot(tmp_path, encoding, newline):
    (tmp_path / "kallsyms").write_text(
        "ffffffff81000000 T _text\n"
        "ffffffff81000100 t __local_alias\n"
        "ffffffff81000100 T schedule\n"
        "ffffffff81000180 r not_code\n"
        "ffffffff81000200 T _etext\n"
        "ffffffffa0000000 t probe\t[snd_hda]\n"
        "ffffffffa0000042 T other\t[snd]\n"
        "ffffffffa0000040 T play\t[snd_hda]",
        encoding,
        newline=newline,
    )
    space = space_with(*KERNEL_EVENTS, kallsyms=str(tmp_path / "kallsyms"))
    assert space.symoff(KERNEL_TEXT + 0x190) == b"schedule+0x90"
    assert space.dso(KERNEL_TEXT) == b"[kernel.kallsyms]"
    assert space.symoff(MODULE_TEXT + 0x44) == b"play+0x4"


def test_this_machines_kallsyms_never_name_another_kernel():
    assert space_with(*KERNEL_EVENTS).symbol(KERNEL_TEXT + 0x1000) == b"[unknown]"


@needs_x86_64
def test_vmlinux_is_moved_to_where_kaslr_put_it(tmp_path):
    source = 'asm(".text; .globl _text; _text: .skip 64");\nint schedule(void) { return 1; }'
    flags = "-g", "-nostdlib", "-static", "-Wl,-Ttext-segment=0xffffffff81000000,-e,_text"
    vmlinux = compile_program(tmp_path, source, *flags, name="vmlinux")
    ids = {"[kernel.kallsyms]": build_id(vmlinux)}
    space = space_with(*KERNEL_EVENTS, build_ids=ids, vmlinux=str(vmlinux))
    assert space.symoff(KERNEL_TEXT + 65) == b"schedule+0x1"
    assert [frame.line for frame in space.frames(KERNEL_TEXT + 64)] == [2]
    run(tool("objcopy"), "-O", "binary", "-j", ".text", vmlinux, tmp_path / "text")
    assert space.code(KERNEL_TEXT + 64, 8) == (tmp_path / "text").read_bytes()[64:72]


def test_module_is_named_from_its_file(tmp_path):
    module = compile_program(tmp_path, SOURCE, "-c", name="driver.ko")
    event = Mapping(0, KERNEL_PID, 0, MODULE_TEXT, 4096, 0, str(module))
    assert space_with(event).symoff(MODULE_TEXT + addresses(module)["main"] + 2) == b"main+0x2"


def test_a_process_keeps_its_code_until_its_last_thread_is_long_gone():
    images = ProcessImages(AddressSpaces({}), "x86_64")
    for pid in range(1, 100):
        images.apply(Fork(0, pid, pid, 0, 0))
        images.apply(Code(0, pid, 0x1000, b"\xc3"))
    images.apply(Fork(0, 1, 1000, 1, 1))
    for pid in range(1, 100):
        images.apply(Exit(0, pid, pid, 0, 0))
    assert [pid for pid in range(1, 100) if images.read(pid, 0x1000, 1)] == [1, *range(92, 100)]
