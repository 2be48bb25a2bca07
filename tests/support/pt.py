"""Intel PT by hand: packets, stand-in programs and bundles; and libipt and LLDB to decode them."""

import json
import re
import struct
from pathlib import Path
from types import SimpleNamespace

from support.synthetic import addresses
from support.tools import brstack, missing, run, tool

PSB, PSBEND, OVF, PAD = b"\x02\x82" * 8, b"\x02\x23", b"\x02\xf3", b"\0"
MODE_64, MODE_32 = b"\x99\x01", b"\x99\x02"
TSX_COMMIT, TSX_BEGIN, TSX_ABORT = b"\x99\x20", b"\x99\x21", b"\x99\x22"
BROADWELL, SKYLAKE, GOLDMONT = 0x4F, 0x5E, 0x5C


def _with_address(opcode):
    def packet(address=None, form=3):
        if address is None:
            return bytes([opcode])
        size = {1: 2, 2: 4, 3: 6, 4: 6, 6: 8}[form]
        return bytes([opcode | form << 5]) + address.to_bytes(8, "little")[:size]

    return packet


tip, pge, pgd, fup = map(_with_address, (0x0D, 0x11, 0x01, 0x1D))


def tnt(bits):
    """Bits such as "tnt", for taken and not taken."""
    marked = int("1" + bits.replace("t", "1").replace("n", "0"), 2)
    return bytes([marked << 1]) if len(bits) <= 6 else b"\x02\xa3" + marked.to_bytes(6, "little")


def tsc(value):
    return b"\x19" + value.to_bytes(7, "little")


def psb(address=None, time=None):
    stamp = b"" if time is None else tsc(time)
    return PSB + stamp + MODE_64 + (fup(address) if address else b"") + PSBEND


def switch(time, pid, tid, out=False, cpu_wide=True):
    body = bytes(8 * cpu_wide) + struct.pack("<IIQ", pid, tid, time)
    return struct.pack("<IHH", 15 if cpu_wide else 14, out << 13, 8 + len(body)) + body


def assemble(folder, source, address=0x401000, name="a.out"):
    """A program of this code alone. The result has each label's address, and `path`."""
    (folder / "code.s").write_text(source + "\n")
    link = f"-Wl,--section-start=.text={address:#x},--build-id,-e,{address:#x}"
    run(tool("gcc"), "-nostdlib", "-static", folder / "code.s", link, "-o", folder / name)
    return SimpleNamespace(**addresses(folder / name), path=folder / name)


def load_segments(path):
    """Each segment's file offset, address, size and flags, according to binutils."""
    text = run(tool("readelf"), "-lW", path).stdout
    rows = re.findall(r"LOAD +(\w+) (\w+) \w+ (\w+) \w+ (...)", text)
    return [(*(int(number, 16) for number in row[:3]), row[3]) for row in rows]


def bundle_of(program, packets, model=0x7A):
    """The description of a bundle of one thread, 7, whose packets it writes beside the program."""
    (program.path.parent / "7.pt").write_bytes(packets)
    lowest = load_segments(program.path)[0][1]
    module = {"systemPath": "/bin/a.out", "file": program.path.name, "loadAddress": lowest}
    return {
        "type": "intel-pt",
        "cpuInfo": {"vendor": "GenuineIntel", "family": 6, "model": model, "stepping": 1},
        "processes": [{"pid": 7, "threads": [{"tid": 7, "iptTrace": "7.pt"}], "modules": [module]}],
    }


def save(description, folder):
    (folder / "trace.json").write_text(json.dumps(description, indent=1))
    return folder / "trace.json"


def write_bundle(program, packets, model=0x7A):
    return save(bundle_of(program, packets, model), program.path.parent)


def build_libipt(folder):
    if not Path("/usr/include/intel-pt.h").exists():
        missing("libipt-dev is not installed")
    source = Path(__file__).with_name("libipt_decode.c")
    run(tool("gcc"), "-O2", source, "-lipt", "-o", folder / "libipt_decode")
    return folder / "libipt_decode"


def libipt_command(decoder, mode, bundle, tid=None):
    description, folder = json.loads(bundle.read_text()), bundle.parent
    process, thread = next(
        (process, thread)
        for process in description["processes"]
        for thread in process["threads"]
        if tid in (None, thread["tid"])
    )
    words = [decoder, mode, description["cpuInfo"]["model"], folder / thread["iptTrace"]]
    for module in process["modules"]:
        segments = load_segments(folder / module["file"])
        bias = int(str(module["loadAddress"]), 0) - segments[0][1]
        for offset, address, size, flags in segments:
            words += [folder / module["file"], offset, size, address + bias] * ("E" in flags)
    return list(map(str, words))


def by_lldb(bundle, thread=1):
    dump = f"thread trace dump instructions {thread} --forwards --all --raw"
    text = run(tool("lldb-22"), "-b", "-x", "-o", f"trace load {bundle}", "-o", dump).stdout
    return [hex(int(address, 16)) for address in re.findall(r"(?m)^ +\d+: (0x\w+)", text)]


def raw(path, *options):
    return brstack("insns", "--raw", "-i", path, *options).stdout.split()
