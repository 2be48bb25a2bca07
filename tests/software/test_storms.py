"""Signals that come faster than the recorder can pass them on."""

import pytest
from support.synthetic import compile_program
from support.tools import brstack

from brstack.engines.software.tracing.storms import SignalStorms

TIMER, TKILL = -2, -6
# While it is traced, each tick is due before the last one's handler returns, on any machine.
OUTRUNS = r"""
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>
static void tick(int number) {
    char status[4096] = "";
    int file = open("/proc/self/status", O_RDONLY);
    read(file, status, sizeof status - 1), close(file);
    if (strstr(status, "TracerPid:\t0")) return;
    sigset_t pending;
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 1}, 0);
    do sigpending(&pending); while (!sigismember(&pending, SIGALRM));
}
int main(void) { signal(SIGALRM, tick); raise(SIGALRM); puts("done"); }
"""


@pytest.mark.parametrize("mode", [("record", "-c", 10007), ("trace",), ("count",)], ids=str)
def test_a_process_that_a_timer_starves_is_let_go(mode, tmp_path):
    done = brstack(*mode, "--engine=software", "--", compile_program(tmp_path, OUTRUNS))
    assert done.stdout == "done\n"
    assert "runs unrecorded, because signals come faster" in done.stderr


@pytest.mark.parametrize(
    ("code", "signals", "is_starved"),
    [
        (TIMER, [(True, 100)] * 9 + [(False, 110)], True),
        (TIMER, [(True, 100), (False, 10_000)], False),
        (TKILL, [(True, 100)] * 9 + [(False, 110)], False),
    ],
    ids=["a little progress", "two timers at once", "its own signals"],
)
def test_only_time_lost_to_timers_counts(code, signals, is_starved):
    storms, now = SignalStorms(), 0
    for is_stalled, microseconds in signals * 2000:
        now += 1000 * microseconds
        storms.note(code, is_stalled, now)
    assert storms.is_starved == is_starved
