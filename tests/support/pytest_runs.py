"""Runs pytest with the plug-in, on a file of tests."""

import os
import subprocess
import sys
from dataclasses import dataclass
from xml.etree import ElementTree

from support.processes import write_script


@dataclass
class Run:
    returncode: int
    output: str
    outcomes: dict
    messages: dict


def run_pytest(folder, source, *args):
    write_script(folder / "test_it.py", source)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    done = subprocess.run(
        [*command, "--strict-markers", "--junitxml=junit.xml", *map(str, args)],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
    )
    outcomes, messages = {}, {}
    if (folder / "junit.xml").exists():
        for case in ElementTree.parse(folder / "junit.xml").iter("testcase"):
            name = case.get("name").removeprefix("test_")
            tags = ["xfail" if child.get("type") == "pytest.xfail" else child.tag for child in case]
            outcomes[name] = outcomes.get(name, "") + ("+".join(tags) or "passed")
            messages[name] = "".join(child.text or "" for child in case)
    return Run(done.returncode, done.stdout + done.stderr, outcomes, messages)
