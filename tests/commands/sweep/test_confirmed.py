"""A whole sweep finds just what a plain C program shows on that build, and calls nearly all of its API."""

import signal
import subprocess

import pytest
from support import build, downloads, models
from support.cli import run_ortprobe

from ortprobe.commands.sweep import models as samples
from ortprobe.contract import functions
from ortprobe.inputs import models as writer

pytestmark = pytest.mark.downloads

WITNESS = "callbacks/witness.c"
STATUS_BYTES = 2000  # the least that ORT keeps of the witness's long message
ONCE = "registered-once"
OLD, MIDDLE, NEW = ALL = ("1.20.1", "1.27.0", "1.32.0")


class Plain:
    """Runs the two C programs on one build. Each method says whether the fault shows."""

    def __init__(self, version, folder):
        self.library, self.folder = downloads.runtime(version), folder
        models.save(models.matmul(rows=128, size=128), folder / "matmul.onnx")
        (folder / "plain.onnx").write_bytes(samples.chain("Abs", "Relu"))
        square = samples.SQUARE
        copy = writer.node("Copy", ["x"], "y", "ortprobe")
        (folder / "custom.onnx").write_bytes(
            writer.model([copy], {"x": square}, {"y": square}, [], ["ortprobe"])
        )

    def _run(self, command):
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def _twins(self, scenario):
        program = build.compile_program("sweep/confirm.c")
        return [self._run([program, self.library, scenario, twin]) for twin in ("faulty", "fixed")]

    def _witness(self, case, kind, without=None):
        defines = [f"{without}=Renamed"] if without else []
        plugin = [build.compile_library(WITNESS, defines=defines)] if kind == "plugin" else []
        model = "custom.onnx" if kind == "operator" else "plain.onnx"
        return [build.compile_program(WITNESS), self.library, model, case, *plugin]

    def grows(self, scenario, least):
        faulty, fixed = (float(done.stdout) for done in self._twins(scenario))
        return faulty >= least > 2 * fixed

    def call_crashes(self, scenario):
        return [done.returncode for done in self._twins(scenario)] == [-signal.SIGSEGV, 0]

    def keeps_status(self, case, kind):
        return int(self._run(self._witness(case, kind)).stdout) > STATUS_BYTES

    def crashes(self, case, kind=None):
        return self._run(self._witness(case, kind)).returncode < 0

    def keeps_library(self, healthy, case, without=None):
        """The same library is unloaded after the `healthy` case."""
        commands = self._witness(healthy, "plugin"), self._witness(case, "plugin", without)
        return [self._run(command).stdout.splitlines()[-1] for command in commands] == [
            "unloaded",
            "still loaded",
        ]

    def keeps_factory(self, case):
        said = self._run(self._witness(case, "plugin")).stdout
        return said.count("created") > said.count("released")

    def keeps_device(self, case):
        return "devices left listed: 1" in self._run(self._witness(case, "plugin")).stdout

    def hangs(self, case):
        """Unharmed, it would end within milliseconds of that line."""
        with subprocess.Popen(self._witness(case, None), cwd=self.folder, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline() == b"refused a thread\n"
                process.wait(2)
            except subprocess.TimeoutExpired:
                return True
            finally:
                process.kill()
        return False


# Each probe that fails: the builds, the kind of its first finding, and how to show it without ortprobe.
FAULTS = {
    "after-profiling": (ALL, "growth", Plain.grows, "after-profiling", 8),
    "after-run-profiling": ((MIDDLE, NEW), "growth", Plain.grows, "after-run-profiling", 8),
    "CreateOpAttr:type=unknown": (ALL, "leak", Plain.grows, "op-attr", 200),
    "CreateOpAttr:type=each": (ALL, "leak", Plain.grows, "op-attr-graph", 200),
    "SessionOptionsSetEpSelectionPolicy:policy=unknown": (
        (MIDDLE, NEW),
        "crash",
        Plain.call_crashes,
        "selection-policy",
    ),
    "failing-OrtCustomOp.InferOutputShapeFn": (
        ALL,
        "leak",
        Plain.keeps_status,
        "InferOutputShapeFn",
        "operator",
    ),
    "failing-OrtCustomOp.KernelComputeV2": (
        (OLD,),
        "leak",
        Plain.keeps_status,
        "KernelComputeV2",
        "operator",
    ),
    "failing-OrtSyncStreamImpl.CreateNotification": (
        (MIDDLE, NEW),
        "leak",
        Plain.keeps_status,
        "CreateNotification",
        "plugin",
    ),
    "plugin-registered-twice": ((MIDDLE, NEW), "leak", Plain.keeps_library, ONCE, "registered-twice"),
    "failing-CreateEpFactories": ((MIDDLE,), "leak", Plain.keeps_library, ONCE, "CreateEpFactories"),
    "missing-CreateEpFactories": ((MIDDLE,), "leak", Plain.keeps_library, ONCE, ONCE, "CreateEpFactories"),
    "missing-ReleaseEpFactory": ((MIDDLE,), "leak", Plain.keeps_library, ONCE, ONCE, "ReleaseEpFactory"),
    "missing-RegisterCustomOps": (
        ALL,
        "leak",
        Plain.keeps_library,
        "operators",
        "operators",
        "RegisterCustomOps",
    ),
    "failing-RegisterCustomOps-half-way": (ALL, "crash", Plain.crashes, "half-way", "plugin"),
    "failing-OrtEpFactory.CreateAllocator": (
        (MIDDLE,),
        "use-after-release",
        Plain.keeps_device,
        "CreateAllocator",
    ),
    "failing-OrtEpFactory.CreateDataTransfer": (
        (MIDDLE,),
        "crash",
        Plain.crashes,
        "CreateDataTransfer",
        "plugin",
    ),
    "failing-OrtAllocator.Alloc-shared": (ALL, "crash", Plain.crashes, "Alloc-shared"),
    "failing-OrtAllocator.Alloc-names": (ALL, "crash", Plain.crashes, "Alloc-names"),
    "operator-scratch-buffer": ((OLD,), "crash", Plain.crashes, "scratch-buffer", "operator"),
    "operator-wrong-output-index": ((OLD, MIDDLE), "crash", Plain.crashes, "wrong-output-index", "operator"),
    "failing-OrtCustomCreateThreadFn-session-threads": (ALL, "crash", Plain.hangs, "session-threads"),
    "failing-OrtCustomCreateThreadFn-global-threads": (ALL, "crash", Plain.hangs, "global-threads"),
}


@pytest.mark.parametrize("version", ALL)
def test_a_sweep_finds_these_faults_and_no_others(version, tmp_path):
    log, temporary = tmp_path / "log", tmp_path / "temporary"
    temporary.mkdir()
    env = {"LD_PRELOAD": build.compile_library("sweep/spy.c"), "SPY_LOG": log, "TMPDIR": temporary}
    arguments = ["--lib", downloads.runtime(version), "--json", temporary / "report.json"]
    done = run_ortprobe("sweep", *arguments, env=env | {"PYTHONDONTWRITEBYTECODE": 1}, timeout=1800)
    found = {
        result["name"]: {finding["kind"] for finding in result["findings"] if finding["fails"]}
        for result in done.results
        if result["verdict"] not in ("clean", "skipped")
    }
    expected = {name: kind for name, (builds, kind, *_) in FAULTS.items() if version in builds}
    assert found.keys() == expected.keys(), done.output
    for name, kind in expected.items():
        assert kind in found[name]
        assert ("hung" in (done.result(name)["error"] or "")) == (Plain.hangs in FAULTS[name])
    coverage = done.report["coverage"]
    assert coverage["called"] >= 0.85 * coverage["functions"]
    assert [name for name in coverage["not_called"] if functions()[name].table != "OrtApi"] == []
    seen = set(log.read_text(errors="replace").splitlines())
    outside = {line for line in seen if not line.startswith(f"write {temporary}")}
    assert outside < seen and outside <= {"write /dev/null"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_plain_program_shows_the_fault(name, tmp_path):
    builds, _, shows, *arguments = FAULTS[name]
    for version in builds:
        assert shows(Plain(version, tmp_path), *arguments), version
    if NEW not in builds:
        assert not shows(Plain(NEW, tmp_path), *arguments)


def test_a_plain_program_shows_the_factory_that_a_refused_registration_keeps(tmp_path):
    assert [Plain(each, tmp_path).keeps_factory("registered-twice") for each in (MIDDLE, NEW)] == [
        True,
        False,
    ]
