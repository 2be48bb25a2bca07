"""The README's and the manual's examples run, and their links lead somewhere."""

import argparse
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.foreign import kernel
from support.tools import BRSTACK, missing, needs_x86_64, run, tool

from brstack.cli.main import COMMANDS, command_module

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its commands are the benchmarks, which take many minutes.
NOT_RUN = {"performance.md"}
# Debian's names for the tools that the manual calls by their plain names.
LINKS = {"clang": "clang-19", "llvm-profgen": "llvm-profgen-19", "lldb": "lldb-22"}
LINKS["perf2bolt"] = "/usr/lib/llvm-19/bin/perf2bolt"
# Not rustup's, which would look for its compilers in the test's empty home folder.
LINKS["rustc"] = "/usr/bin/rustc"
OTHER_TOOLS = ("aarch64-linux-gnu-gcc",)
ATTACHED = """touch started
timeout 100 sh -c 'until [ "$(find perf.data* -newer started)" ]; do sleep 0.1; done' 2>&- & PID=$!
"""


def blocks(page, language, untested=False):
    pattern = rf"(?m)^(<!-- untested: .+ -->\n)?```{language}\n((?s:.*?))^```$"
    found = re.findall(pattern, page.read_text())
    return [text for mark, text in found if untested or not mark]


def each_page(wanted=bool):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


def has_examples(page):
    return page.name not in NOT_RUN and (blocks(page, "sh") or blocks(page, "python"))


def shell(text, folder):
    # A line with $PID gets a process of the test's own, which ends once it has been recorded.
    text = re.sub(r"(?m)^(?=.*\$PID)", ATTACHED, text)
    assert not re.search(r"brstack (record|trace).* (-p \d|-a )", text)
    path = f"{folder}/links:{Path(BRSTACK).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "HOME": str(folder), "XDG_CACHE_HOME": str(folder)}
    run(tool("bash"), "-euxc", text, cwd=folder, env=env, timeout=180)


@pytest.fixture(scope="module")
def toured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tour")
    shutil.copy(ROOT / "docs/example.c", folder)
    shell(blocks(ROOT / "docs/tour.md", "sh")[0], folder)
    return folder


@needs_x86_64
@each_page(has_examples)
def test_the_examples_run(page, toured, tmp_path):
    text = "".join(blocks(page, "sh"))
    shutil.copytree(toured, tmp_path, dirs_exist_ok=True)
    (tmp_path / "links").mkdir()
    for name in (*LINKS, *OTHER_TOOLS):
        if re.search(rf"(?m)^(\S+=\S+ )?{name} ", text):
            (tmp_path / "links" / name).symlink_to(tool(LINKS.get(name, name)))
    if "brstack optimize" in text and not list(Path("/usr/bin").glob("llvm-bolt*")):
        missing("BOLT is not installed")
    if "vmlinuz" in text:
        (tmp_path / "vmlinuz").symlink_to(kernel("x86_64"))
    # Every command must succeed, wherever it stands in its line.
    shell("set -o pipefail\n" + text.replace(" && ", "\n"), tmp_path)
    run(sys.executable, "-c", "".join(blocks(page, "python")), cwd=tmp_path)


@each_page(lambda page: blocks(page, "sh", untested=True))
def test_every_command_has_those_options(page):
    text = "".join(blocks(page, "sh", untested=True)).replace("$PID", "1")
    text = re.sub(" #.*", "", text)
    for name, words in re.findall(rf"brstack ({'|'.join(COMMANDS)})\b([^|&>)\n]*)", text):
        command, parser = command_module(name), argparse.ArgumentParser()
        command.configure(parser)
        parser.parse_args(getattr(command, "rewrite", list)(shlex.split(words)))


@each_page()
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], name
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
