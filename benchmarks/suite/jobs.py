"""What is timed: each command, its Python call and its peers, on one subject's inputs."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pairs import BRSTACK, Command

from suite.inputs import SIZES, SUBJECTS, Inputs, files_in, output_of, packets_in

_LLVM = Path(os.environ.get("BRSTACK_LLVM", "/usr/lib/llvm-19/bin"))
_PERFS = {"perf": "perf", "perf 6.3": os.environ.get("BRSTACK_PERF")}
_ONE_CORE = "taskset", "-c", "0"
_OWN_PROGRAMS = "loop", "threads", "recursion"
# Jobs that write something for each instruction or call get only so many.
_LISTED = dict(zip(SIZES, (2_000, 200_000, 2_000_000), strict=True))


class Case(NamedTuple):
    """`work` is the job's size in `unit`s. `call` is Python, with `brstack` imported."""

    source: Path | None
    work: float
    unit: str
    command: Command | None = None
    call: str = ""
    peers: Mapping[str, Command] = {}


class Job(NamedTuple):
    case: Callable[[Inputs], Case]
    subjects: tuple[str, ...] = SUBJECTS
    sizes: tuple[str, ...] = SIZES


def _megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in files_in(path)) / 1e6


def _reading(source: Path, words: str, call: str = "", **peers: Command) -> Case:
    """In the command's words and in the call, `{}` is the source."""
    command = [BRSTACK, *(word.format(source) for word in shlex.split(words))] if words else None
    return Case(source, _megabytes(source), "MB", command, call.format(repr(str(source))), peers)


def _of_recording(words: str, call: str = "") -> Job:
    return Job(lambda inputs: _reading(inputs.recording, words, call))


def _beside_perf(words: str, call: str = "") -> Job:
    def case(inputs: Inputs) -> Case:
        arguments = [*words.split(), "-f", "-i", inputs.recording]
        peers = {name: [perf, *arguments] for name, perf in _PERFS.items() if perf}
        return _reading(inputs.recording, f"{words} -i {{}}", call, **peers)

    return Job(case)


def _view(view: str) -> Job:
    return _of_recording(f"report --view {view} -i {{}}", f"brstack.report({{}}, {view!r})")


def _batches(inputs: Inputs) -> Case:
    call = "sum(len(batch.branches) for batch in brstack.open({}).batches())"
    case = _reading(inputs.recording, "", call)
    entries = output_of(sys.executable, "-c", f"import brstack; print({case.call})")
    return case._replace(work=int(entries) / 1e6, unit="M entries")


def _diff(inputs: Inputs) -> Case:
    other = str(inputs.at("small").recording)
    return _reading(inputs.recording, f"diff {{}} {other}", f"brstack.diff({{}}, {other!r})")


def _export_counts(format: str, inputs: Inputs) -> Case:
    words = f"export {format} -i {{}} --binary {inputs.binary} -o out"
    call = f"brstack.export({format!r}, {{}}, 'out', binary={inputs.binary!r})"
    return _reading(inputs.recording, words, call)


def _through_tool(format: str, tool: str, whole: str, summed: str, inputs: Inputs) -> Case:
    """The export and then the optimiser's converter, beside that reading the recording itself."""
    case, start = _export_counts(format, inputs), f"{_LLVM / tool} {whole.format(inputs.binary)}"
    assert case.command
    command = f"{shlex.join(map(str, case.command))} && {start} {summed} out"
    own = "-p" if format == "bolt" else "--perfdata"
    return case._replace(command=command, call="", peers={tool: f"{start} {own} {case.source}"})


def _optimize(inputs: Inputs) -> Case:
    call = f"brstack.optimize({inputs.binary!r}, inputs=[{{}}], output='out')"
    return _reading(inputs.recording, f"optimize {inputs.binary} -i {{}} -o out", call)


def _of_trace(words: str, call: str = "", threads: str = "all", listed: int = 0) -> Job:
    """`threads` is "all" or "one". With `listed`, it takes that multiple of _LISTED."""

    def case(inputs: Inputs) -> Case:
        tid, counts = inputs.busiest_thread, inputs.instructions
        work = sum(counts.values()) if threads == "all" else counts[tid]
        options, keywords = (f" --tid {tid}", f"tid={tid}") if threads == "one" else ("", "")
        if listed:
            work = min(work, listed * _LISTED[inputs.size])
            options, keywords = f"{options} --range :{work}", f"{keywords}, within=range({work})"
        found = _reading(
            inputs.trace, words and f"{words}{options} -i {{}}", call.replace("...", keywords)
        )
        return found._replace(work=work / 1e6, unit="M instructions")

    return Job(case)


def _trace_export(format: str, options: str = "", keywords: str = "", **choice: object) -> Job:
    call = f"brstack.export({format!r}, {{}}, 'out', {keywords}...)"
    return _of_trace(f"export {format} {options} -o out", call, **choice)


def _count_pt(inputs: Inputs, prefix: tuple[str, ...] = ()) -> Case:
    case = _reading(inputs.bundle, "insns --count -i {}", "brstack.open_trace({}).count()")
    assert case.command
    return case._replace(
        command=[*prefix, *case.command], work=_megabytes(packets_in(inputs.bundle))
    )


