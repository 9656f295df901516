"""Runs fixtures/watch/server.c or another server, alone or under `ortprobe watch`, and attaches to it."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from support.cli import run_ortprobe
from support.watching import linked, model_folder

ORTPROBE = (sys.executable, "-m", "ortprobe")


class Server:
    """`process` is what was started: the server itself, or the `ortprobe watch` that runs it."""

    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.pid = self._answer("ready")

    def _answer(self, word):
        line = self.process.stdout.readline()
        assert line.startswith(f"{word} "), f"read {line!r}; {self.errors}"
        return int(line.split()[1])

    @property
    def errors(self):
        return (self.folder / "errors").read_text()

    def tell(self, command):
        """Returns how many requests it has served, once it has obeyed."""
        print(command, file=self.process.stdin, flush=True)
        return self._answer("served")

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(120)

    def snapshot(self, *options, pid=None, name="snapshot.json"):
        return run_ortprobe("snapshot", pid or self.pid, "--json", self.folder / name, *options)

    def traces(self):
        """What an attach must not leave behind."""
        process = psutil.Process(self.pid)
        found = [
            line for line in Path(f"/proc/{self.pid}/maps").read_text().splitlines() if ".ledger" in line
        ]
        names = subprocess.run(
            ["cat", *Path(f"/proc/{self.pid}/task").glob("*/comm")], capture_output=True, text=True
        )
        found += ["a thread"] * names.stdout.split().count("ortprobe")
        found += ["a debugger"] * ("TracerPid:\t0\n" not in Path(f"/proc/{self.pid}/status").read_text())
        return found + ["stopped"] * (process.status() == psutil.STATUS_STOPPED)


def _allow_debuggers():
    """PR_SET_PTRACER_ANY: where kernel.yama.ptrace_scope is 1, only an ancestor could attach otherwise."""
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)


def native(twin, threads=1, megabytes=0):
    return [linked("server.c"), twin, threads, megabytes]


@contextmanager
def serving(command, *, watch=None, env=None, **streams):
    """With `watch`, a list of flags, it runs under `ortprobe watch`. Files are in the server's `folder`."""
    prefix = [] if watch is None else [*ORTPROBE, "watch", *watch, "--"]
    with (
        model_folder() as folder,
        open(folder / "errors", "w") as errors,
        subprocess.Popen(
            [str(word) for word in (*prefix, *command)],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder)} | (env or {}),
            text=True,
            start_new_session=True,
            preexec_fn=_allow_debuggers,
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, **streams},
        ) as process,
    ):
        try:
            yield Server(process, folder)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


class Attachment:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def wait_until_recording(self):
        line = self.process.stderr.readline()
        assert "attached to process" in line, line + self.process.stderr.read()

    def finish(self, number=signal.SIGINT):
        """Ends it by that signal, or with None waits for its end. Returns its one result."""
        if number:
            self.process.send_signal(number)
        self.output = self.process.communicate(timeout=120)[1]
        (result,) = json.loads((self.folder / "report.json").read_text())["results"]
        return result


@contextmanager
def attaching(pid, *options, wait=True):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        command = [*ORTPROBE, "watch", "--pid", pid, "--json", folder / "report.json", *options]
        process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | {"TMPDIR": str(folder)},
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        attachment = Attachment(process, folder)
        if wait:
            attachment.wait_until_recording()
        yield attachment
