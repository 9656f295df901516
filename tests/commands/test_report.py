"""`ortprobe report`, and through it the output options that every command shares."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import reports
from support.cli import run_ortprobe
from support.reports import domain_leak, heap_leak, result

from ortprobe.report.data import Report
from ortprobe.report.policy import make_report


@pytest.fixture
def saved(tmp_path):
    """Runs `ortprobe report r.json ARGS` on a report of one leak, or on the one that is given."""

    def run(*args, report=None, **options):
        (report or Report([result("p", domain_leak())])).save(tmp_path / "r.json")
        return run_ortprobe("report", "r.json", *args, cwd=tmp_path, **options)

    return run


@pytest.mark.parametrize(
    ("report", "status", "word"),
    [
        (make_report([result("p", domain_leak(kind="growth"))], fail_on="leak"), 0, "no leak"),
        (reports.explained(), 0, "no leak"),
        (reports.mixed(), 1, "failed"),
        (Report([result("p", error="timed out")]), 3, "inconclusive"),
    ],
)
def test_every_format_keeps_the_saved_judgement(report, status, word, saved, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[[tool.ortprobe.suppress]]\nkind = "*"')
    files = {"json": "json", "junit": "xml", "html": "html", "sarif": "sarif", "markdown": "md"}
    (tmp_path / "out.md").write_text("an earlier report")
    done = saved(
        *(word for flag, end in files.items() for word in (f"--{flag}", f"out.{end}")), report=report
    )
    assert (done.returncode, done.stderr) == (status, "")
    assert done.stdout.splitlines()[-1].startswith(word)
    assert Report.load(tmp_path / "out.json") == report
    assert ElementTree.parse(tmp_path / "out.xml").getroot().get("tests") == str(len(report.results))
    assert f"<title>ortprobe: {word}" in (tmp_path / "out.html").read_text()
    assert (tmp_path / "out.md").read_text().startswith(f"## ortprobe: {word}")
    (run,) = json.loads((tmp_path / "out.sarif").read_text())["runs"]
    assert any(each["level"] == "error" for each in run["results"]) == (status != 0)


@pytest.mark.parametrize(("size", "added"), [(10, "ops.cc:41"), (2**20 - 300, "failed"), (2**20 - 50, "")])
def test_a_job_summary_is_added_to_and_stays_within_its_limit(size, added, saved, tmp_path):
    (summary := tmp_path / "summary").write_text("x" * size)
    done = saved("--markdown", "summary", env={"GITHUB_STEP_SUMMARY": summary})
    before, _, ours = summary.read_text().partition("\n\n")
    assert (done.returncode, len(before), added in ours) == (1, size, True)
    assert summary.stat().st_size <= 2**20
    assert ("the job summary is full" in done.stderr) == (not added)


def test_fail_on_judges_again(saved):
    report = make_report([result("p", domain_leak(kind="growth"))], fail_on="leak")
    assert saved("--fail-on", "growth", report=report).returncode == 1


@pytest.mark.parametrize(("fail_on", "status"), [("lost,rising", 0), ("outstanding", 1), ("leak", 1)])
def test_fail_on_takes_evidence(fail_on, status, saved):
    report = Report([result("p", domain_leak(evidence="outstanding"))])
    assert saved("--fail-on", fail_on, report=report).returncode == status


def test_printed_suppressions_can_be_used_as_they_are(saved, tmp_path):
    printed = saved("--print-suppressions")
    assert printed.returncode == 1
    assert "leak: 10 OrtCustomOpDomain" in printed.stderr
    (tmp_path / "s.toml").write_text(printed.stdout + '\n[[suppress]]\nowner = "libgone.so"')
    done = saved("--suppress", "s.toml")
    assert done.returncode == 0
    assert "1 suppressed" in done.stdout
    assert 'unused suppression: owner = "libgone.so" (s.toml, entry 2)' in done.stdout


def test_the_baseline_can_be_updated_in_place(saved, tmp_path):
    Report([result("p", domain_leak())]).save(tmp_path / "base.json")
    now = Report([result("p", domain_leak(), heap_leak())])
    first = saved("--baseline", "base.json", "--json", "base.json", report=now)
    assert first.returncode == 1
    assert "per iteration) [new]" in first.stdout
    assert [finding["baseline"] for finding in first.findings] == ["known", "new"]
    assert saved("--baseline", "base.json", report=now).returncode == 0


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_a_document_has_standard_output_to_itself(name, tmp_path):
    command = [sys.executable, "-m", "ortprobe", "report", "-", "--json", name]
    done = subprocess.run(
        command, input=reports.mixed().to_json(), capture_output=True, text=True, cwd=tmp_path
    )
    assert json.loads(done.stdout) == reports.mixed().to_dict()
    assert done.stderr.splitlines()[-1].startswith("failed: ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--html", "missing/r.html"], "cannot write missing/r.html"),
        (["--junit", "out", "--html", "./out"], "--junit and --html both name ./out"),
        (["--html", "r.json"], "--html would overwrite r.json"),
        (["--html", "model.onnx"], "--html would overwrite model.onnx"),
        (["--fail-on", "leak,rising"], "--fail-on: expected growth, piles, leak, or a list of evidence"),
        (["--html", ""], "--html has an empty file name"),
        (["--baseline", "absent.json"], "cannot read the report absent.json"),
        (["--baseline", "model.onnx"], "model.onnx is not an ortprobe report"),
        (["--suppress", "absent.toml"], "absent.toml"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(args, message, saved, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07")
    done = saved("--json", "out.json", *args)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "r.json"]


def test_a_full_disk_costs_only_its_own_output(saved):
    done = saved("--json", "out.json", "--junit", "/dev/full")
    assert done.returncode == 2
    assert "cannot write /dev/full: the disk is full" in done.stderr
    assert "leak: 10 OrtCustomOpDomain" in done.stdout
    assert done.report["verdict"] == "failed"


def test_an_ascii_locale_is_enough(saved, tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": None}
    done = saved("-v", "--html", "r.html", report=reports.named("模型"), env=ascii_only)
    assert (done.returncode, done.stderr) == (1, "")
    assert "\\u6a21\\u578b" in done.stdout
    assert "模型" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_closed_pipe_keeps_the_status_and_the_files(tmp_path):
    reports.mixed().save(tmp_path / "r.json")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ortprobe", "report", "r.json", "--junit", "r.xml"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
    assert (tmp_path / "r.xml").is_file()
