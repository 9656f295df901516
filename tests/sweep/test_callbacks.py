"""The sweep's probes of callbacks find what a plain C program shows, and nothing else."""

import signal
import subprocess

import pytest
from support import downloads
from support.build import FIXTURES, compile_library, compile_program
from support.cli import run_ortprobe

import ortprobe
from ortprobe.contract import functions
from ortprobe.probes.onnx import writer
from ortprobe.probes.sweep import callbacks
from ortprobe.probes.sweep.callbacks import models
from ortprobe.probes.sweep.callbacks.bench import members, status_callbacks
from ortprobe.probes.sweep.callbacks.plugin.structs import Struct

WITNESS = "callbacks/witness.c"
STATUS_BYTES = 2000  # the least that ORT keeps of the witness's long message

CRASHES = {
    "failing-OrtAllocator.Alloc-shared": "Alloc-shared",
    "failing-OrtAllocator.Alloc-names": "Alloc-names",
}
HANGS = {
    "failing-OrtCustomCreateThreadFn-session-threads": "session-threads",
    "failing-OrtCustomCreateThreadFn-global-threads": "global-threads",
}
INFER, COMPUTE = "failing-OrtCustomOp.InferOutputShapeFn", "failing-OrtCustomOp.KernelComputeV2"
OLD_CRASHES = {
    "operator-scratch-buffer": "scratch-buffer",
    "operator-wrong-output-index": "wrong-output-index",
}
NOTIFY = "failing-OrtSyncStreamImpl.CreateNotification"


def sweep(library, names):
    return run_ortprobe("sweep", "--lib", library, *(word for name in names for word in ("--only", name)))


@pytest.fixture
def witness(tmp_path):
    """Gives the command that shows a case without ortprobe."""
    operator = writer.model(
        [writer.node("Copy", ["x"], "y", "ortprobe")],
        {"x": models.SQUARE},
        {"y": models.SQUARE},
        [],
        ["ortprobe"],
    )

    def command(library, case, *, plugin=False, custom=False):
        (tmp_path / "model.onnx").write_bytes(operator if custom else models.chain("Abs", "Relu"))
        more = [compile_library(WITNESS)] if plugin else []
        return [compile_program(WITNESS), library, tmp_path / "model.onnx", case, *more]

    return command


def test_the_plugin_has_every_callback_and_each_can_fail():
    for struct in Struct.__subclasses__():
        assert [name for name in members(struct.C_TYPE) if not hasattr(struct, name)] == []
        assert {f"failing-{name}" for name in status_callbacks(struct.C_TYPE)} <= callbacks.PROBES.keys()
    assert {INFER, COMPUTE, NOTIFY, *CRASHES, *HANGS} <= callbacks.PROBES.keys()


@pytest.mark.parametrize(
    ("probe", "leaks"),
    [
        (INFER, True),
        (COMPUTE, False),
        (NOTIFY, True),
        ("failing-OrtSyncNotificationImpl.Activate", False),
    ],
)
def test_a_status_that_ort_drops_is_orts_leak(ort, witness, probe, leaks):
    is_custom = "CustomOp" in probe
    command = witness(ort.path, probe.partition(".")[2], custom=is_custom, plugin=not is_custom)
    assert (int(subprocess.check_output(command)) > STATUS_BYTES) == leaks
    done = sweep(ort.path, [probe])
    assert done.result(probe)["verdict"] == ("failed" if leaks else "clean")
    found = [(each["kind"], each["resource"], each["owner"]) for each in done.failing]
    assert found == ([("leak", "OrtStatus", ort.path.name)] if leaks else [])


@pytest.mark.downloads
def test_planted_faults_are_found_and_their_twins_are_clean():
    done = run_ortprobe("run", FIXTURES / "callbacks/planted.py")
    assert {result["name"]: result["verdict"] for result in done.results} == {
        "stream-is-released": "clean",
        "stream-is-not-released": "failed",
        "block-is-freed": "clean",
        "block-is-not-freed": "failed",
        "callback-raises": "inconclusive",
        "callback-is-never-called": "skipped",
    }
    assert "ZeroDivisionError" in done.result("callback-raises")["error"]


@pytest.mark.downloads
@pytest.mark.parametrize("case", CRASHES.values())
def test_ort_crashes_on_an_allocators_null_without_ortprobe(ort, witness, case):
    assert subprocess.run(witness(ort.path, case)).returncode == -signal.SIGSEGV


@pytest.mark.downloads
@pytest.mark.parametrize("case", OLD_CRASHES.values())
def test_an_older_build_crashes_in_an_operator_without_ortprobe(ort, witness, case):
    assert subprocess.run(witness(downloads.runtime("1.20.1"), case, custom=True)).returncode < 0
    assert subprocess.run(witness(ort.path, case, custom=True)).returncode == 0


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("version", "leaks", "crashes"),
    [("1.20.1", {INFER, COMPUTE}, OLD_CRASHES), ("1.32.0", {INFER, NOTIFY}, {})],
)
def test_all_of_them_find_only_what_is_confirmed(version, leaks, crashes):
    library = downloads.runtime(version)
    # Where no plug-in can load, its probes are skipped, which one of them shows as well as all.
    has_plugins = ortprobe.load(library).has("CreateEpDevice")
    chosen = [
        "operator-*",
        "allocator-*",
        "hook-*",
        "failing-OrtCustom*",
        "failing-OrtAllocator*",
        "plugin-kernels",
    ]
    done = sweep(library, callbacks.PROBES if has_plugins else chosen)
    verdicts = {result["name"]: result["verdict"] for result in done.results}
    unclean = {name: verdict for name, verdict in verdicts.items() if verdict not in ("clean", "skipped")}
    assert unclean == dict.fromkeys({*leaks, *crashes, *CRASHES, *HANGS}, "failed")
    for name in unclean:
        (finding,) = (each for each in done.result(name)["findings"] if each["fails"])
        assert finding["kind"] == ("leak" if name in leaks else "crash")
        assert ("hung" in (done.result(name)["error"] or "")) == (name in HANGS)
    if has_plugins:
        not_called = done.report["coverage"]["not_called"]
        assert [name for name in not_called if functions()[name].table in ("OrtEpApi", "OrtInteropApi")] == []


@pytest.mark.downloads
@pytest.mark.parametrize(("version", "is_faulty"), [("1.23.2", True), ("1.32.0", False)])
def test_a_registration_that_fails_is_undone_only_by_a_newer_build(witness, version, is_faulty):
    library = downloads.runtime(version)
    twice = subprocess.check_output(witness(library, "registered-twice", plugin=True), text=True)
    assert (twice.count("created"), twice.count("released")) == (2, 1 if is_faulty else 2)
    refused = subprocess.check_output(witness(library, "CreateAllocator", plugin=True), text=True)
    assert refused == f"devices left listed: {int(is_faulty)}\n"
    done = sweep(library, ["plugin-registered-twice", "failing-OrtEpFactory.CreateAllocator"])
    assert [result["verdict"] for result in done.results] == ["failed" if is_faulty else "clean"] * 2
