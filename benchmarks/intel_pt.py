"""Times the Intel PT decoder beside libipt, on one core, with traces that real processors wrote.

    python benchmarks/intel_pt.py FOLDER [--traces foo,mruby] [--jobs count] [--megabytes 50]

FOLDER is `test_data` of github.com/nyx-fuzz/libxdc_experiments. Each trace is repeated to make it
long. Its timed twin also has the packets of `perf record -e intel_pt/cyc/`: a CYC before every
packet that can have one, and an MTC every 1,000 cycles. Both decoders must give the same count.
"""

import argparse
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from pairs import BRSTACK, compare

from brstack.formats.intel_pt.packets import PSB_BYTES, split

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import pt, pt_perf

# The packets, and the stem of the files that hold the code's pages and their addresses.
TRACES = {
    "unzip": ("Unzip/trace", "Unzip/data"),
    "foo": ("foo/trace", "foo/data"),
    "mruby": ("mruby/trace", "mruby/data"),
    "qemu": ("qemu/trace1", "qemu/page_cache"),
    "avscript": ("avscript_32/failed_trace_12709_1", "avscript_32/page_cache"),
}
# brstack's arguments, and how many times slower than counting libipt is at the job, roughly.
JOBS = {"count": ("insns --count", 1), "report": ("report", 1), "raw": ("insns --raw", 4)}
PAGE = 4096
CYCLES_AN_MTC = 1000


def write_code(stem: Path, path: Path) -> None:
    """An ELF file with a segment for each row of neighbouring pages."""
    dump = Path(f"{stem}.dump").read_bytes()
    addresses = memoryview(Path(f"{stem}.addr").read_bytes()).cast("Q")
    rows: list[tuple[int, bytearray]] = []
    for address, index in sorted((address, index) for index, address in enumerate(addresses)):
        if not rows or rows[-1][0] + len(rows[-1][1]) != address:
            rows.append((address, bytearray()))
        rows[-1][1].extend(dump[index * PAGE : (index + 1) * PAGE])
    header = struct.pack("<4s4B8xHHI", b"\x7fELF", 2, 1, 1, 0, 2, 62, 1)
    header += struct.pack("<3QI6H", 0, 64, 0, 0, 64, 56, len(rows), 64, 0, 0)
    first = offset = 4 * PAGE
    for address, code in rows:
        header += struct.pack("<II6Q", 1, 5, offset, address, address, len(code), len(code), PAGE)
        offset += len(code)
    path.write_bytes(header.ljust(first, b"\0") + b"".join(code for _, code in rows))


def cyc(cycles: int) -> bytes:
    return bytes([cycles << 3 | 3] if cycles < 32 else [cycles << 3 & 255 | 7, cycles >> 5 << 1])


def with_timing(trace: bytes, size: int) -> Iterator[bytes]:
    """Each copy has the same cycle counts, but its own timestamps."""
    generator, cycles = random.Random(1), 0
    # The packets from each PSB to the next, and the MTC period in which they begin.
    parts: list[tuple[int, bytearray]] = []
    for packet, _ in split(trace):
        is_tnt = packet[0] > 2 and not packet[0] & 1
        if packet == PSB_BYTES:
            parts.append((cycles // CYCLES_AN_MTC, bytearray()))
            continue
        if is_tnt or packet[0] & 31 in (0x01, 0x0D, 0x11):
            passed = 1 + int(generator.expovariate(1 / 30)) % 900
            before_mtc = CYCLES_AN_MTC - cycles % CYCLES_AN_MTC
            cycles += passed
            if passed >= before_mtc:
                parts[-1][1].extend(cyc(before_mtc) + bytes([0x59, cycles // CYCLES_AN_MTC & 255]))
                passed -= before_mtc
            parts[-1][1].extend(cyc(passed))
        parts[-1][1].extend(packet)
    periods = (cycles // CYCLES_AN_MTC | 255) + 1
    for copy in range(max(size // sum(len(part) + 31 for _, part in parts), 1)):
        for period, part in parts:
            crystal = 8 * (copy * periods + period)
            tma = b"\x02\x73" + struct.pack("<H3x", crystal & 0xFFFF)
            yield PSB_BYTES + pt.tsc(1000 + 100 * crystal) + tma + part


def prepare(program: SimpleNamespace, trace: bytes, size: int, is_timed: bool) -> tuple[Path, Path]:
    """A bundle for libipt, and brstack's input. Only perf.data says what timing packets mean."""
    trace = trace[trace.index(PSB_BYTES) :]
    packets = b"".join(with_timing(trace, size)) if is_timed else trace * max(size // len(trace), 1)
    bundle = pt.write_bundle(program, packets, pt.SKYLAKE)
    if not is_timed:
        return bundle, bundle
    return bundle, pt_perf.perf_data(program, pt_perf.aux(packets, cpu=pt_perf.NO_CPU))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--traces", default=",".join(TRACES))
    parser.add_argument("--jobs", default=",".join(JOBS))
    parser.add_argument("--timing", default="without,with", help="timing packets")
    parser.add_argument("--megabytes", type=float, default=50, help="0 is a single copy")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Trace | Timing | Job | M instructions | brstack, s | libipt, s | Times as fast |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        libipt, program = pt.build_libipt(Path(folder)), SimpleNamespace(path=Path(folder, "code"))
        for name in arguments.traces.split(","):
            trace, stem = (arguments.folder / part for part in TRACES[name])
            write_code(stem, program.path)
            for timing in arguments.timing.split(","):
                for job in arguments.jobs.split(","):
                    size = int(arguments.megabytes * 1e6 / JOBS[job][1])
                    inputs = prepare(program, trace.read_bytes(), size, timing == "with")
                    figures = measure(libipt, *inputs, job, arguments.rounds)
                    print(f"| {name} | {timing} | `{JOBS[job][0]}` | {figures} |", flush=True)


def measure(libipt: Path, bundle: Path, recording: Path, job: str, rounds: int) -> str:
    def commands(job: str) -> dict[str, list[str]]:
        ours = [BRSTACK, *JOBS[job][0].split(), "-i", str(recording)]
        both = {"brstack": ours, "libipt": pt.libipt_command(libipt, job, bundle)}
        return {name: ["taskset", "-c", "0", *words] for name, words in both.items()}

    def count(name: str) -> int:
        return int(subprocess.check_output(commands("count")[name], stderr=subprocess.DEVNULL))

    instructions = count("brstack")
    if job == "count" and instructions != count("libipt"):
        raise SystemExit(f"brstack and libipt count differently in {recording}")
    timed = compare(commands(job), rounds)
    seconds = " | ".join(f"{timed.seconds(name).median:.2f}" for name in ("brstack", "libipt"))
    return f"{instructions / 1e6:.3g} | {seconds} | {timed.ratio('libipt', 'brstack')}"


if __name__ == "__main__":
    main()
