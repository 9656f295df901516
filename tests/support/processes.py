"""Starts `ortprobe` in the background, and finds the processes and files that it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil


def wait_until(condition, seconds=60):
    """The first true value of `condition()`. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def write_script(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


class Background:
    """`ortprobe ARGS` as the leader of a new session, with a TMPDIR of its own and a JSON report."""

    def __init__(self, folder, command, *args, env=None, **options):
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self._json = folder / "report.json"
        self._mark = str(folder)
        environment = {**os.environ, "TMPDIR": self.temporary, "STARTED_BY_TEST": self._mark, **(env or {})}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "ortprobe", command, "--json", self._json, *map(str, args)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            text=True,
            start_new_session=True,
            **{"preexec_fn": _default_signals, **streams, **options},
        )
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.__exit__(*exception)

    def expect(self, word):
        """The number on the next line of standard output, which must start with `word`."""
        line = self.process.stdout.readline()
        assert line.startswith(f"{word} "), f"read {line!r}; {self.process.stderr.read() if not line else ''}"
        return int(line.split()[1])

    def finish(self):
        """Close standard input, wait, and return the exit status."""
        if self.process.stdin:
            self.process.stdin.close()
        # Not communicate(), which would pass over what expect() has buffered. The outputs are small.
        self.process.wait(timeout=120)
        self.stdout = self.process.stdout.read() if self.process.stdout else ""
        self.stderr = self.process.stderr.read() if self.process.stderr else ""
        return self.process.returncode

    @property
    def results(self):
        return json.loads(self._json.read_text())["results"]

    def processes(self):
        """The live processes that descend from this command, whoever their parent is by now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == self._mark:
                    found.append(process)
        return found

    def leftovers(self):
        return [*self.processes(), *self.temporary.iterdir()]


def _default_signals():
    """Tests that run as a shell's background job inherit some signals as ignored."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
