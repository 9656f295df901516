"""Runs an unmodified program with the tracer preloaded, and stands in for it until it ends."""

from __future__ import annotations

import dataclasses
import errno
import math
import os
import resource
import secrets
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ortprobe.contract.types import Pair
from ortprobe.model.errors import UsageError
from ortprobe.model.report import Result
from ortprobe.runner import executables, linux
from ortprobe.runner.census import Census
from ortprobe.runner.executables import Executable
from ortprobe.runner.signals import Received, Signals
from ortprobe.runner.workspace import Workspace, workspace
from ortprobe.tracer import preload_environment

# Short programs get a timeline too, and a server is sampled at a cost that does not show.
_FASTEST_SAMPLE, _SLOWEST_SAMPLE = 0.01, 0.25
# Workers usually follow their parent within this time. What stays longer is taken for a daemon.
_LINGER_SECONDS = 2.0
# Wrappers such as npm pass on a Ctrl-C that ortprobe got as well. No person presses twice so fast.
_SAME_INTERRUPT_SECONDS = 0.15


@dataclass(frozen=True)
class Options:
    """`grace` is the seconds that a program gets to stop after Ctrl-C."""

    grace: float
    interval: float | None = None
    pairs: tuple[Pair, ...] = ()


def watch(
    command: Sequence[str], options: Options, signals: Signals, interim: Callable[[list[Result]], None]
) -> list[Result]:
    """One result for each process that used ONNX Runtime, and one for a command that failed without it."""
    executable = executables.find(command[0])
    with workspace() as place:
        directory = _ledger_directory(place)
        environment = _given_environment()
        if not executable.foreign:
            environment = preload_environment(directory, options.pairs, environment)
        census = Census(directory)
        linux.adopt_orphans()
        try:
            program = _spawn(command, executable, environment, signals)
            if program is None:
                return [Result(shlex.join(command), error=executable.obstacle)]
            # Each live ledger costs a descriptor. The program has already inherited the usual limit.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            vigil = _Vigil(program, census, signals, place, options)
            returncode = vigil.keep(interim)
        finally:
            linux.adopt_orphans(False)
        results = census.finish()

    results = _account_for_command(results, command, executable, program.pid, returncode, census.seen > 0)
    return [
        dataclasses.replace(result, notes=[*result.notes, vigil.killed[result.pid]])
        if result.pid in vigil.killed
        else result
        for result in results
    ]


def _ledger_directory(place: Workspace) -> Path:
    if os.geteuid() != 0:
        return place.ledgers
    # Workers that give up root must still reach it. Nobody else can learn its name.
    directory = place.ledgers / secrets.token_hex(8)
    directory.mkdir()
    directory.chmod(0o1733)
    place.ledgers.chmod(0o711)
    return directory


def _given_environment() -> dict[str, str]:
    """Ours, less what this process has set for its own use. Python sets LC_CTYPE in the C locale."""
    environment = dict(os.environ)
    with suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        given = dict(entry.partition("=")[::2] for entry in entries)
        for name in ("LC_CTYPE", "OPENBLAS_NUM_THREADS"):
            environment.pop(name, None)
            if name in given:
                environment[name] = given[name]
    return environment


def _spawn(
    command: Sequence[str], executable: Executable, environment: dict[str, str], signals: Signals
) -> subprocess.Popen[bytes] | None:
    """None if this machine cannot run such a program at all."""
    parent = os.getpid()

    def prepare() -> None:
        linux.die_with(parent)  # a SIGKILL cannot be passed on in any other way
        signals.restore()

    def start(path: str, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            arguments, executable=path, env=environment, close_fds=False, preexec_fn=prepare
        )

    try:
        try:
            return start(executable.path, command)
        except OSError as error:
            if error.errno != errno.ENOEXEC or not executables.is_text(executable.path):
                raise
            return start("/bin/sh", ["sh", executable.path, *command[1:]])  # as shells and execvp do
    except OSError as error:
        if executable.foreign:
            return None
        cause = "its loader does not exist" if error.errno == errno.ENOENT else error.strerror
        raise UsageError(
            f"cannot run {command[0]}: {cause}", "check that the program runs without ortprobe"
        ) from None


