"""`check` and `run` print each result as it comes, and nothing twice."""

import re
import shutil
import signal

import pytest
from support.cli import run_ortprobe
from support.processes import Background, write_script

SCRIPT = """
    import time

    def probe_fixed(ort):
        ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())

    def probe_leaky(ort):
        ort.api.CreateCustomOpDomain("my.ops")

    def probe_endless(ort):
        time.sleep(600)
"""


@pytest.fixture
def script(tmp_path):
    return write_script(tmp_path / "probes.py", SCRIPT)


@pytest.mark.parametrize(
    ("first", "number"),
    [pytest.param("fixed", signal.SIGINT, marks=pytest.mark.downloads), ("leaky", signal.SIGTERM)],
)
def test_a_stopped_run_has_shown_what_it_finished_and_gives_no_verdict(tmp_path, script, first, number):
    with Background(tmp_path, "run", script, "--only", first, "--only", "endless", "--jobs", 1) as run:
        line = run.process.stdout.readline()
        assert line.split()[:2] == ["clean" if first == "fixed" else "failed", first]
        run.process.send_signal(number)
        assert run.finish() == 128 + number
    assert ("release it with ReleaseCustomOpDomain" in run.stdout) == (first == "leaky")
    assert not re.search("^(clean|failed)", run.stdout, re.MULTILINE)


@pytest.mark.downloads
def test_a_line_has_the_verdict_after_suppressions_and_stands_once(tmp_path, script):
    (tmp_path / "s.toml").write_text('[[suppress]]\nresource = "OrtCustomOpDomain"\n')
    done = run_ortprobe("run", script, "--only", "[fl]*", "--suppress", tmp_path / "s.toml")
    lines = sorted(line.split()[:2] for line in done.stdout.splitlines() if re.search("fixed|leaky", line))
    assert (done.returncode, lines) == (0, [["clean", "fixed"], ["clean", "leaky"]]), done.output


@pytest.mark.downloads
def test_the_table_of_builds_has_only_the_probes_with_more_to_say(tmp_path, script, ort):
    shutil.copy(ort.path, tmp_path)
    done = run_ortprobe("run", script, "--only", "[fl]*", "--lib", tmp_path, "--lib", ort.path)
    assert len(re.findall(r"^clean +fixed on ", done.stdout, re.MULTILINE)) == done.stdout.count("fixed") == 2
    assert re.search(r"^leaky +failed +failed\n +leak: .* in every build", done.stdout, re.MULTILINE)
