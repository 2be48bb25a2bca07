"""The machines that QEMU emulates for each processor, and which one a kernel image needs."""

import mmap
import re
import zlib
from typing import NamedTuple

from brstack.engines.emulator.program import Program
from brstack.engines.emulator.qemu import Qemu, system_qemu
from brstack.engines.emulator.targets import target_of
from brstack.model.errors import FormatError, UnsupportedError, UsageError
from brstack.symbols.elf import Elf, open_regular


class Board(NamedTuple):
    """The QEMU program and options that make a guest for one processor, and its Debian package."""

    qemu: str
    package: str
    machine: str
    cpu: str
    console: str

    def find_qemu(self) -> Qemu:
        return system_qemu(self.qemu, self.package)


# Without these QEMU warns that it does not emulate POWER's defences against speculation.
_POWER_CAPABILITIES = "cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off"
BOARDS = {
    "x86_64": Board("qemu-system-x86_64", "qemu-system-x86", "pc", "max,la57=off", "ttyS0"),
    "aarch64": Board(
        "qemu-system-aarch64", "qemu-system-arm", "virt", "max,pauth-impdef=on", "ttyAMA0"
    ),
    "ppc64le": Board(
        "qemu-system-ppc64",
        "qemu-system-ppc",
        f"pseries,x-vof=on,{_POWER_CAPABILITIES}",
        "power10",
        "hvc0",
    ),
}
_BANNER = b"Linux version "
_PE_MACHINES = {b"\x64\xaa": "aarch64", b"\x64\x50": "riscv64"}


def kernel_machine(image: str) -> str:
    try:
        with open_regular(image) as file:
            machine = _machine_of(file.read(1 << 16))
    except OSError as error:
        raise UsageError(f"cannot read the kernel {image}: {error.strerror}") from None
    except zlib.error:
        machine = None
    if machine is None:
        raise FormatError(
            f"{image} is not a 64-bit Linux kernel image; give a bzImage, Image or vmlinux"
        )
    return machine


def board_for(image: str, program: Program) -> Board:
    machine = kernel_machine(image)
    if machine not in BOARDS:
        raise UnsupportedError(f"{image} is for {machine}, and --kernel boots {', '.join(BOARDS)}")
    if machine != program.target.machine:
        raise UsageError(
            f"the kernel {image} is for {machine}, but {program.files[-1]} is for "
            f"{program.target.machine}"
        )
    return BOARDS[machine]


def kernel_release(image: str) -> str:
    """As `uname -r` gives it. A compressed arm64 image does not tell."""
    with open_regular(image) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if data[0x202:0x206] == b"HdrS":
            at = 0x200 + int.from_bytes(data[0x20E:0x210], "little")
        else:
            at = data.find(_BANNER) + len(_BANNER)
        found = re.match(rb"\d+\.\d+[!-~]*", data[at : at + 64])
    return found[0].decode() if found else "unknown"


def _machine_of(start: bytes) -> str | None:
    if start.startswith(b"\x1f\x8b"):
        start = zlib.decompressobj(31).decompress(start, 1 << 12)
    if start.startswith(b"\x7fELF"):
        image = Elf(start, "the kernel")
        target = target_of(image)
        is_kernel = any(segment.address >> 63 for segment in image.segments)
        return target.machine if target and is_kernel else None
    if start[0x202:0x206] == b"HdrS":
        return "x86_64" if int.from_bytes(start[0x236:0x237]) & 1 else None
    if start[4:8] == b"zimg":
        header = int.from_bytes(start[60:64], "little")
        return _PE_MACHINES.get(start[header + 4 : header + 6])
    return {b"ARM\x64": "aarch64", b"RSC\x05": "riscv64"}.get(start[56:60])
