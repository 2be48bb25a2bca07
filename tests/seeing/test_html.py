"""`export html`, as Chromium shows it."""

import json
import os
import re
from collections import Counter

import pytest
from support.browser import export
from support.synthetic import BASE, addresses, compile_program, mapping, stack, write_recording
from support.tools import brstack, corpus, needs_x86_64, record, reference_perf, run, tool

import brstack as api
from brstack.model.branch import CYCLES_SHIFT, MISPREDICTED, PREDICTED
from brstack.model.description import BASIC_FIELDS, SampledEvent
from brstack.model.runs import CUT, USER_CONTEXT

pytestmark = needs_x86_64


@pytest.fixture(scope="module")
def traced(trips):
    brstack("export", "html", "--functions", "8", "-o", "trips.html", cwd=trips)
    return trips / "trips.html"


def flame_weights(path):
    """The flame graph's basis, and each call stack's total."""
    data = json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])
    flames, weights, names = data["flames"], Counter(), []
    labels = [data["directory"][n][0] if isinstance(n, int) else n for n in flames["labels"]]
    for depth, label, weight in flames["frames"]:
        names[depth:] = [labels[label]]
        weights[";".join(names)] += weight
    return flames["basis"], weights


def percent(text):
    return float(text.strip("<>%"))


def ending(weights, tail):
    return sum(weight for names, weight in weights.items() if names.endswith(tail))


def test_tables_sort_and_search(page, traced):
    page.open(traced)
    names = "#function-table td.function"
    assert page.texts(names)[0] == "work" and "software" in page.texts("dd")
    page.click("#function-table th button", "Calls")
    assert page.texts("#function-table tr:first-child td")[2:5] == ["2,000", "2,000", "third"]
    page.all("#function-table input")[0].send_keys("TRIPS od")
    assert page.texts(names) == ["odd"]
    page.click("nav a", "Branches")
    assert len(page.all("#branches-view tbody tr")) == 100
    page.click("#branches-view .more", "Show more")
    assert len(page.all("#branches-view tbody tr")) == 200
    page.all("#branches-view input")[0].send_keys("ind_call work")
    assert page.texts("#branches-view td:nth-child(2)") == ["1,500"]
    assert page.texts("#branches-view .targets div") == ["75.0% even", "25.0% odd"]
    page.all("#branches-view td a")[0].click()
    page.click("#zoom-in", "+")
    assert "call even, …" in page.texts(".node.chosen text")


def test_the_graph_conserves_flow_and_leads_to_the_code(page, traced):
    page.open(traced)
    page.click("#function-table a", "work")
    assert Counter(page.texts(".edge title")) >= Counter(["2,000", "2,000", "1,500", "1,500"])
    assert page.texts(".node.chosen text")[1] == "trips.c:12"
    page.click(".node text", "trips.c:20")
    assert any(text.endswith("<third>") for text in page.texts("#listing .chosen td"))
    assert "trips.c:20  third(i); /* third */" in page.texts("#listing .source td")
    graph = json.loads(page.texts("#function-0")[0])["graph"]
    for number, (_, _, _, lines, *_) in enumerate(graph["nodes"]):
        times = int(lines[0][0].split("\N{MULTIPLICATION SIGN}")[1].replace(",", ""))
        assert sum(e[2] for e in graph["edges"] if e[1] == number) + 5 * (number == 0) == times
        returns = times * (["return", None] in lines)
        assert sum(e[2] for e in graph["edges"] if e[0] == number) + returns == times


def test_a_traces_flame_graph_counts_instructions(page, trips, traced):
    basis, weights = flame_weights(traced)
    own = {
        n: api.annotate(n, trips / "perf.data").executed for n in ("work", "third", "even", "odd")
    }
    assert basis == "instructions"
    assert weights["all"] == int(brstack("insns", "--count", "-i", trips / "perf.data").stdout)
    assert ending(weights, "main;work") == sum(own.values())
    assert ending(weights, "main;work;odd") == own["odd"]
    page.open(traced, "flames")
    page.click(".frame", "third")
    assert f"{own['third']:,} instructions" in page.texts("#flame-focus")[0]
    assert page.texts(".frame:not(.above)") == ["third"]
    page.click("#flame-focus a", "Show its code")
    assert page.texts("option:checked")[0].endswith("third")


