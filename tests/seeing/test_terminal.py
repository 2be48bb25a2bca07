"""Help, completion, colour and progress."""

import argparse
import fcntl
import os
import pty
import re
import shlex
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pytest
from support.lifetime import wait_until
from support.tools import BRSTACK, brstack, needs_x86_64, run, tool

from brstack.cli.main import COMMANDS, command_module, main

PLAIN = {k: v for k, v in os.environ.items() if not k.endswith("_COLOR")} | {"TERM": "xterm"}
COLOUR = re.compile(r"\x1b\[\d+m")


def on_terminal(*command, streams=("stdout", "stderr"), feed=None, cwd=None, **variables):
    """What reaches the terminal. `feed` is given the command's standard input."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    files = {"stdout": subprocess.DEVNULL} | dict.fromkeys(streams, theirs)
    stdin = subprocess.PIPE if feed else subprocess.DEVNULL
    with subprocess.Popen(command, stdin=stdin, cwd=cwd, env=PLAIN | variables, **files) as process:
        os.close(theirs)
        if feed:
            with process.stdin:
                feed(process.stdin)
        shown = b""
        with open(ours, "rb", 0) as terminal, suppress(OSError):
            while piece := terminal.read(1 << 16):
                shown += piece
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()
    assert examples
    parser = argparse.ArgumentParser()
    command_module(name).configure(parser)
    for example in examples:
        parser.parse_args(shlex.split(re.search(rf"brstack {name}([^|>#]*)", example)[1]))


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("completion")
    for shell, name in ("bash", "bash"), ("zsh", "_brstack"), ("fish", "fish"):
        (folder / name).write_text(brstack("completion", shell).stdout)
    (folder / "recorded.data").touch()
    return folder


TYPED = {
    "brstack anno": "annotate",
    "brstack report --view mis": "mispredicts",
    "brstack export ht": "html",
    "brstack annotate --sourc": "--source",
    "brstack script -i recor": "recorded.data",
}


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_tab_completes(scripts, shell):
    start, setup = {
        "bash": (["--norc"], "source ./bash"),
        "zsh": (["-f"], "fpath=($PWD $fpath); autoload compinit; compinit -uD"),
    }[shell]
    keys = setup + '; brstack() { echo "<$*>"; }\n' + "".join(f"{t}\t\n" for t in TYPED) + "exit\n"
    command = tool("script"), "-qec", shlex.join([tool(shell), *start]), os.devnull
    shown = run(*command, input=keys, cwd=scripts, env=PLAIN | {"HOME": str(scripts)}).stdout
    assert re.findall(r"<(?:[\w-]+ )*([\w.-]+)>", shown) == list(TYPED.values())


def test_fish_completes(scripts):
    asked = "source ./fish" + "".join(f"; complete -C '{typed}'" for typed in TYPED)
    lines = run(tool("fish"), "-N", "-c", asked, cwd=scripts).stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == list(TYPED.values())


@needs_x86_64
@pytest.mark.parametrize("words", ["annotate", "report", "report -i absent"])
def test_colour_is_for_a_terminal_and_changes_nothing_else(trips, words):
    command = BRSTACK, *words.split(), *(("--limit", "9") if "report" in words else ())
    piped = run(*command, cwd=trips, env=PLAIN, check=False)
    plain, coloured = piped.stdout + piped.stderr, on_terminal(*command, cwd=trips)
    assert "\x1b[31m" in coloured and "\x1b" not in plain
    assert COLOUR.sub("", coloured).endswith(plain)
    assert not COLOUR.search(on_terminal(*command, cwd=trips, NO_COLOR="1"))


@needs_x86_64
def test_a_bar_appears_only_for_long_work_on_a_terminal(trips, tmp_path):
    text = brstack("script", "-F", "brstack", cwd=trips, text=False).stdout

    def slowly(pipe):
        for _ in range(6):
            pipe.write(text)
            pipe.flush()
            # The pauses must come after the command has started, however long that takes.
            wait_until(lambda: not any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))))
            time.sleep(0.2)

    shown = on_terminal(BRSTACK, "info", "-", feed=slowly)
    bars, _, result = shown.rpartition("\r")
    assert "reading standard input: " in bars and "MB" in bars
    assert not bars.rpartition("\r")[2].strip() and result.startswith("format")
    with open(tmp_path / "errors", "w") as errors:
        redirected = "sh", "-c", f'"$0" info - 2>{shlex.quote(errors.name)}', BRSTACK
        assert on_terminal(*redirected, feed=slowly) == result
    assert (tmp_path / "errors").read_text() == ""
    # With the clock stopped, all work is short.
    instant = "import time; time.monotonic = float; from brstack.cli.main import main; main()"
    imports = on_terminal(sys.executable, "-X", "importtime", "-c", instant, "info", cwd=trips)
    assert "brstack.util.progress" in imports and "tqdm" not in imports
