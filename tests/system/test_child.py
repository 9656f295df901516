"""Children under limits: their answers, their endings, and hangs told from slow work."""

import os
import signal
from functools import partial

import pytest

from ortprobe.system.child import Limits
from ortprobe.system.fork_server import ForkServer

PRELUDE = """
import os, signal, threading, time
from ortprobe.errors import UnsupportedError
from ortprobe.system.child import change_limits, limit_allocations, receive, tell
"""
AMPLE = Limits(300)


@pytest.fixture(scope="module")
def server():
    with ForkServer(os.getpid) as started:
        yield started


def job(code):
    return partial(exec, PRELUDE + code, {})


@pytest.mark.parametrize("start", ["start", "start_fresh"])
def test_a_result_larger_than_the_socket_holds(server, start):
    child = getattr(server, start)(partial(bytes.upper, b"x" * 3_000_000)).wait(AMPLE)
    assert (child.returncode, child.has_answered, child.result) == (0, True, b"X" * 3_000_000)


def test_a_usage_error_is_the_answer(server):
    child = server.start(job("raise UnsupportedError('problem', 'remedy')")).wait(AMPLE)
    assert (child.returncode, child.has_answered, str(child.refusal)) == (0, True, "problem\n  remedy")


def test_messages_and_output_survive_a_crash(server):
    child = server.start(job("tell(1); tell([2]); print('so far'); os.abort()")).wait(AMPLE)
    assert (child.messages, child.has_answered, child.exceeded) == ([1, [2]], False, None)
    assert child.ending + child.last_words == "was killed by SIGABRT (its last output: so far)"


def test_a_conversation(server):
    child = server.start(job("while True: tell(2 * receive())"))
    for number in (1, 2):
        child.send(number)
        assert child.next_message(AMPLE) == 2 * number
    child.kill()
    assert child.next_message(AMPLE) is None


def test_a_command_and_one_that_is_missing(server):
    child = server.start_command(["sh", "-c", 'echo "$WORD"; exit 7'], {"WORD": "said"}).wait(AMPLE)
    assert (child.returncode, child.output) == (7, "said")
    assert "cannot run /missing" in server.start_command(["/missing"]).wait(AMPLE).output


@pytest.mark.parametrize(
    ("code", "limits", "exceeded", "number"),
    [
        ("while True: print('x' * 1000)", Limits(0.2), "seconds", signal.SIGKILL),
        ("change_limits(seconds=0.1); time.sleep(600)", AMPLE, "seconds", signal.SIGKILL),
        ("held = b'x' * 100_000_000; time.sleep(600)", Limits(300, 90_000_000), "memory", signal.SIGKILL),
        ("change_limits(asleep=0.5); threading.Event().wait()", AMPLE, "asleep", signal.SIGABRT),
        ("change_limits(asleep=0.2, busy=0.5)\nwhile True: pass", AMPLE, "busy", signal.SIGABRT),
    ],
)
def test_each_limit_ends_it(server, code, limits, exceeded, number):
    child = server.start(job(code)).wait(limits)
    assert (child.exceeded, child.returncode) == (exceeded, -number)


@pytest.mark.slow
def test_waiting_that_moves_on_is_no_hang(server):
    code = "change_limits(asleep=1)\nfor _ in range(40): time.sleep(0.05); tell(None)"
    assert server.start(job(code)).wait(AMPLE).returncode == 0


def test_a_hopeless_allocation_fails(server):
    child = server.start(job("limit_allocations(10**8); bytearray(10**7); tell('small'); bytearray(10**9)"))
    assert (child.wait(AMPLE).messages, child.output.splitlines()[-1]) == (["small"], "MemoryError")
