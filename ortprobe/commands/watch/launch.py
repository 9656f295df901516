"""Runs an unmodified program with the tracer preloaded, and gathers its processes' results."""

from __future__ import annotations

import dataclasses
import errno
import os
import resource
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from ortprobe.commands.watch.fork_brake import ForkBrake
from ortprobe.commands.watch.process_table import ProcessTable
from ortprobe.commands.watch.reporter import Interim, Reporter
from ortprobe.commands.watch.signals import Signals
from ortprobe.commands.watch.supervisor import Supervisor
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger import preload_environment
from ortprobe.ledger.requests import Requests
from ortprobe.ledger.vendor_pairs import PairSightings
from ortprobe.measure.other_process import STOP_SIGNALS
from ortprobe.report.data import Result
from ortprobe.system import executables, linux
from ortprobe.system.executables import Executable
from ortprobe.system.temporary import workspace

# A service takes its sockets and its watchdog only if these hold its own id.
_SYSTEMD_IDS = ("LISTEN_PID", "WATCHDOG_PID")
# What judging imports, in steps short enough for the processes to be sampled in between.
_JUDGING = ("ortprobe.measure.scope", "ortprobe.measure.other_process", "ortprobe.system.symbols")


@dataclass(frozen=True)
class Options:
    """`grace` is the seconds that a program gets to stop after Ctrl-C.

    `imports` are modules that the caller will need. They are imported while the program runs.
    """

    grace: float
    interval: float | None = None
    pairs: tuple[Pair, ...] = ()
    suppress: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()


def watch(
    command: Sequence[str], options: Options, signals: Signals, interim: Interim, sightings: PairSightings
) -> list[Result]:
    """One result for each process that used ONNX Runtime, and one for a command that failed without it."""
    executable = executables.find(command[0])
    with workspace() as folders, ExitStack() as stack:
        directory = folders.watch_directory()
        folders.share_lock(directory)
        requests = stack.enter_context(Requests(directory))
        signals.wake_on(requests.descriptors)
        environment = _given_environment()
        if not executable.foreign:
            environment = preload_environment(directory, options.pairs, environment, options.suppress)
        processes = ProcessTable(directory, sightings, stack.enter_context(closing(ForkBrake(directory))))
        linux.adopt_orphans()
        try:
            program = _spawn(command, executable, environment, signals)
            if program is None:
                return [Result(shlex.join(command), error=executable.obstacle)]
            # Each live ledger costs a descriptor. The program has already inherited the usual limit.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            processes.command = program.pid
            supervisor = Supervisor(program, processes, signals, folders, options.grace)
            ahead = [*_JUDGING, *options.imports]
            returncode = supervisor.run(Reporter(processes, requests, interim, options.interval, ahead))
        finally:
            linux.adopt_orphans(False)
        results = processes.finish()

    results = _account_for_command(results, command, executable, program.pid, returncode, processes.seen > 0)
    return [
        dataclasses.replace(result, notes=[*result.notes, supervisor.killed[result.pid]])
        if result.pid in supervisor.killed
        else result
        for result in results
    ]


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


def _hand_over(environment: dict[str, str], names: list[str]) -> None:
    """Makes `environment` this process's own, with its id in `names`. Only the child knows that id."""
    os.environ.clear()
    os.environ.update(environment | dict.fromkeys(names, str(os.getpid())))
    os.environ.pop("LISTEN_PIDFDID", None)  # it names ortprobe, and is checked only if it is set


def _spawn(
    command: Sequence[str], executable: Executable, environment: dict[str, str], signals: Signals
) -> subprocess.Popen[bytes] | None:
    """None if this machine cannot run such a program at all."""
    parent = os.getpid()
    meant_for_us = [name for name in _SYSTEMD_IDS if environment.get(name) == str(parent)]

    def prepare() -> None:
        linux.die_with(parent)  # a SIGKILL cannot be passed on in any other way
        signals.restore()
        if meant_for_us:
            _hand_over(environment, meant_for_us)

    def start(path: str, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            arguments,
            executable=path,
            env=None if meant_for_us else environment,
            close_fds=False,
            preexec_fn=prepare,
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
    only_launched = bool(results) and not executable.holds_runtime
    if only_launched and (returncode == 0 or -returncode in STOP_SIGNALS):
        if executable.obstacle is None:
            return results
        note = f"only the command's children were watched: {executable.obstacle}"
        return [dataclasses.replace(result, notes=[*result.notes, note]) for result in results]
    if only_launched:
        error = f"the command {ended}"
    elif executable.obstacle is not None:
        error = executable.obstacle
    else:
        error = "the program never used ONNX Runtime" + (", although it loaded it" if loaded else "")
        error += f"; it {ended}" if returncode else ""
    exit_code, number = (returncode, None) if returncode >= 0 else (None, -returncode)
    return [Result(shlex.join(command), error=error, exit_code=exit_code, signal=number, pid=pid), *results]