def test_without_stacks_the_page_says_how_to_record_some(page, trips, tmp_path):
    record("-c", "101", "--", trips / "trips", cwd=tmp_path)
    page.open(export(tmp_path, "--functions", "1")[0], "flames")
    assert not page.all(".frame") and "brstack record -g -- COMMAND" in page.texts(".missing dt")


@pytest.mark.parametrize("options", ["-j stack,u", "-g"])
def test_stacks_rank_functions_by_their_samples(page, trips, tmp_path, options):
    """No entry of a `-j stack` lies in `third`, which makes no call."""
    record(*options.split(), "-c", "101", "--", trips / "trips", "40000", cwd=tmp_path)
    path, _ = export(tmp_path, "--functions", "1")
    basis, weights = flame_weights(path)
    ratio = ending(weights, "main;work;third") / ending(weights, "main;work;even")
    assert basis == "sampled branches" and ratio == pytest.approx(16 / 9, 0.2)
    page.open(path)
    rows = {row["Function"]: row for row in page.rows("#function-table")}
    assert page.texts("#basis b") == [basis] and percent(rows["main"]["With callees"]) > 95
    own = 100 * ending(weights, ";third") / weights["all"]
    assert percent(rows["third"]["Own"]) == pytest.approx(own, abs=0.01) and own > 5
    page.click("nav a", "Branches")
    assert page.visible(".missing h2") == ["No branches"] * (options != "-g")


def test_a_profile_of_stacks_entries_ranks_nothing(page, trips, tmp_path):
    record("-j", "stack,u", "-c", "101", "--", trips / "trips", cwd=tmp_path)
    api.merge([tmp_path / "perf.data"], tmp_path / "merged", jobs=1)
    page.open(export(tmp_path, "-i", "merged")[0])
    assert page.visible(".missing h2") == ["No ranking"] and not page.visible("table")


def test_a_recording_by_perf_record_g(page, trips, tmp_path):
    program = compile_program(tmp_path, (trips / "trips.c").read_text(), "-O0")
    sampling = "record", "-g", "-e", "cpu-clock:u", "-c", "100000", "-o", "perf.data"
    if run(reference_perf(), *sampling, program, "4000000", cwd=tmp_path, check=False).returncode:
        pytest.skip("perf cannot record here")
    report = "report", "-i", "perf.data", "--stdio", "--children", "-g", "none", "--sort", "sym"
    text = run(reference_perf(), *report, cwd=tmp_path).stdout
    inclusive, own = map(float, re.search(r"([\d.]+)% +([\d.]+)% +\[\.\] work\b", text).groups())
    page.open(export(tmp_path)[0])
    (work,) = [row for row in page.rows("#function-table") if row["Function"] == "work"]
    shares = percent(work["Own"]), percent(work["With callees"])
    assert shares == pytest.approx((own, inclusive), abs=0.02)
    assert "processor time" in page.texts("#basis")[0] and "not of" not in page.texts("#basis")[0]
    page.click("nav a", "Flame graph")
    page.click(".frame", "work")
    assert re.match(
        r"work \(program\): [\d.,]+ ms, .* of all sampled", page.texts("#flame-focus")[0]
    )
    page.click("#flame-focus a", "Show its code")
    assert "brstack record -g" in page.visible(".note")[0]


def test_a_search_counts_the_frames_that_the_page_lacks(page, trips, tmp_path, monkeypatch):
    monkeypatch.setattr("brstack.profile.flames._MOST_FRAMES", 5)
    api.export(
        "html", trips / "perf.data", tmp_path / "page.html", functions=1, source_folders=trips
    )
    page.open(tmp_path / "page.html")
    (odd,) = [row for row in page.rows("#function-table") if row["Function"] == "odd"]
    page.click("nav a", "Flame graph")
    page.all("#flame-search")[0].send_keys("odd")
    expected = f"No match. With frames too small to keep, odd has {odd['With callees']}"
    assert page.texts("#flame-matches") == [expected]