class _Vigil:
    """Passes signals on, reaps processes and keeps the census up to date, until the command has ended."""

    def __init__(
        self,
        program: subprocess.Popen[bytes],
        census: Census,
        signals: Signals,
        place: Workspace,
        options: Options,
    ) -> None:
        self._program = program
        self._census = census
        self._signals = signals
        self._place = place
        self._options = options
        self._interrupted: float | None = None
        self._kill_at = math.inf
        self._kill_reason = f"it was still running {options.grace:g} s after Ctrl-C"
        self.killed: dict[int | None, str] = {}

    def keep(self, interim: Callable[[list[Result]], None]) -> int:
        began = time.monotonic()
        interval = self._options.interval or math.inf
        next_interim = began + interval
        leave_at = math.inf
        while True:
            self._census.update(self._reap())
            now = time.monotonic()
            if self._program.returncode is not None:
                leave_at = min(leave_at, now + _LINGER_SECONDS)
                stopping = self._kill_at < math.inf and self._foreground()
                if not stopping and (now >= leave_at or not self._descendants()):
                    self._census.update(self._reap())
                    return self._program.returncode
            if now >= self._kill_at:
                self._kill()
            if now >= next_interim:
                with suppress(OSError):  # a closed standard error is no reason to end the program
                    interim(self._census.running())
                next_interim = time.monotonic() + interval
            pause = min(max((now - began) / 50, _FASTEST_SAMPLE), _SLOWEST_SAMPLE)
            received = self._signals.wait(min(pause, next_interim - now, self._kill_at - now))
            if received is not None:
                self._relay(received)

    def _reap(self) -> dict[int, int]:
        returncodes = {}
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                returncodes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        if self._program.returncode is None:
            self._program.returncode = returncodes.get(self._program.pid)
        return returncodes

    def _descendants(self) -> list[psutil.Process]:
        helpers = (self._place.janitor, self._signals.witness)
        return [
            process for process in psutil.Process().children(recursive=True) if process.pid not in helpers
        ]

    def _foreground(self) -> list[psutil.Process]:
        """Whom a terminal's Ctrl-C would stop: the command and its descendants, but no daemon of theirs."""
        groups = {os.getpgrp()}
        if self._program.returncode is None:
            groups.add(os.getpgid(self._program.pid))
        return [process for process in self._descendants() if _group(process.pid) in groups]

    def _relay(self, received: Received) -> None:
        if received.number == signal.SIGINT and not (received.shared and self._signals.ignores_interrupts):
            self._interrupt(received.shared)
        elif self._program.returncode is None:
            delivered = received.shared and _group(self._program.pid) == os.getpgrp()
            # What the program sends to its parent, such as "I am ready", is not meant for itself.
            if not delivered and received.sender != self._program.pid:
                with suppress(OSError):
                    os.kill(self._program.pid, received.number)

    def _interrupt(self, shared: bool) -> None:
        now = time.monotonic()
        if self._interrupted is None:
            self._interrupted, self._kill_at = now, now + self._options.grace
            for process in self._foreground():
                if not (shared and _group(process.pid) == os.getpgrp()):
                    with suppress(psutil.Error):
                        process.send_signal(signal.SIGINT)
        elif now - self._interrupted > _SAME_INTERRUPT_SECONDS:
            self._kill_at, self._kill_reason = now, "Ctrl-C came a second time"

    def _kill(self) -> None:
        self._kill_at = math.inf
        for process in self._foreground():
            with suppress(psutil.Error):
                process.kill()
                self.killed[process.pid] = f"ortprobe killed it: {self._kill_reason}"


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _account_for_command(
    results: list[Result],
    command: Sequence[str],
    executable: Executable,
    pid: int,
    returncode: int,
    loaded: bool,
) -> list[Result]:
    """The command's own process may have no result, as a shell has none. Its failure must still show."""
    if any(result.pid == pid and (result.exit_code, result.signal) != (None, None) for result in results):
        return results
    ended = linux.describe_exit(returncode)
    if results and returncode == 0:
        if executable.obstacle is None:
            return results
        note = f"only the command's children were watched: {executable.obstacle}"
        return [dataclasses.replace(result, notes=[*result.notes, note]) for result in results]
    if results:
        error = f"the command {ended}"
    elif executable.obstacle is not None:
        error = executable.obstacle
    else:
        error = "the program never used ONNX Runtime" + (", although it loaded it" if loaded else "")
        error += f"; it {ended}" if returncode else ""
    exit_code, number = (returncode, None) if returncode >= 0 else (None, -returncode)
    return [Result(shlex.join(command), error=error, exit_code=exit_code, signal=number, pid=pid), *results]
