"""Real programs to record. At scale 1 each runs for two or three seconds."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
SMALL_FILES = Path(__file__).parents[1] / "tests" / "programs"
# Forked workers, all alive until the last has done its rounds.
POOL = """
import json, os, sys
done, release = os.pipe(), os.pipe()
for _ in range(int(sys.argv[1])):
    if not os.fork():
        os.close(release[1])
        for n in range(int(sys.argv[2])):
            json.loads(json.dumps({str(n): sorted(range(n % 50), key=str)}))
        os.close(done[1])
        os._exit(len(os.read(release[0], 1)))
os.close(done[1])
os.read(done[0], 1)
os.close(release[1])
for _ in range(int(sys.argv[1])):
    os.wait()
"""
PHP = r"""
for ($round = 0; $round < $argv[1]; $round++) {
    $counts = array_count_values(preg_split('/\W+/', file_get_contents($argv[2])));
    uksort($counts, fn($a, $b) => strnatcasecmp($a, $b));
    foreach (json_decode(json_encode($counts), true) as $word => $count)
        for ($i = 0; $i < $count; $i++) $last = metaphone($word) . levenshtein($word, md5($i));
}
"""
NAMES = ("gzip", "xz", "bzip2", "sqlite3", "lua", "python3", "perl")


def text(folder, megabytes):
    """Python's standard library, repeated as need be."""
    path = folder / f"text-{megabytes:g}"
    if not path.exists():
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-r]*/**/*.py"))
        sources += sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        once = b"".join(source.read_bytes() for source in sources)
        size = int(megabytes * 1e6)
        path.write_bytes((once * (size // len(once) + 1))[:size])
    return str(path)


def ruby_sources(count):
    library = subprocess.check_output(["ruby", "-e", "print RbConfig::CONFIG['rubylibdir']"])
    return sorted(map(str, Path(library.decode()).rglob("*.rb")))[:count]


def compiler_run(folder, scale):
    """GCC's compiler proper, on C that the build generated."""
    name = "stream/sample.c" if scale <= 1 else "engines/software/x86_64/translator.c"
    source = Path(__file__).parents[1] / "build/cython/src/brstack" / name
    expanded = folder / f"{source.stem}.i"
    if not expanded.exists():
        include = sysconfig.get_path("include")
        subprocess.run(["gcc", "-E", "-I", include, source, "-o", expanded], check=True)
    cc1 = subprocess.check_output(["gcc", "-print-prog-name=cc1"], text=True).strip()
    return [cc1, "-quiet", "-O2", "-g", str(expanded), "-o", "/dev/null"]


def command(name, folder, scale=1.0):
    """Makes the inputs in `folder`. The program's path is absolute, as QEMU needs."""
    rows = f".parameter set @rows {int(600_000 * scale)}"
    make = {
        "gzip": lambda: ["gzip", "-c", text(folder, 85 * scale)],
        "xz": lambda: ["xz", "-T1", "-c", text(folder, 6 * scale)],
        "bzip2": lambda: ["bzip2", "-c", text(folder, 45 * scale)],
        "sqlite3": lambda: ["sqlite3", ":memory:", rows, f".read {PROGRAMS / 'mix.sql'}"],
        "lua": lambda: ["lua5.4", str(PROGRAMS / "mix.lua"), f"{scale:g}"],
        "python3": lambda: ["/usr/bin/python3", str(PROGRAMS / "mix.py"), f"{scale:g}"],
        "perl": lambda: ["perl", str(PROGRAMS / "mix.pl"), f"{scale:g}", text(folder, 7)],
        "node": lambda: ["node", str(PROGRAMS / "mix.js"), f"{scale:g}"],
        "ruby": lambda: ["rdoc", "-qC", "--dry-run", *ruby_sources(int(130 * scale))],
        "php": lambda: ["php", "-r", PHP, str(int(16 * scale)), text(folder, 1)],
        "g++": lambda: ["g++", "-O2", "-DLEVEL=2", "-S", PROGRAMS / "mix.cpp", "-o", "/dev/null"],
        "clang": lambda: [
            "clang++-19",
            "-O2",
            "-DLEVEL=2",
            "-c",
            PROGRAMS / "mix.cpp",
            "-o",
            "/dev/null",
        ],
        "build": lambda: [
            "sh",
            "-c",
            f"ls {f'{SMALL_FILES}/*.c ' * 4} | xargs -P2 -n1 gcc -w -O2 -S -o /dev/null",
        ],
        "pool": lambda: ["/usr/bin/python3", "-c", POOL, "20", str(int(40_000 * scale))],
        "cc1": lambda: compiler_run(folder, scale),
    }
    program, *arguments = make[name]()
    return [shutil.which(program), *arguments]
