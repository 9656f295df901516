"""Starts every child that works for ortprobe, and sees to it that none outlives ortprobe.

A helper process forks them. It imports ortprobe once and loads no runtime, so each child starts in
milliseconds and in the same state. When ortprobe ends, in any way, the socket between them closes and the
server kills all its descendants.

multiprocessing's fork server will not do, because its children skip the exit handlers. Here a child returns
to a normal interpreter exit, which runs the static destructors of the runtime and its plug-ins.
"""

from __future__ import annotations

import itertools
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path

import psutil

from ortprobe.errors import InconclusiveError
from ortprobe.system import linux
from ortprobe.system.child import CHANNEL, NUMBER, Child, Limits, do_job, receive
from ortprobe.system.imports import importing

_Job = Callable[[], object]

_LARGEST_REQUEST = 1 << 17
# All but the first stop the server.
_SIGNALS = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# Imports this very copy of ortprobe, whatever the current directory holds, and leaves the rest of the path.
_BOOTSTRAP = """import sys
sys.path[:] = [sys.argv[1], *filter(None, sys.path)]
import ortprobe
del sys.path[0]
from ortprobe.system import fork_server
"""


def _python(code: str) -> list[str]:
    # -u keeps what a child printed just before it crashed.
    return [sys.executable, "-u", "-c", _BOOTSTRAP + code, str(Path(__file__).parents[2])]


