"""The steps that a reader takes through the page, by mouse and by keyboard."""

import shutil
from pathlib import Path

import pytest
from selenium.webdriver import Keys
from support.browser import export
from support.synthetic import addresses
from support.tools import brstack, needs_x86_64, run, tool

import brstack as api

pytestmark = needs_x86_64

FLOATS, DOUBLES = "table<…float…>::insert", "table<…double…>::insert"


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """The page of a trace of shapes.cpp. Its five hottest functions have code."""
    folder = tmp_path_factory.mktemp("shapes")
    shutil.copy(Path(__file__).with_name("shapes.cpp"), folder)
    run(tool("g++"), "-O1", "-g", "-static", "shapes.cpp", "-o", "shapes", cwd=folder)
    brstack("trace", "--engine=software", "-o", "perf.data", "--", "./shapes", cwd=folder, env={})
    return export(folder, "--functions", "5")[0]


@pytest.fixture
def drive(page, shapes):
    """The page, at the code of the function `drive`."""
    page.open(shapes, f"code/shapes/drive@{addresses(shapes.parent / 'shapes')['_Z5drivei']:x}")
    return page


def function(page):
    return page.texts("#chosen option:checked")[0]


def block(page):
    return page.texts(".node.chosen text")


def cursor(page):
    return page.texts("#listing .cursor .text")[0]


def test_calls_and_targets_lead_to_the_callee_which_lists_its_callers(drive):
    drive.click("#listing a", "parse(double)")
    assert function(drive) == "parse(double)"
    (caller,) = drive.texts(".calls span")
    assert caller.startswith("drive+0x") and caller.endswith("\N{MULTIPLICATION SIGN}1,000")
    drive.click(".calls a", caller.split()[0])
    assert cursor(drive).startswith("call") and cursor(drive).endswith("<parse(double)>")
    drive.click(".node a text", "call parse(int)")
    assert function(drive) == "parse(int)"
    drive.back()
    drive.click("#listing .target a", "handle<1>")
    assert function(drive) == "handle<1>"


def test_show_its_code_opens_that_overload(page, shapes):
    for name, comment in ("parse(double)", "// fractional"), ("parse(int)", "// whole"):
        page.open(shapes, "flames")
        page.click(".frame", name)
        page.click("#flame-focus a", "Show its code")
        assert function(page) == name and any(comment in t for t in page.texts(".source .text"))


def test_an_address_names_the_same_block_in_another_recording(page, shapes, tmp_path):
    page.open(shapes)
    page.click("#function-table a", "parse(double)")
    page.click(".node text", "return")
    chosen = block(page)[0].split()[0]
    page.click("nav a", "Branches")
    page.click("nav a", "Code")
    copied = page.view
    api.record([shapes.parent / "shapes", "more"], tmp_path / "perf.data", period=101)
    other = export(tmp_path, "--functions", "2")[0]
    page.open(other)
    assert page.texts("td.function")[0] == "parse(double)"
    page.open(other, copied)
    assert function(page) == "parse(double)" and block(page)[0].split()[0] == chosen
    page.open(other, "code/shapes/parse@1/2")
    assert "another build" in page.visible(".note")[0] and not page.visible("#listing")


def test_back_returns_to_the_earlier_function_and_block(page, shapes):
    page.open(shapes)
    page.click("nav a", "Code")
    page.click(".node text", "return")
    assert function(page) == "parse(int)"
    page.click("#chosen option", "drive")
    assert "call parse(int)" in page.texts(".node text")
    page.back()
    assert function(page) == "parse(int)" and "return" in block(page)
    page.back()
    assert page.visible("td.function")


def test_branches_have_a_row_for_each_site_with_its_rate(page, shapes):
    page.open(shapes, "branches")
    page.all("#branches-view input")[0].send_keys("drive")
    page.click("#branches-view option", "COND")
    page.click("#branches-view th button", "Taken rate")
    rows = page.rows("#branches-view")
    assert {row["Type"] for row in rows} == {"COND"}
    assert [row["Taken rate"] for row in rows][-3:] == ["87.5%", "50.0%", "0.1%"]
    assert [row["Rarer way"] for row in rows][-3:] == ["1,000", "500", "1"]
    page.click("#branches-view option", "IND_CALL")
    assert [row["Taken"] for row in page.rows("#branches-view")] == ["8,000"]
    page.click("#branches-view td button", "7 more")
    assert sorted(page.texts(".targets div")) == [f"12.5% handle<{n}>" for n in range(8)]


