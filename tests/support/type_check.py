"""Runs mypy as a user does: in a folder of their own, against the installed package."""

import subprocess
import sys

from support.build import FIXTURES

TYPED_PROGRAM = FIXTURES / "typed" / "program.py"


def assert_strictly_typed(*files, cwd, python=sys.executable):
    """`python` is the interpreter whose packages are used. Only onnxruntime's own has no types."""
    (cwd / "mypy.ini").write_text(
        "[mypy]\nstrict = true\n[mypy-onnxruntime]\nignore_missing_imports = true\n"
    )
    command = [sys.executable, "-m", "mypy", "--python-executable", python, *files]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
