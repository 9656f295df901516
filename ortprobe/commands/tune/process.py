"""A process that runs one job, a shape at a time, and is ended before it takes more memory than it may."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import IO

import psutil

from ortprobe.commands.tune.jobs import Failure, Job, Loaded, Step
from ortprobe.system.linux import describe_exit

# A process touches new pages at a few GB a second, so it passes its limit by tens of MB at most.
_POLL = 0.01
# The child imports from where the parent does.
_START = """import sys
descriptor, parent, libraries, *sys.path[:] = sys.argv[1:]
import json
from ortprobe.api.search import preload_libstdcxx
preload_libstdcxx(*json.loads(libraries))
from ortprobe.commands.tune.child import main
main(int(descriptor), int(parent))"""


@dataclass
class Outcome:
    """What a child answered. With a `failure`, it was loading or running the shape after the last step."""

    loaded: Loaded | None = None
    steps: list[Step] = field(default_factory=list)
    failure: Failure | None = None


class Child:
    """Between turns it is stopped, because ORT's threads spin after a run and would slow the next child."""

    def __init__(self, job: Job, process: subprocess.Popen[bytes], channel: Connection, output: IO[bytes]):
        self.job = job
        self.outcome = Outcome()
        self.rss = 0
        self._process, self._channel, self._output = process, channel, output

    def take_turn(self, memory_limit: int, timeout: float) -> None:
        """Loads the model in the first turn, and runs the next shape in each of the others."""
        self._process.send_signal(signal.SIGCONT)
        try:
            self._channel.send(None if self.outcome.loaded else self.job)
            answer = self._wait(memory_limit, timeout)
        except (EOFError, ConnectionError):
            answer = self._death()
        if isinstance(answer, Failure):
            self.outcome.failure, self.rss = answer, 0
            self._process.kill()
            self._process.wait()
            return
        self._process.send_signal(signal.SIGSTOP)
        self.rss = answer.rss
        if isinstance(answer, Loaded):
            self.outcome.loaded = answer
        else:
            self.outcome.steps.append(answer)

    def _wait(self, memory_limit: int, timeout: float) -> Loaded | Step | Failure:
        deadline = time.monotonic() + timeout
        while not self._channel.poll(_POLL):
            with suppress(psutil.Error):  # it has just died, which the channel will show
                if psutil.Process(self._process.pid).memory_info().rss > memory_limit:
                    return Failure("memory", "")
            if time.monotonic() > deadline:
                return Failure("timeout", f"took more than {timeout:g} s")
        answer: Loaded | Step | Failure = self._channel.recv()
        if not isinstance(answer, Failure) and answer.peak > self.job.memory_limit:  # between two looks
            return Failure("memory", "")
        return answer

    def _death(self) -> Failure:
        returncode = self._process.wait()
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")
        if returncode == -signal.SIGKILL:
            return Failure("memory", "its process was killed, as happens when the machine runs out")
        if "std::bad_alloc" in output:
            return Failure("memory", "")
        last = "".join(f" (its last output: {line[:300]})" for line in output.strip().splitlines()[-1:])
        return Failure("crash", f"its process {describe_exit(returncode)}{last}")


@contextmanager
def start(job: Job) -> Iterator[Child]:
    libraries = json.dumps([[job.workload.library], job.workload.custom_ops], default=str)
    ours, theirs = Pipe()
    with ours, theirs, open(os.memfd_create("output"), "w+b") as output:
        process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), libraries, *sys.path],
            env=os.environ | job.setting.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is ortprobe's to handle
        )
        try:
            theirs.close()
            yield Child(job, process, ours, output)
        finally:
            process.kill()
            process.wait()
