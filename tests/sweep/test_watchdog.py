"""A hang is told from slow work by what the threads do."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import threading, time
from ortprobe.commands.sweep.watchdog import Watchdog
with Watchdog(1, {busy}, print) as watchdog:
    {work}
"""


def watch(work, busy=None):
    program = PROGRAM.format(work=work, busy=busy)
    return subprocess.run([sys.executable, "-u", "-c", program], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("work", "busy", "said"),
    [("threading.Event().wait()", None, "every thread slept"), ("while True: pass", 0.3, "still computing")],
)
def test_a_hang_is_ended(work, busy, said):
    done = watch(work, busy)
    assert (done.returncode, said in done.stdout) == (-signal.SIGABRT, True)


def test_waiting_that_moves_on_is_no_hang():
    done = watch("for _ in range(40): time.sleep(0.05); watchdog.moved_on()")
    assert (done.returncode, done.stdout) == (0, "")
