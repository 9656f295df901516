"""`--valgrind` on real runtimes, and valgrind's leak counts as a second opinion on ortprobe's."""

import os
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest
from support import build, downloads, models
from support.cli import run_ortprobe

pytestmark = pytest.mark.downloads

OPS = "valgrind/memory_ops.c"
FAULTS = {
    "Uninitialised": ("Conditional jump or move depends on uninitialised value", "allocated"),
    "Overflow": ("Invalid write of size 1", "allocated"),
    "Stale": ("Invalid read of size 4", "freed"),
}


def current_valgrind():
    return {"PATH": f"{downloads.valgrind().parent}{os.pathsep}{os.environ['PATH']}"}


def check_operators(tmp_path, library):
    """One model with all the operators, because a child takes most of a minute to start under memcheck."""
    ends = ["x", "a", "b", "y"]
    nodes = [
        models.helper.make_node(name, [ends[i]], [ends[i + 1]], domain="test.ops")
        for i, name in enumerate(FAULTS)
    ]
    graph = models.serialize(
        nodes, [models.tensor("x", [4])], [models.tensor("y", [4])], domains=["test.ops"]
    )
    model = models.save(graph, tmp_path / "model.onnx")
    return run_ortprobe(
        "check", model, "--custom-ops", library, "--only", "inference", "--valgrind", env=current_valgrind()
    )


def test_each_memory_error_of_a_custom_operator_is_one_finding(tmp_path):
    library = build.compile_library(OPS)
    done = check_operators(tmp_path, library)
    assert done.returncode == 1, done.output
    assert len(done.failing) == len(FAULTS), done.output
    by_line = {finding["stack"][0]["line"]: finding for finding in done.failing}
    for name, (words, action) in FAULTS.items():
        finding = by_line[build.line_of(OPS, f"fault: {name}")]
        assert (finding["kind"], finding["during"], finding["owner"]) == ("memory-error", "Run", library.name)
        assert finding["count"] >= done.results[0]["iterations"]
        assert finding["detail"].startswith(words)
        assert words in done.output
        origin = finding["other_action"], finding["other_stack"][0]["line"]
        assert origin == (action, build.line_of(OPS, f"origin: {name}"))
        modules = {frame["module"] for frame in finding["stack"]}
        assert {module.partition(".")[0] for module in modules} == {"libmemory_ops", "libonnxruntime"}
        assert all(frame["offset"] for frame in finding["stack"])


def test_the_fixed_operators_are_clean(tmp_path):
    done = check_operators(tmp_path, build.compile_library(OPS, defines=["FIXED=1"]))
    assert (done.returncode, done.failing) == (0, []), done.output


# The steps of the default `check` in one child. As separate probes they take a quarter of an hour.
ALL_DEFAULT_PROBES = """
import importlib
from ortprobe import probes
from ortprobe.probes.child import as_step

def probe_all(ort):
    for planned in probes.plan(probes.Settings(), []):
        function = getattr(importlib.import_module(planned.source), planned.function)
        with as_step(function, planned.function, ort, planned.settings) as step:
            step()
    yield lambda: None
"""


@pytest.mark.parametrize("build_of", ["conda-forge", "distribution"])
def test_the_default_probes_raise_no_false_alarm(tmp_path, build_of):
    """Debian 12's valgrind 3.19 reports reads in the loader and overlapping copies in ORT."""
    (tmp_path / "all.py").write_text(ALL_DEFAULT_PROBES)
    environment = current_valgrind() if build_of == "conda-forge" else {"PATH": os.defpath}
    done = run_ortprobe("run", tmp_path / "all.py", "--valgrind", env=environment, timeout=1800)
    assert (done.returncode, done.failing) == (0, []), done.output


# Neither program attaches the tracer, so the two tools share no measurement.
REPEATS = 7
PRELUDE = """
import sys
from pathlib import Path
from ortprobe.api.library import open_library
library, subject, repeats = open_library(Path(sys.argv[1])), sys.argv[2], range(int(sys.argv[3]))
"""
REGISTER = """
api = library.api
env = api.CreateEnv(3, "test")
for _ in repeats:
    options = api.CreateSessionOptions()
    api.RegisterCustomOpsLibrary(options, subject)
    api.ReleaseSessionOptions(options)
api.ReleaseEnv(env)
"""
INFER = """
from ortprobe.api.session import Session
with Session(library, subject, arena=False) as session:
    for _ in repeats:
        session.run(session.example_inputs())
"""


def lost_per_repeat(tmp_path, code, runtime, subject):
    """The bytes that valgrind finds definitely lost, directly and indirectly, by each repeat."""
    xml = tmp_path / "leaks.xml"
    memcheck = [downloads.valgrind(), "--xml=yes", f"--xml-file={xml}"]
    options = ["--show-leak-kinds=all", "--num-callers=5", "--undef-value-errors=no", "--read-inline-info=no"]
    program = [sys.executable, "-c", PRELUDE + code, runtime, subject, str(REPEATS)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "DEBUGINFOD_URLS": ""}
    subprocess.run([*memcheck, *options, *program], env=environment, check=True)
    # Stale pointers make some blocks of a stack "possibly lost" or "reachable", so count blocks of all kinds.
    blocks, lost_each = Counter(), {}
    for error in ElementTree.parse(xml).iter("error"):
        if error.findtext("kind").startswith("Leak_"):
            stack = tuple(address.text for address in error.iter("ip"))
            count = int(error.findtext("xwhat/leakedblocks"))
            blocks[stack] += count
            in_runtime = any(module.text == str(runtime.resolve()) for module in error.iter("obj"))
            if in_runtime and error.findtext("kind") == "Leak_DefinitelyLost":
                lost_each[stack] = int(error.findtext("xwhat/leakedbytes")) / count
    return sum(size * (blocks[stack] // REPEATS) for stack, size in lost_each.items())


def leaked_per_iteration(*arguments):
    done = run_ortprobe("check", *arguments)
    (finding,) = done.failing
    assert finding["kind"] == "leak"
    return finding["per_iteration"]["bytes"]


def test_bytes_equal_valgrinds_for_the_extensions_leak(tmp_path):
    runtime, library = downloads.runtime("1.32.0"), downloads.extensions("0.4.2")
    ours = leaked_per_iteration("--lib", runtime, "--custom-ops", library, "--only", "custom-ops")
    assert ours == lost_per_repeat(tmp_path, REGISTER, runtime, library) > 0


def test_bytes_equal_valgrinds_for_the_qgemm_leak(tmp_path):
    runtime, model = downloads.runtime("1.14.0"), models.save(models.qgemm(), tmp_path / "qgemm.onnx")
    ours = leaked_per_iteration(model, "--lib", runtime, "--only", "inference-no-arena")
    assert ours == lost_per_repeat(tmp_path, INFER, runtime, model) > 0
