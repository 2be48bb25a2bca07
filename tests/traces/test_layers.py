"""The layers, against the specification applied to every unit in turn."""

import json
import random
from collections import Counter, defaultdict
from itertools import accumulate, pairwise

import pytest
from support import pt
from support.pt import OVF, fup, pgd, pge, psb, tip, tnt
from support.synthetic import addresses, compile_program
from support.tools import brstack as command

import brstack

REQUESTS = """
__attribute__((noinline)) void log_response(int id) { asm volatile(""); }
__attribute__((noinline)) int slow_handle_request(int id) { return id; }
__attribute__((noinline)) int fast_handle_request(int id) { return id + 1; }
void handle_requests(int id, int count) {
    for (int at = 0; at < count; at++)
        log_response((id + at) % 2 ? slow_handle_request(id) : fast_handle_request(id));
}
int main() { handle_requests(0, 4); }
"""
MAZE = """
top:    nop
        jz side
middle: call *%rax
        call bee
        jmp *%rbx
side:   nop
        jz middle
        jmp top
.type ant, @function
ant:    ret
.type bee, @function
bee:    ret
"""


def specified(units):
    """A unit is its id, its length, and its calls."""
    layers = [units]
    while True:
        before, after = defaultdict(set), defaultdict(set)
        for (one, *_), (other, *_) in pairwise(units):
            after[one].add(other)
            before[other].add(one)
        merged, is_open = [], False
        for unit, length, calls in units:
            if is_open and not (unit and len(before[unit]) > 1):
                first, earlier_length, earlier_calls = merged.pop()
                merged.append((first, earlier_length + length, earlier_calls + calls))
            else:
                merged.append((unit, length, calls))
            is_open = not (unit == units[-1][0] or (unit and len(after[unit]) > 1))
        if len(merged) >= len(units):
            return layers
        layers.append(units := merged)


def events_of(layers):
    for number, layer in enumerate(layers):
        for ts, (unit, length, calls) in zip(
            accumulate((length for _, length, _ in layer), initial=0), layer, strict=False
        ):
            event = {"name": hex(unit), "ph": "X", "pid": number, "ts": ts, "dur": length}
            ranked = sorted(calls.items(), key=lambda call: (-call[1], call[0]))
            if number:
                functions = [f"({name}: {count})" for name, count in ranked]
                metadata = {"Number of Instructions": length, "Functions": functions}
                event["args"] = {"Metadata": metadata}
                event["name"] += f": {ranked[0][0]}" if ranked else ""
            yield event


def wander(p, seed):
    """Packets and units of a random walk through the maze, with overflows and gaps."""
    generator, packets, units, at = random.Random(seed), psb(p.top), [], p.top

    def ran(*executed, call=None):
        units.extend((address, 1, Counter()) for address in executed)
        units[-1][2].update([call] if call else [])

    for _ in range(generator.randrange(2, 25)):
        taken = generator.random() < 0.5
        if at == p.middle:
            callee, at = (
                generator.choice(["ant", "bee"]),
                generator.choice([p.top, p.side, p.middle]),
            )
            target = getattr(p, callee)
            packets += (
                tip(target) + tnt("t") if taken else pgd(target) + pge(target) + tip(p.middle + 2)
            )
            packets += tnt("t") + tip(at)
            ran(p.middle, call=callee)
            ran(target, p.middle + 2, call="bee")
            ran(p.bee, p.middle + 7)
            continue
        packets += tnt("t" if taken else "n")
        ran(at, at + 1)
        if generator.random() < 0.2:
            at = generator.choice([p.top, p.side, p.middle])
            packets += OVF + fup(at)
            ran(0)
        elif at == p.top:
            at = p.side if taken else p.middle
        else:
            at = p.middle if taken else p.top
            ran(*[] if taken else [p.side + 3])
    return packets + fup(at) + pgd(), units


@pytest.mark.filterwarnings("ignore:instructions are missing")
def test_random_traces_give_the_specified_layers(tmp_path):
    program, depths = pt.assemble(tmp_path, MAZE), set()
    bundle = pt.write_bundle(program, b"")
    for seed in range(150):
        packets, units = wander(program, seed)
        (tmp_path / "7.pt").write_bytes(packets)
        brstack.export("ctf", bundle, tmp_path / "out.json")
        layers = specified(units)
        assert json.loads((tmp_path / "out.json").read_text()) == list(events_of(layers)), seed
        depths.add(len(layers))
    assert depths >= {2, 3}


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    program = compile_program(folder, REQUESTS, "-no-pie", compiler="g++", suffix=".cpp")
    brstack.trace([program], folder / "t", function="main")
    return folder / "t", addresses(program)


def ctf(path, *options):
    return json.loads(command("export", "ctf", "-i", path, "-o", "-", *options).stdout)


def test_blocks_are_named_after_the_cpp_functions_that_they_call(requests):
    path, symbols = requests
    names = [event["name"] for event in ctf(path, "--layers", "1")]
    assert names[0] == f"{symbols['main']:#x}: handle_requests(int, int)"
    called = [name.partition(": ")[2] for name in names[1:] if ": " in name]
    turn = ["fast_handle_request(int)", "log_response(int)", "slow_handle_request(int)"]
    assert called == [*turn, "log_response(int)"] * 2


def test_a_range_is_those_instructions_alone(requests):
    path, _ = requests
    everything = pt.raw(path)
    for start, end in (0, 1), (3, 5), (7, 41), (40, 10**6):
        within = "--range", f"{start}:{end}"
        events, expected = ctf(path, *within), everything[start:end]
        assert pt.raw(path, *within) == expected
        assert [(e["ts"], e["name"]) for e in events if not e["pid"]] == [
            *enumerate(expected, start)
        ]
        last = events[-1]["pid"]
        assert sum(event["dur"] for event in events if event["pid"] == last) == len(expected)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--max-events", "50"], "take fewer with --layers"),
        (["--layers", "7"], "only layers 0 to"),
        (["--layers", "one"], "not a list of layers"),
        (["--range", "1G:"], "starts after the last"),
        (["--axis", "time"], "export ctf takes no --axis"),
    ],
)
def test_refusals_leave_no_file(requests, tmp_path, options, complaint):
    done = command("export", "ctf", "-i", requests[0], "-o", tmp_path / "o", *options, check=False)
    assert (done.returncode, complaint in done.stderr) == (2, True)
    assert not list(tmp_path.iterdir())
