"""Runs tasks in parallel, each in a process of its own, through the launcher."""

from __future__ import annotations

import itertools
import json
import pickle
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.probes.runner import tasks
from ortprobe.probes.runner.fork_server import MESSAGE_BYTES, Exit, Start
from ortprobe.system import linux
from ortprobe.system.temporary import Workspace, workspace

Wrapper = Callable[[list[str], Path], tuple[list[str], dict[str, str]]]

# Imports this very copy of ortprobe, whatever the current directory holds, and leaves the rest of the path.
_BOOTSTRAP = """import sys
sys.path[:] = [sys.argv[1], *filter(None, sys.path)]
import ortprobe
del sys.path[0]
import json
from ortprobe.api.search import preload_libstdcxx
preload_libstdcxx(*json.loads(sys.argv.pop(2)))
"""
_LAUNCHER = (
    "from ortprobe.probes.runner.fork_server import main; main(*map(int, sys.argv[2:4]), *sys.argv[4:])"
)
# Under valgrind, collections that look through all the imported objects would take half of the time.
_CHILD = """import gc, pathlib
gc.disable()
from ortprobe.probes.runner.child import main
gc.freeze()
gc.enable()
main(pathlib.Path(sys.argv[2]))
"""


def _python(libraries: str, code: str, *arguments: object) -> list[str]:
    root = Path(__file__).parents[3]
    # -u keeps what a probe printed just before it crashed.
    return [sys.executable, "-u", "-c", _BOOTSTRAP + code, str(root), libraries, *map(str, arguments)]


@dataclass(frozen=True)
class Finished:
    """The task at `index` has ended. Its directory lasts until the next one is asked for."""

    index: int
    exit: Exit
    answer: tasks.Answer | None

    @property
    def output(self) -> str:
        text = self.exit.output.decode(errors="replace").strip("\n")
        cut = self.exit.written - len(self.exit.output)
        return f"[{cut:,} earlier bytes left out]\n{text}" if cut else text

    @property
    def no_room(self) -> UsageError | None:
        """Why the child could not write its answer."""
        _, found, reason = self.exit.output.decode(errors="replace").rpartition(tasks.UNSAVED)
        return UsageError(*reason.split("\n  ", 1)) if found and self.answer is None else None

    @property
    def last_words(self) -> str:
        """The last line of output, to append to a message about an unexplained ending."""
        lines = self.output.splitlines()
        return f" (its last output: {lines[-1][:300]})" if lines else ""


class Pool:
    def __init__(
        self, folders: Workspace, channel: socket.socket, launcher: subprocess.Popen[bytes], libraries: str
    ) -> None:
        self._libraries = libraries
        self._folders = folders
        self._channel = channel
        self._launcher = launcher
        self._names = map(str, itertools.count())

    def run(
        self,
        batch: Sequence[tasks.Task],
        *,
        jobs: int,
        timeout: float,
        wrap: Wrapper | None = None,
        on_start: Callable[[int], object] = lambda index: None,
    ) -> Iterator[Finished]:
        """Yield the tasks as they end. `wrap` puts each child under another program."""
        waiting = enumerate(batch)
        running: dict[Path, int] = {}

        def fill() -> None:
            for index, task in itertools.islice(waiting, jobs - len(running)):
                running[self._start(task, timeout, wrap)] = index
                on_start(index)

        fill()
        while running:
            ended = self._receive()
            index = running.pop(ended.directory)
            fill()  # first, so that the next child runs while the caller judges this one
            yield Finished(index, ended, tasks.load_answer(ended.directory))
            for directory in (ended.directory, self._folders.files / ended.directory.name):
                shutil.rmtree(directory, ignore_errors=True)

    def _start(self, task: tasks.Task, timeout: float, wrap: Wrapper | None) -> Path:
        name = next(self._names)
        directory, temporary = self._folders.ledgers / name, self._folders.files / name
        try:
            directory.mkdir()
            temporary.mkdir()
            self._folders.share_lock(directory)
            tasks.save(directory / tasks.TASK_FILE, task)
        except OSError as error:
            raise UsageError(
                f"cannot write to {directory.parent}: {error.strerror}", "set TMPDIR to a directory with room"
            ) from None
        command, environment = (
            wrap(_python(self._libraries, _CHILD, directory), directory) if wrap else (None, {})
        )
        start = Start(directory, {**environment, "TMPDIR": str(temporary)}, timeout, command)
        with suppress(ConnectionError):  # _receive says what became of the launcher
            self._channel.send(pickle.dumps(start))
        return directory

    def _receive(self) -> Exit:
        with suppress(ConnectionError):
            if message := self._channel.recv(MESSAGE_BYTES):
                ended: Exit = pickle.loads(message)
                return ended
        raise InconclusiveError(
            f"the process that starts the probes {linux.describe_exit(self._launcher.wait())}"
        )


@contextmanager
def pool(
    runtimes: Sequence[Path] = (), plugins: Sequence[Path] = (), preload: Sequence[str] = ()
) -> Iterator[Pool]:
    """Leaving kills the children that still run, with all their descendants, and removes their files.

    The children get a C++ library that is new enough for `runtimes`, or the default one, and for `plugins`.
    `preload` names further modules that every child needs.
    """
    libraries = json.dumps([runtimes or [None], plugins], default=str)
    with workspace() as folders:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            launcher = subprocess.Popen(
                _python(libraries, _LAUNCHER, theirs.fileno(), folders.lease, *preload),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=2,  # named, so that it stays open even if it is marked close-on-exec
                pass_fds=(theirs.fileno(), folders.lease),
                start_new_session=True,  # Ctrl-C is ortprobe's to handle, and no crash of a probe
            )
        try:
            yield Pool(folders, ours, launcher, libraries)
        finally:
            ours.close()
            launcher.wait()
