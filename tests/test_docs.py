"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest
from support import build, models
from support.cli import run_ortprobe, run_python
from support.type_check import TYPED_PROGRAM, assert_strictly_typed

from ortprobe.commands.parser import parse
from ortprobe.contract import read_pairs
from ortprobe.report.suppressions import load_suppressions

PAGES = [build.ROOT / "README.md", *sorted((build.ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name
    )


def python(*arguments, cwd):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=cwd, capture_output=True, text=True)


def write_examples(page, folder, name):
    """A block that starts with a file name is that file. The others go into `name`, and are returned."""
    unnamed = ""
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (folder / named[1]).write_text(block)
        else:
            unnamed += block
    (folder / name).write_text(unnamed)
    return unnamed


@pytest.mark.downloads
def test_python_examples_pass_strict_mypy_and_mistakes_do_not(tmp_path):
    for page in PAGES:
        write_examples(page, tmp_path, f"page_{page.stem.replace('-', '_')}.py")
    assert_strictly_typed(TYPED_PROGRAM, *tmp_path.glob("*.py"), cwd=tmp_path)


@pytest.mark.slow
@pages_with("python")
def test_python_examples_run(page, tmp_path):
    models.save(models.relu(), tmp_path / "model.onnx")
    models.save(models.custom_op("my.ops", "Double"), tmp_path / "double.onnx")
    unnamed = write_examples(page, tmp_path, "test_example.py")
    if "def probe_" in unnamed:
        done = run_ortprobe("run", "test_example.py", cwd=tmp_path)
        assert [result["verdict"] for result in done.results] == ["clean"] * unnamed.count("def probe_")
    elif "def test_" in unnamed:
        assert (
            f"{unnamed.count('def test_')} passed" in python("pytest", "test_example.py", cwd=tmp_path).stdout
        )
    else:
        run_python(unnamed, cwd=tmp_path)
    for block in blocks(page, "console"):
        command, *shown = block.splitlines()
        output = python(*shlex.split(command.removeprefix("$ ")), cwd=tmp_path).stdout
        assert [line for line in shown if line not in output] == [], output


@pages_with("sh")
def test_commands_parse(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if "ortprobe " in line]
    for line in lines:
        words = shlex.split(line.rpartition("ortprobe ")[2].partition(" > ")[0], comments=True)
        assert callable(parse(words).run)


@pages_with("toml")
def test_toml_examples_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (path := tmp_path / "example.toml").write_text(block)
        assert (read_pairs if "[[pair]]" in block else load_suppressions)(path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_ci_runs_the_readmes_test_command():
    (command,) = [block.strip() for block in blocks(PAGES[0], "sh") if "pytest" in block]
    assert command in (build.ROOT / ".ci" / "run").read_text()
