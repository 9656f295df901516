"""Runs the `ortprobe` command as a user would."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]


@dataclass
class Completed:
    """`report` is the parsed `--json` file, or None if the command wrote none."""

    returncode: int
    stdout: str
    stderr: str
    report: dict | None = field(repr=False)

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def results(self):
        assert self.report is not None, f"exit status {self.returncode} and no report:\n{self.output}"
        return self.report["results"]

    @property
    def findings(self):
        return [finding for result in self.results for finding in result["findings"]]

    @property
    def failing(self):
        return [finding for finding in self.findings if finding["fails"]]

    def result(self, name):
        found = [result for result in self.results if result["name"] == name]
        assert len(found) == 1, f"no single {name!r} among {[result['name'] for result in self.results]}"
        return found[0]


def run_ortprobe(*args, env=None, cwd=None, input=None, timeout=600):
    """Run `ortprobe ARGS`. The commands that measure get a `--json` file unless ARGS name one.

    `env` is added to this process's environment; a value of None removes the variable.
    """
    args = [str(arg) for arg in args]
    own = args[: args.index("--")] if "--" in args else args
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        if "--json" in own[:-1]:
            path = Path(cwd or ".") / own[own.index("--json") + 1]
        elif own[:1] in (["check"], ["run"], ["watch"], ["sweep"]):
            args[1:1] = ["--json", str(path)]
        done = _run(["-m", "ortprobe", *args], env, cwd, input, timeout)
        report = json.loads(path.read_text()) if path.is_file() and path.stat().st_size else None
    return Completed(done.returncode, done.stdout, done.stderr, report)


def run_python(code, *args, env=None, cwd=None, timeout=600):
    """Run `code` in a new interpreter that can import `support`, and return its standard output."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    done = _run(["-c", code, *map(str, args)], {"PYTHONPATH": path, **(env or {})}, cwd, None, timeout)
    assert done.returncode == 0, f"exit status {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def _run(args, env, cwd, input, timeout):
    merged = {**os.environ, **(env or {})}
    return subprocess.run(
        [sys.executable, *args],
        env={name: str(value) for name, value in merged.items() if value is not None},
        cwd=cwd,
        input=input or "",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