def _count_pt_beside_libipt(inputs: Inputs) -> Case:
    """The tests have a driver for libipt. They are imported apart, to keep this process small."""
    program = (
        "import sys, pathlib; sys.path.append(sys.argv[1]); from support import pt; "
        "folder, bundle = map(pathlib.Path, sys.argv[2:]); "
        "print(*pt.libipt_command(pt.build_libipt(folder), 'count', bundle), sep='\\n')"
    )
    tests, bundle = Path(__file__).parents[2] / "tests", inputs.bundle / "trace.json"
    libipt = output_of(sys.executable, "-c", program, tests, inputs.folder, bundle).splitlines()
    return _count_pt(inputs, _ONE_CORE)._replace(call="", peers={"libipt": [*_ONE_CORE, *libipt]})


def _raw_pt(inputs: Inputs) -> Case:
    bundle = inputs.short_bundle
    dump = "thread trace dump instructions --forwards --all --raw --file /dev/null"
    lldb = ["lldb-22", "-b", "-x", "-o", f"trace load {bundle}/trace.json", "-o", dump]
    call = "sum(map(len, brstack.open_trace({}).addresses()))"
    case = _reading(bundle, "insns --raw -i {}", call, **{"lldb-22": lldb})
    return case._replace(work=_megabytes(packets_in(bundle)))


def _running(words: str, call: str) -> Job:
    def case(inputs: Inputs) -> Case:
        program, work = inputs.command, sum(inputs.instructions.values()) / 1e6
        command = [BRSTACK, *words.split(), "--engine=software", "-o", "out", "--", *program]
        peers = {"alone": program, "QEMU": ["qemu-x86_64", *program]}
        return Case(None, work, "M instructions", command, call.format(program), peers)

    return Job(case)


def _alone(words: str, call: str) -> Job:
    case = Case(None, 1, "run", [BRSTACK, *words.split()], call)
    return Job(lambda _: case, SUBJECTS[:1], SIZES[:1])


JOBS = {
    "record": _running("record", "brstack.record({}, 'out')"),
    "record-c": _running("record -c 10007", "brstack.record({}, 'out', period=10007)"),
    "trace": _running("trace", "brstack.trace({}, 'out')"),
    "script": _beside_perf("script"),
    "script-brstack": _beside_perf("script -F brstack"),
    "script-brstacksym": _beside_perf("script -F brstacksym"),
    "script-filter": _of_recording("script -F brstack -j any_call -i {}"),
    "batches": Job(_batches),
    "report": _beside_perf("report -b --stdio", "brstack.report({})"),
    **{
        f"view-{view}": _view(view)
        for view in ("types", "blocks", "calls", "indirect", "loops", "paths")
    },
    "text-report": Job(lambda inputs: _reading(inputs.text, "report -i {}", "brstack.report({})")),
    "info": _of_recording("info {}", "brstack.info({})"),
    "buildid-list": _beside_perf("buildid-list"),
    "diff": Job(_diff),
    "merge": Job(lambda i: _reading(i.fleet, "merge {} -o out", "brstack.merge({}, 'out')")),
    "annotate": _of_recording("annotate -i {}", "brstack.annotate(None, {})"),
    "export-html": _of_recording("export html -i {} -o out", "brstack.export('html', {}, 'out')"),
    "export-parquet": _of_recording(
        "export parquet -i {} -o out", "brstack.export('parquet', {}, 'out')"
    ),
    # BOLT refuses a stripped binary, as Debian's LLVM is.
    "export-bolt": Job(partial(_export_counts, "bolt"), (*_OWN_PROGRAMS, "node")),
    "export-autofdo": Job(partial(_export_counts, "autofdo"), _OWN_PROGRAMS),
    "perf2bolt": Job(
        partial(_through_tool, "bolt", "perf2bolt", "{} -o fdata", "--pa -p"), _OWN_PROGRAMS
    ),
    "llvm-profgen": Job(
        partial(
            _through_tool, "llvm", "llvm-profgen", "--binary {} -o prof", "--unsymbolized-profile"
        ),
        _OWN_PROGRAMS,
    ),
    "optimize": Job(_optimize, _OWN_PROGRAMS),
    "insns-count": _of_trace("insns --count --all", "brstack.open_trace({}).threads()"),
    "longest-trace": Job(
        lambda inputs: JOBS["insns-count"].case(inputs.at("longest")), ("loop",), ("tenfold",)
    ),
    "insns-raw": _of_trace(
        "insns --raw", "sum(map(len, brstack.open_trace({}).addresses(...)))", "one"
    ),
    "insns": _of_trace("insns", "", "one", listed=50),
    "calls": _of_trace("calls", "sum(1 for _ in brstack.open_trace({}).calls(...))", "one", 50),
    "layers": _of_trace("", "brstack.open_trace({}).layers(...)", "one"),
    "trace-script": _of_trace("script -F brstack"),
    "trace-report": _of_trace("report", "brstack.report({})"),
    "export-ctf": _trace_export("ctf", threads="one", listed=1),
    "export-perfetto": _trace_export("perfetto", threads="one", listed=25),
    "export-perf": _trace_export("perf", "-c 10007", "period=10007, "),
    "export-intel-pt": _trace_export("intel-pt"),
    "pt-count": Job(_count_pt),
    "pt-count-one-core": Job(_count_pt_beside_libipt),
    "pt-raw": Job(_raw_pt, sizes=("large",)),
    "doctor": _alone("doctor", "brstack.doctor()"),
    "selftest": _alone("selftest --engine software", "brstack.selftest('software')"),
}