def test_a_count(page, trips, traced, tmp_path):
    brstack("count", "-o", "counted", "--", trips / "trips", cwd=tmp_path)
    path, _ = export(tmp_path, "-i", "counted", "--functions", "1", "--source", trips)
    page.open(path)
    assert page.texts("#basis b") == ["instructions"] and page.texts("dd")[0] == "count"
    assert "samples" not in page.texts("dt") and "not of time" in page.texts("#basis")[0]
    page.click("#function-table a", "work")
    counted = page.rows("#listing")
    page.open(traced, page.view)
    assert page.rows("#listing") == counted and len(counted) > 20


def test_a_flame_graph_of_call_chains(page, trips, tmp_path):
    at = {name: BASE + address + 2 for name, address in addresses(trips / "trips").items()}
    chains = [("third", "work", "main")] * 3 + [("work", "main")]
    chains = [[*map(at.get, chain)] for chain in chains] + [[at["odd"], CUT]]
    runs = [stack((at["work"],) * 2, call_chain=(USER_CONTEXT, *chain)) for chain in chains]
    event = SampledEvent(period=1, fields=BASIC_FIELDS | {"callchain"})
    write_recording(tmp_path / "perf.data", mapping(trips / "trips"), *runs, events=(event,))
    expected = {"all": 5, "all;main": 4, "all;main;work": 4, "all;main;work;third": 3}
    expected |= {"all;[cut]": 1, "all;[cut];odd": 1}
    path, _ = export(tmp_path)
    assert flame_weights(path)[1] == expected
    page.open(path, "flames")
    assert "[cut]" in page.texts(".frame") and "20.0% lie under [cut]" in page.visible(".tools")[0]


HOSTILE = "</script><img src=x onerror=document.title=1><!--{{7*7}}&amp;'\\"


def test_names_stay_text(page, trips, tmp_path):
    source = (trips / "trips.c").read_text().replace("/* third */", f"/* {HOSTILE} */")
    program = compile_program(tmp_path, source, "-O1", "-g", name="<img src=x>")
    program = program.rename(tmp_path / "<b id=x>&'\"\x1b[2J")
    run(tool("objcopy"), "--redefine-sym", f"work={HOSTILE.replace('=', ':')}", program)
    brstack("trace", "-o", "perf.data", "--", program, "1200", HOSTILE, "\udcff", cwd=tmp_path)
    path, _ = export(tmp_path, "--functions", "3")
    places = {"functions": "td a", "flames": ".frame", "branches": "td a", "code": ".whole"}
    for view, place in places.items():
        page.open(path, view)
        texts = page.each(place, "e.title + e.textContent")
        assert any(HOSTILE.replace("=", ":") in text for text in texts)
        assert not page.all("img, #x") and "<b id=x>" in page.driver.title
    assert any(HOSTILE in text for text in page.texts(".source td"))
    assert b"\x1b" not in path.read_bytes()


def test_the_policy_blocks_other_scripts_and_all_loading(page, traced, tmp_path):
    added = '<script>document.title = "ran"</script><img src="picture.png"></body>'
    (tmp_path / "changed.html").write_text(traced.read_text().replace("</body>", added))
    page.open(tmp_path / "changed.html")
    blocked = [entry["message"] for entry in page.driver.get_log("browser")]
    assert page.driver.title != "ran" and len(blocked) == 2
    assert all("Content Security Policy" in message for message in blocked)