class ForkServer:
    """The parent's side of the server. Use it in a `with` block, whose end kills whatever still runs.

    `set_up` is called first in every new interpreter, and `warm_up` once, in the server, before it forks.
    Children have `environment` beside ortprobe's own. The server holds the descriptors in `hold` open.
    """

    def __init__(
        self,
        set_up: _Job,
        warm_up: _Job | None = None,
        environment: Mapping[str, str] = {},
        hold: Sequence[int] = (),
    ) -> None:
        self._set_up = set_up
        self._threads = futures.ThreadPoolExecutor(sys.maxsize)  # one for each child that runs
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for job in (set_up, warm_up):
            self._socket.send(pickle.dumps(job))
        with theirs:
            self._process = subprocess.Popen(
                _python(f"fork_server.serve({theirs.fileno()}, {list(hold)})"),
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=2,  # named, so that it stays open even if it is marked close-on-exec
                pass_fds=(theirs.fileno(), *hold),
                start_new_session=True,  # Ctrl-C is ortprobe's to handle, and no crash of a child
            )

    def __enter__(self) -> ForkServer:
        return self

    def __exit__(self, *error: object) -> None:
        self._socket.close()
        self._process.wait()
        self._threads.shutdown()

    def start(self, job: _Job, environment: Mapping[str, str] = {}) -> Child:
        """Starts `job` in a fork of the server."""
        child = self.start_command([], environment)
        child.records_stacks = True  # under another program, such as valgrind, the threads are not its alone
        child.send(job)
        return child

    def start_fresh(self, job: _Job, environment: Mapping[str, str] = {}, under: Sequence[str] = ()) -> Child:
        """Starts `job` in a new interpreter, which shares no memory. `under` is a program that runs it."""
        child = self.start_command([*under, *_python("fork_server.start_fresh()")], environment)
        child.send(self._set_up)
        child.send(job)
        return child

    def start_command(self, command: Sequence[str], environment: Mapping[str, str] = {}) -> Child:
        """Starts a program."""
        channel, their_channel = socket.socketpair()
        (output, their_output), (status, their_status) = os.pipe(), os.pipe()
        theirs = [their_channel.detach(), their_output, their_status]
        with suppress(ConnectionError):  # reading the status says what became of the server
            socket.send_fds(self._socket, [pickle.dumps((command, environment))], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        return Child(self._read_number(status), channel, output, lambda: self._read_number(status), status)

    def in_parallel(
        self, starts: Iterable[Child], at_once: int, limits: Limits
    ) -> Iterator[tuple[int, Child]]:
        """Yields each child as it ends, with its index. `starts` must start a child only when asked for one.

        Threads supervise the others while the caller works on the one that it got.
        """
        waiting = enumerate(starts)
        running: dict[futures.Future[Child], int] = {}

        def fill() -> None:
            for index, child in itertools.islice(waiting, at_once - len(running)):
                running[self._threads.submit(child.wait, limits)] = index

        fill()
        while running:
            ended = next(futures.as_completed(running))
            index, child = running.pop(ended), ended.result()
            fill()
            yield index, child

    def _read_number(self, status: int) -> int:
        """The next number on a child's status pipe: first its process id, then its return code."""
        if data := os.read(status, NUMBER.size):
            return int(NUMBER.unpack(data)[0])
        raise InconclusiveError(
            f"the process that starts the probes {linux.describe_exit(self._process.wait())}"
        )


def serve(descriptor: int, held: list[int]) -> None:
    """The server's main function. It returns only in the children."""
    requests, server = socket.socket(fileno=descriptor), os.getpid()
    signal.pthread_sigmask(signal.SIG_SETMASK, _SIGNALS)  # before an import can start threads
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    with importing():  # the children's collections then pass over these objects, and leave their pages shared
        for _ in ("set-up", "warm-up"):
            if job := pickle.loads(requests.recv(_LARGEST_REQUEST)):
                job()
    try:
        with requests:
            forked = _fork_on_request(requests)
    finally:
        if os.getpid() == server:
            _kill_descendants()
    if forked is None:
        os._exit(0)  # ortprobe is waiting, and there is nothing to finalise
    for each in held:
        os.close(each)
    command, environment, channel = forked
    if channel != CHANNEL:
        os.dup2(channel, CHANNEL)
        os.close(channel)
    os.environ.update(environment)
    tempfile.tempdir = None
    if not command:
        os.set_inheritable(CHANNEL, False)
        do_job(receive())
        return
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


def start_fresh() -> None:
    """The main function of a child that is a new interpreter."""
    os.set_inheritable(CHANNEL, False)
    with importing():  # under valgrind, collections among the imported objects would take half of the time
        receive()()
        job = receive()
    do_job(job)


def _fork_on_request(requests: socket.socket) -> tuple[list[str], dict[str, str], int] | None:
    """Forks for each request. Returns a child's command, environment and channel; None in the server."""
    linux.adopt_orphans()
    server, signals = os.getpid(), linux.signal_descriptor(_SIGNALS)
    status_pipes: dict[int, int] = {}  # by process id
    poll = select.poll()
    poll.register(requests, select.POLLIN)
    poll.register(signals, select.POLLIN)
    with suppress(ConnectionError):
        while True:
            if signals in dict(poll.poll()):
                if signal.sigwait(_SIGNALS) != signal.SIGCHLD:
                    break
                _reap(status_pipes)
                continue
            request, descriptors, _, _ = socket.recv_fds(requests, _LARGEST_REQUEST, 3)
            if not request:
                break
            channel, output, status = descriptors
            pid = os.fork()
            with suppress(OSError):  # set on both sides, so that the group exists before either relies on it
                os.setpgid(pid, 0)
            if pid == 0:
                linux.die_with(server)
                os.dup2(output, 1)
                os.dup2(output, 2)
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
                for each in (output, status, signals, *status_pipes.values()):
                    os.close(each)
                command, environment = pickle.loads(request)
                return command, environment, channel
            os.close(channel)
            os.close(output)
            status_pipes[pid] = status
            os.write(status, NUMBER.pack(pid))
    return None


def _reap(status_pipes: dict[int, int]) -> None:
    """Reports each child that has ended, after killing the rest of its process group."""
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            pipe = status_pipes.pop(ended.si_pid, None)
            if pipe is not None:
                with suppress(OSError):  # before the leader is reaped, its number cannot be reused
                    os.killpg(ended.si_pid, signal.SIGKILL)
            returncode = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            if pipe is not None:
                os.write(pipe, NUMBER.pack(returncode))
                os.close(pipe)


def _kill_descendants() -> None:
    """Kills and reaps them all. Orphans are adopted, so this reaches those that left their group too."""
    while children := psutil.Process().children():
        killed = []
        for process in children:
            with suppress(psutil.Error):
                process.kill()
                killed.append(process.pid)
        if not killed:
            return
        for pid in killed:
            os.waitpid(pid, 0)
