"""SARIF and Markdown from a watched program in a checkout."""

import json
import sys

import pytest
from support.processes import Background, wait_until

pytestmark = pytest.mark.slow

APP = """\
import sys, onnxruntime, numpy
kept = []
def handle():
    kept.append(onnxruntime.OrtValue.ortvalue_from_numpy(numpy.zeros(4)))
for _ in range(3000):
    handle()
sys.stdin.read()
"""


def test_the_finding_is_on_its_line_and_no_argument_is_anywhere(tmp_path):
    for folder in (".git", "src"):
        (tmp_path / folder).mkdir()
    (tmp_path / "src" / "app.py").write_text(APP)
    (summary := tmp_path / "summary").write_text("# Tests")
    sarif = tmp_path / "out.sarif"
    flags = ["--interval", 0.2, "--keep-arguments", "--sarif", sarif, "--markdown", summary]
    command = [sys.executable, tmp_path / "src" / "app.py", "--token", "hunter2"]
    env = {"GITHUB_STEP_SUMMARY": summary}
    with Background(tmp_path, "watch", *flags, "--", *command, env=env, cwd=tmp_path / "src") as run:
        wait_until(lambda: sarif.exists() and "before its end" in sarif.read_text())
        assert summary.read_text() == "# Tests"
        assert run.finish() == 1
    ((result,),) = [each["results"] for each in json.loads(sarif.read_text())["runs"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/app.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 4},
    }
    assert summary.read_text().startswith("# Tests\n\n## ortprobe: failed")
    assert summary.read_text().count("## ortprobe") == 1
    assert "app.py --token ..." in summary.read_text()
    assert "hunter2" in run.results[0]["name"]
    assert "hunter2" not in sarif.read_text() + summary.read_text()
