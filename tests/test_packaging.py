"""The sdist and the wheel install, and run outside the checkout."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from support import build, clients, watching
from support.type_check import TYPED_PROGRAM, assert_strictly_typed

pytestmark = pytest.mark.downloads


def run(*command, cwd=None, env=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes the wheel from the sdist, so a file that the sdist lacks is missed by both."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, build.ROOT)
    return folder


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def assert_finds_the_example_leak(*ortprobe, cwd, env=None):
    script = build.ROOT / "scripts" / "examples" / "leak_and_fix.py"
    options = ["--lib", watching.installed_runtime(), "--json", "report.json"]
    assert subprocess.run([*ortprobe, "run", script, *options], cwd=cwd, env=env).returncode == 1
    results = json.loads((cwd / "report.json").read_text())["results"]
    assert [(result["name"], result["verdict"]) for result in results] == [
        ("leaky", "failed"),
        ("fixed", "clean"),
    ]
    assert "clean" in run(
        *ortprobe, "check", "--only", "inference", "--html", "page.html", *options, cwd=cwd, env=env
    )


def test_the_wheel_is_one_for_all_pythons_and_passes_auditwheel(dist):
    wheel = only(dist, "*-py3-none-linux_*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"ortprobe/ledger/libortprobe.so", "ortprobe/cdefs/ort_api.h", "ortprobe/py.typed"} <= set(names)
    assert {"ortprobe/ledger/libortprobe_plugin.so", "ortprobe/ledger/libortprobe_operators.so"} <= set(names)
    assert {"ortprobe/include/ortprobe/ortprobe.h", "ortprobe/include/ortprobe/gtest.h"} <= set(names)
    assert "_ortprobe_api-stubs/__init__.pyi" in names
    assert [name for name in names if name.endswith((".c", ".pyc"))] == []
    shown = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert re.search(r'consistent with the following platform tag: "manylinux_2_\d+', shown), shown


def test_the_sdist_installs_runs_and_is_typed(dist, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", only(dist, "*.tar.gz"))
    assert_finds_the_example_leak(tmp_path / "venv/bin/ortprobe", cwd=tmp_path)
    assert_strictly_typed(TYPED_PROGRAM, cwd=tmp_path, python=tmp_path / "venv/bin/python")


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_the_wheel_installs_and_runs(dist, tmp_path, version):
    # pip reads environment markers for its own interpreter, hence tomli by name.
    target = ["--target", tmp_path / "site", "--python-version", version, "--only-binary", ":all:"]
    # It checks a wheel's Requires-Python against its own version too, and would search for ever.
    if tuple(map(int, version.split("."))) > sys.version_info[:2]:
        target.append("--ignore-requires-python")
    run(sys.executable, "-m", "pip", "install", *target, only(dist, "*.whl"), "tomli")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert_finds_the_example_leak(clients.python(version), "-m", "ortprobe", cwd=tmp_path, env=env)
