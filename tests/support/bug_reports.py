"""Makes bug reports, and builds and runs their programs as a reader would."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

from support import build, cli, models, watching

DOMAIN = "test.bug"


def operators(*, fixed=False):
    return build.compile_library("bug_ops.c", defines=["FIXED"] * fixed)


def faulty(operator, source="x", target="y", **keywords):
    return helper.make_node(operator, [source], [target], domain=DOMAIN, **keywords)


def model_of(nodes, weights=(), inputs=None):
    """From the four floats x to the four floats y."""
    inputs = inputs or [models.tensor("x", [4])]
    return models.serialize(nodes, inputs, [models.tensor("y", [4])], weights, domains=[DOMAIN])


@dataclass
class Folder:
    path: Path
    done: cli.Completed | None = None

    @property
    def model(self):
        return onnx.load(self.path / "model.onnx")

    @property
    def op_types(self):
        return [node.op_type for node in self.model.graph.node]

    @property
    def issue(self):
        return (self.path / "issue.md").read_text()

    @property
    def contents(self):
        return b"".join(file.read_bytes() for file in self.path.iterdir() if file.name != "reproduce")

    def reproduce(self, *libraries, runtime=None, env=None):
        """The program's exit status. Old compilers default to gnu89."""
        if not (self.path / "reproduce").exists():
            strict = ["-std=gnu89", "-Wall", "-Wextra", "-Werror"]
            subprocess.run(
                ["cc", *strict, "reproduce.c", "-o", "reproduce", "-ldl"], cwd=self.path, check=True
            )
        command = ["./reproduce", runtime or watching.installed_runtime(), "model.onnx", *libraries]
        return subprocess.run(command, cwd=self.path, env=env, timeout=300).returncode

    def tells_the_twins_apart(self):
        return (self.reproduce(operators()), self.reproduce(operators(fixed=True))) == (1, 0)


def bug_report(folder, model, *arguments, env=None):
    """Checks `model`, which is a path or bytes, and expects a failing finding and a bug report."""
    path = models.save(model, folder / "mine.onnx") if isinstance(model, bytes) else model
    done = cli.run_ortprobe("check", path, "--bug-report", folder / "bug", *arguments, env=env)
    assert done.returncode == 1, done.output
    assert "wrote a bug report" in done.stderr, done.output
    return Folder(folder / "bug", done)


def with_operators(folder, model, *arguments, probe="inference-no-arena", env=None):
    return bug_report(folder, model, "--custom-ops", operators(), "--only", probe, *arguments, env=env)
