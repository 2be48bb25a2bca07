"""Command lines for each kind of input, which is always the file `input`."""

from random import Random

from brstack.api.report import VIEWS
from brstack.outputs.script.fields import ALL_FIELDS
from brstack.profile.grouping import KEYS

_FILTERS = "any_call", "cond,u", "any_ret,k", "stack", "any,save_type,priv", "in_tx"


def for_profile(random: Random) -> str:
    form = f"--format {random.choice(('text', 'csv', 'json'))}"
    keys = ",".join(random.sample(list(KEYS), 2))
    optimiser = random.choice(("bolt", "llvm", "autofdo", "gcc", "order", "lcov"))
    return random.choice(
        (
            f"report -i input {form} --view {random.choice(list(VIEWS))}",
            f"report -i input {form} --view {random.choice(list(VIEWS))}",
            f"report -i input {form} --sort {keys}",
            f"info input --format {random.choice(('text', 'json'))}",
            f"export {optimiser} -i input -o output --binary ../seeds/program.elf",
            f"diff input ../seeds/program.brprof {form}",
            f"diff input ../seeds/program.counts {form} --fail-above 1",
            f"annotate -i input {random.choice(('', 'fib'))}",
            random.choice(("export html -i input -o output", *["merge -j 1 input -o output"] * 3)),
        )
    )


def for_samples(random: Random) -> str:
    shown = "--show-mmap-events --show-task-events --show-lost-events"
    fields = [field for field in ALL_FIELDS if field != "srcline"]
    added = ",".join(f"+{field}" for field in random.sample(fields, 2))
    stack = random.choice(("brstack", "brstacksym", "brstackoff", "brstackinsn"))
    commands = {
        f"script -i input {shown}": 6,
        f"script -i input -F {added}": 6,
        f"script -i input -F {stack},ip,sym,dso": 8,
        f"script -i input -F brstack -j {random.choice(_FILTERS)}": 4,
        "script -i input --time 10%/2": 1,
        "buildid-list -i input": 1,
        "export parquet -i input -o output": 2,
        f"export {random.choice(('pprof', 'folded'))} -i input -o output": 2,
        for_profile(random): 20,
    }
    return random.choices(list(commands), list(commands.values()))[0]


def for_trace(random: Random) -> str:
    listed = random.choice(("", "--all", "--raw", "--range 5:90", "--range=-20:"))
    return random.choice(
        (
            f"insns -i input {listed}",
            "insns -i input --count --all",
            f"calls -i input {random.choice(('', '--summary', '--backtrace'))}",
            "diff --first input ../seeds/program.trace",
            f"export {random.choice(('ctf', 'perfetto', 'callgrind'))} -i input -o output",
            f"export {random.choice(('perf', 'intel-pt'))} -i input -o output",
            for_samples(random),
            for_samples(random),
        )
    )