def test_a_listings_other_targets_unfold(drive):
    drive.click("#listing .text", "  → 3 more")
    assert {f"handle<{n}>" for n in range(8)} <= set(drive.texts("#listing .target a"))


def test_a_function_without_code_says_how_to_get_it(page, shapes):
    page.open(shapes)
    page.all("#function-table input")[0].send_keys("rarely")
    page.click("#function-table a", "rarely")
    assert "only the 5 hottest functions" in page.visible(".note")[0]
    assert [name.partition("+")[0] for name in page.texts(".calls a")] == ["main", "tiny"]
    command = page.texts(".note code")[-1].split()
    assert brstack(*command[1:], cwd=shapes.parent).stdout.startswith("# rarely in")


def test_a_node_that_never_ran_unfolds_its_lines(drive):
    assert not any("// never" in text for text in drive.texts("#listing .text"))
    (cold,) = drive.all(".node.cold")[-1:]
    cold.click()
    assert any("// never" in text for text in drive.texts("#listing .text"))
    assert len(drive.all("#listing .code.chosen")) >= 8 and drive.in_view(".cursor") == [True]


def test_loops_are_marked_and_the_hottest_block_is_chosen(drive):
    assert "call handle" in block(drive)[-1]
    assert drive.in_view(".cursor, .node.chosen") == [True, True]
    loops = sorted(text for text in drive.texts(".node text") if text.startswith("loop"))
    assert loops == ["loop: 1,000.0 trips", "loop: 8.0 trips"]
    assert sorted(drive.texts(".edge.back title")) == ["7,000", "999"]
    assert drive.texts(".node.chosen > title")[0].endswith("loop depth 2")


def test_the_flame_graphs_search_steps_through_small_frames_while_zoomed(page, shapes):
    page.open(shapes, "flames")
    page.click(".frame", "drive")
    page.all("#flame-search")[0].send_keys("tiny")
    callers = set()
    for number in 1, 2, 1:
        assert (
            page.texts("#flame-matches")[0]
            == f"{number} of 2 matches, with <0.01% of all instructions"
        )
        assert page.texts(".frame.chosen.found") == ["tiny"]
        assert page.in_view(".frame.chosen") == [True]
        callers |= set(page.texts(".frame"))
        page.press(Keys.ENTER)
    assert {"rarely", "drive"} <= callers


def test_the_flame_graph_by_keyboard(page, shapes):
    page.open(shapes, "flames")
    page.tab_to("#flame-graph")
    page.press(Keys.DOWN * 6, Keys.RIGHT, Keys.LEFT, Keys.UP, Keys.ENTER)
    assert page.texts(".frame:not(.above)")[0] == page.texts(".frame.chosen")[0] == "drive"
    page.press(Keys.ESCAPE)
    assert not page.all(".frame.above")


def test_the_graph_and_the_listing_by_keyboard(drive):
    drive.tab_to("#graph")
    start = block(drive)
    drive.press(Keys.RIGHT, Keys.LEFT, Keys.UP, Keys.DOWN)
    assert block(drive) == start
    drive.press(Keys.DOWN, Keys.ENTER)
    assert function(drive) == "parse(int)"
    drive.tab_to("#listing")
    drive.press(Keys.END, Keys.UP)
    assert cursor(drive) == "ret"
    drive.press(Keys.DOWN)
    drive.press(Keys.ENTER)
    assert function(drive) == "drive" and drive.in_view(".cursor") == [True]


def test_long_names_differ_visibly_and_fit_their_panes(drive):
    assert {FLOATS, DOUBLES} <= set(drive.texts("#listing a")) & set(drive.texts("#chosen option"))
    for name in "drive", FLOATS:
        drive.click("#chosen option", name)
        assert drive.each("html, #listing", "e.scrollWidth - e.clientWidth") == [0, 0]
    assert len(drive.visible(".whole")[0]) > 300
    drive.click("nav a", "Flame graph")
    drive.all("#flame-search")[0].send_keys("insert")
    assert drive.texts(".frame.found") == [FLOATS, "…insert<…double…>"]