def test_a_binary_cannot_put_other_files_on_the_page(tmp_path):
    (work := tmp_path / "work").mkdir()
    for name in "outside.c", "work/notes.txt", "work/plain.c":
        (tmp_path / name).write_text(f"contents of {name}\n")
    (work / "link.c").symlink_to("../outside.c")
    (work / "disguised.c").symlink_to("notes.txt")
    os.mkfifo(work / "pipe.c")
    names = "../outside.c notes.txt plain.c link.c disguised.c pipe.c /dev/zero"
    lines = "".join(f'#line 1 "{work / name}"\nsink++;\n' for name in names.split())
    source = f"volatile int sink; int main() {{ while (sink < 900000) {{\n{lines}}} }}"
    record("-c", "101", "--", compile_program(work, source, "-g"), cwd=work)
    path, warnings = export(work, "--functions", "1")
    assert re.findall(r"contents of ([\w/.]+)", path.read_text()) == ["work/plain.c"]
    assert "outside the current folder" in warnings and "not the name of a source" in warnings
    assert "contents of outside.c" in export(work, "--source", tmp_path)[0].read_text()


def test_a_recording_whose_binaries_are_elsewhere(page, tmp_path):
    path, warnings = export(tmp_path, "-i", corpus() / "perf-data" / "perf.data.branch-4.14")
    page.open(path, "code")
    reason = page.texts("#context .note")[0].partition(": ")[2].removesuffix(".")
    assert "is missing; give it with --" in reason and reason in warnings
    for tab in "Functions", "Branches":
        page.click("nav a", tab)
        assert reason in page.visible(".note")[0] and "Mispredicts" in page.visible("th")
    page.click("nav a", "Flame graph")
    assert reason in page.visible(".note")[0] and "perf's text" not in path.read_text()


def test_a_recording_with_no_samples(page, tmp_path):
    write_recording(tmp_path / "perf.data")
    page.open(export(tmp_path)[0])
    for tab in "Functions", "Branches", "Code":
        page.click("nav a", tab)
        assert page.visible(".missing h2") == ["No samples"] and not page.visible("table")
        assert "brstack trace -- COMMAND" in page.visible(".missing dt")


def test_missing_source_is_explained_beside_the_listing(page, trips, tmp_path):
    page.open(export(tmp_path, "-i", trips / "perf.data", "--functions", "1")[0], "code")
    (note,) = page.visible(".note")
    assert note.startswith(f"No source for {trips / 'trips.c'}") and "--source" in note


def test_a_hardware_recording_with_its_binary(page, loop, tmp_path):
    """As Intel's, it has predictions and cycles, and no types."""
    good, bad = PREDICTED | 4 << CYCLES_SHIFT, MISPREDICTED | 22 << CYCLES_SHIFT
    turns = [("back", "top", flags) for flags in (good, good, good, bad)]
    loop([*turns, ("leave", "_start", good)])
    page.open(export(tmp_path)[0])
    (main,) = [row for row in page.rows("#function-table") if row["Function"] == "main"]
    assert (main["Branches"], main["Mispredicts"], main["Cycles"]) == ("5", "1", "34")
    page.click("nav a", "Branches")
    back = page.rows("#branches-view")[0]
    assert [back[name] for name in ("Type", "Taken rate", "Mispredict rate")] == [
        "COND",
        "75.0%",
        "25.0%",
    ]
    page.click("#branches-view td.place a", "main+0x3")
    (back,) = [row for row in page.rows("#listing") if row["mispredicted"]]
    assert (back["taken"], back["mispredicted"], back["cycles"]) == ("75.0%", "25.0%", "10.0")
    assert "mispredicted: of the times that it was taken" in page.texts("#legend")[0]
    assert page.visible(".note")[0].startswith("No source lines: build program with -g")


def test_pipes_and_several_inputs(trips, traced, tmp_path):
    data = (trips / "perf.data").read_bytes()
    path, _ = export(tmp_path, "-i", "-", "--functions", "1", input=data, text=False)
    assert flame_weights(path) == flame_weights(traced)
    record("-c", "101", "--", trips / "trips", cwd=tmp_path)
    inputs = [trips / "perf.data", tmp_path / "perf.data"]
    assert api.export("html", inputs, path, functions=1, source_folders=trips).number == 1
    assert "No call stacks" in path.read_text() and "/* third */" in path.read_text()
