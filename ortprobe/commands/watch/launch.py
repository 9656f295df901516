"""Runs an unmodified program with the tracer preloaded, and gathers its processes' results."""

from __future__ import annotations

import errno
import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from ortprobe.commands.watch.descendants import Descendants
from ortprobe.commands.watch.first_use import wait_for_use
from ortprobe.commands.watch.live_outputs import LiveOutputs
from ortprobe.commands.watch.signals import Signals
from ortprobe.commands.watch.supervisor import Supervisor
from ortprobe.commands.watch.watcher_process import SupervisorLink, Watched, WatcherProcess
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger.applying import apply_settings, read_applied
from ortprobe.ledger.bell import Bell
from ortprobe.ledger.folder import given_environment, ledger_files, pid_of, preload_environment
from ortprobe.ledger.requests import Requests
from ortprobe.report.changes import Change, applied_text
from ortprobe.report.command_line import process_result
from ortprobe.report.data import Result
from ortprobe.system import executables, linux
from ortprobe.system.executables import Executable
from ortprobe.system.imports import importing
from ortprobe.system.out_of_memory import MemoryGroup
from ortprobe.system.temporary import workspace

# A service takes its sockets and its watchdog only if these hold its own id.
_SYSTEMD_IDS = ("LISTEN_PID", "WATCHDOG_PID")


def watch(
    command: Sequence[str],
    pairs: tuple[Pair, ...],
    grace: float,
    signals: Signals,
    outputs: LiveOutputs,
    *,
    settings: Sequence[Change] = (),
    lazily: bool = False,
) -> Watched:
    """Runs the command to its end. `grace` is the seconds that it gets to stop after Ctrl-C.

    There is one result for each process that used ONNX Runtime, and one for a command that failed without it.
    `lazily`: start it without waiting for the judge. Its timeline then lacks the first moments.
    """
    executable = executables.find(command[0])
    with workspace() as folders, ExitStack() as stack:
        directory = folders.watch_directory()
        folders.share_lock(directory)
        requests = stack.enter_context(Requests(directory))
        bell = stack.enter_context(closing(Bell(directory)))
        environment = apply_settings(directory, settings, given_environment())
        # Here, because the watcher is the first to be killed, and its successor must know the earlier count.
        group = MemoryGroup.of_this_process()
        stack.enter_context(outputs.ready_for_kill(directory, group.limit))
        if not executable.foreign:
            environment = preload_environment(directory, pairs, environment)

        def work(supervisor: SupervisorLink) -> Watched:
            descendants = Descendants(supervisor.pid)
            if lazily and not wait_for_use(supervisor, directory, bell, requests, descendants):
                return Watched([], has_loaded_runtime=bool(ledger_files(directory)))
            with importing():
                from ortprobe.commands.watch.watcher import watch_until_over

            return watch_until_over(supervisor, directory, bell, requests, outputs, pairs, descendants, group)

        def leave_nothing_waiting() -> None:
            """Frees what would wait for a watcher. Unless memory ran out, it may have failed on a ledger."""
            folders.end_keepers()
            for path in [] if group.has_killed() else ledger_files(directory):
                if linux.has_ended(pid_of(path)):
                    path.unlink(missing_ok=True)

        watcher = stack.enter_context(WatcherProcess(work, bell, leave_nothing_waiting))
        linux.adopt_orphans()
        stack.callback(linux.adopt_orphans, False)
        program = _spawn(command, executable, environment, signals)
        if program is None:
            return Watched([replace(process_result(command, None), error=executable.obstacle)])
        watched = Supervisor(program, watcher, signals, [folders.cleaner], grace).run()
        applied = read_applied(directory, settings)
    versions = {runtime.version for result in watched.results for runtime in result.runtimes}
    return replace(
        watched,
        notes=[*(applied_text(each, versions) for each in applied), *watched.notes],
        results=_account_for_command(watched, command, executable, program.pid, program.returncode),
        returncode=program.returncode,
        is_unused=not (watched.results or watched.error or executable.obstacle),
    )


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
    watched: Watched, command: Sequence[str], executable: Executable, pid: int, returncode: int
) -> list[Result]:
    """The command's own process may have no result, as a shell has none. Its failure must still show."""
    results = watched.results
    if any(result.pid == pid and (result.exit_code, result.signal) != (None, None) for result in results):
        return results
    ended = linux.describe_exit(returncode)
    only_launched = bool(results) and not executable.holds_runtime
    if only_launched and (returncode == 0 or linux.is_stop(returncode)):
        if executable.obstacle is None:
            return results
        note = f"only the command's children were watched: {executable.obstacle}"
        return [replace(result, notes=[*result.notes, note]) for result in results]
    if only_launched or watched.error:
        error = f"the command {ended}"
    elif executable.obstacle is not None:
        error = executable.obstacle
    else:
        error = "the program never used ONNX Runtime" + (
            ", although it loaded it" if watched.has_loaded_runtime else ""
        )
        error += f"; it {ended}" if returncode else ""
    exit_code, number = (returncode, None) if returncode >= 0 else (None, -returncode)
    return [replace(process_result(command, pid), error=error, exit_code=exit_code, signal=number), *results]
