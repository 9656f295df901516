"""Runs one job in a new process, and stops it before it takes more memory than it may."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe

import psutil

from ortprobe.runner.linux import describe_exit
from ortprobe.runner.tune.jobs import Failure, Job, Loaded, Step

# A process touches new pages at a few GB a second, so it passes its limit by tens of MB at most.
_POLL = 0.01
# The child imports from where the parent does, and not from the current directory.
_START = """import sys
descriptor, parent, *sys.path[:] = sys.argv[1:]
from ortprobe.runner.tune.child import main
main(int(descriptor), int(parent))"""


@dataclass
class Outcome:
    """What a child answered. With a `failure`, it was loading or running the shape after the last step."""

    loaded: Loaded | None = None
    steps: list[Step] = field(default_factory=list)
    failure: Failure | None = None


def run_job(job: Job, timeout: float, on_step: Callable[[], None] = lambda: None) -> Outcome:
    """`timeout` is for loading, and for each shape."""
    ours, theirs = Pipe()
    with ours, theirs, tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *sys.path],
            env=os.environ | job.setting.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is ortprobe's to handle
        )
        outcome = Outcome()
        try:
            theirs.close()
            ours.send(job)
            _follow(job, psutil.Process(child.pid), ours, timeout, outcome, on_step)
        except (EOFError, ConnectionError):
            child.wait()
            output.seek(0)
            outcome.failure = _death(child.returncode, output.read().decode(errors="replace"))
        finally:
            child.kill()
            child.wait()
    return outcome


def _follow(
    job: Job,
    child: psutil.Process,
    channel: Connection,
    timeout: float,
    outcome: Outcome,
    on_step: Callable[[], None],
) -> None:
    deadline = time.monotonic() + timeout
    while not outcome.failure and (not outcome.loaded or len(outcome.steps) < len(job.shapes)):
        if not channel.poll(_POLL):
            with suppress(psutil.Error):  # it has just died, which the channel will show
                if child.memory_info().rss > job.memory_limit:
                    outcome.failure = Failure("memory", "")
                elif time.monotonic() > deadline:
                    outcome.failure = Failure("timeout", f"took more than {timeout:g} s")
            continue
        answer = channel.recv()
        deadline = time.monotonic() + timeout
        if isinstance(answer, Failure):
            outcome.failure = answer
        elif (answer.rss if isinstance(answer, Loaded) else answer.peak) > job.memory_limit:
            outcome.failure = Failure("memory", "")  # between two looks
        elif isinstance(answer, Loaded):
            outcome.loaded = answer
        else:
            outcome.steps.append(answer)
            on_step()


def _death(returncode: int, output: str) -> Failure:
    if returncode == -signal.SIGKILL:
        return Failure("memory", "its process was killed, as happens when the machine runs out")
    if "std::bad_alloc" in output:
        return Failure("memory", "")
    last = "".join(f" (its last output: {line[:300]})" for line in output.strip().splitlines()[-1:])
    return Failure("crash", f"its process {describe_exit(returncode)}{last}")
