"""`track`, `probe` and the pytest marker see into `import onnxruntime`."""

import json
import os
import subprocess
import sys

import pytest
from support import build
from support.cli import run_python
from support.watching import FIXTURES, faults, marked, model_folder, place

pytestmark = pytest.mark.slow

SCRIPT = "in_process.py"


def measure(how, act=None, faulty=False):
    env = {"PLUGIN_ACT": act, "PLUGIN_FAULTY": 1 if faulty else None}
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    with model_folder() as folder:
        plugin = build.compile_library("watch/plugin.c")
        return json.loads(run_python(code, FIXTURES / SCRIPT, how, plugin, env=env, cwd=folder))


def assert_names_both_lines(finding, act):
    assert (finding["during"], finding["owner"]) == ("InferenceSession.run", "libplugin.so")
    assert place(finding["stack"]) == marked("plugin.c", act)
    assert marked(SCRIPT, "run") in [place([frame]) for frame in finding["stack"]]


@pytest.mark.parametrize("how", ["track", "track-from-import"])
def test_track_sees_a_plug_ins_handles(how):
    assert measure(how, "handle")["verdict"] == "clean"
    (finding,) = faults(measure(how, "handle", faulty=True))
    assert (finding["kind"], finding["resource"], finding["count"]) == ("leak", "OrtMemoryInfo", 3)
    assert_names_both_lines(finding, "handle")


@pytest.mark.parametrize(
    ("act", "kind", "resource"), [("handle", "leak", "OrtMemoryInfo"), ("heap", "leak", "heap")]
)
def test_probe_sees_lost_handles_and_lost_heap(act, kind, resource):
    assert measure("probe", act)["verdict"] == "clean"
    (finding,) = faults(measure("probe", act, faulty=True))
    assert (finding["kind"], finding["resource"], finding["per_iteration"]["count"]) == (kind, resource, 1)
    assert_names_both_lines(finding, act)


def test_sessions_that_python_keeps_are_growth_at_the_line_that_made_them():
    result = measure("kept-sessions")
    (finding,) = faults(result)
    assert (finding["kind"], finding["evidence"], finding["resource"]) == (
        "growth",
        "rising",
        "InferenceSession",
    )
    assert marked(SCRIPT, "session") == place(finding["stack"])


@pytest.mark.parametrize("how", ["dropped-sessions", "reference-cycles", "python-garbage"])
def test_what_python_frees_late_or_keeps_for_itself_is_not_growth(how):
    result = measure(how)
    assert (result["verdict"], faults(result)) == ("clean", [])


def test_attaching_while_other_threads_load_libraries(tmp_path):
    code = """if True:
        import ctypes, sys, threading
        import ortprobe
        libc, stop = ctypes.CDLL(None), threading.Event()
        libc.dlopen.restype = ctypes.c_void_p

        def churn(path):
            while not stop.is_set():
                libc.dlclose(ctypes.c_void_p(libc.dlopen(path.encode(), 2)))

        threads = [threading.Thread(target=churn, args=(path,), daemon=True) for path in sys.argv[1:]]
        [thread.start() for thread in threads]
        ort = ortprobe.load()
        for _ in range(30):
            with ort.track() as tracker:
                options = ort.api.CreateRunOptions()
            assert tracker.outstanding() == {"OrtRunOptions": 1}
            ort.api.ReleaseRunOptions(options)
        stop.set()
        [thread.join() for thread in threads]
        print("done")
    """
    libraries = [build.compile_library("watch/bystander.c", name=f"libbystander{n}.so") for n in range(3)]
    assert run_python(code, *libraries, timeout=300) == "done\n"


def test_the_tracer_outlives_every_handle_to_it():
    code = """if True:
        import ctypes, os, sys
        import numpy as np, onnxruntime, ortprobe
        with ortprobe.track():
            session = onnxruntime.InferenceSession("matmul.onnx")

        def tracers():
            return {line.split()[-1] for line in open("/proc/self/maps") if "libortprobe" in line}

        (tracer,) = tracers()
        handle = ctypes.CDLL(tracer, os.RTLD_NOLOAD)._handle
        for _ in range(20):
            ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
        session.run(None, {"x": np.ones((1, 64), np.float32)})
        print(tracers() == {tracer})
    """
    with model_folder() as folder:
        assert run_python(code, cwd=folder) == "True\n"


def test_the_pytest_marker():
    env = os.environ | {"PLUGIN": str(build.compile_library("watch/plugin.c"))}
    with model_folder() as folder:
        (folder / "test_user.py").write_text((FIXTURES / "users_tests.py").read_text())
        command = [sys.executable, "-m", "pytest", "-rA", "--show-capture=no", "-p", "no:cacheprovider"]
        output = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout
    outcomes = {line.split()[1]: line.split()[0] for line in output.splitlines() if " test_user.py::" in line}
    assert outcomes == {
        "test_user.py::test_handles[fixed]": "PASSED",
        "test_user.py::test_handles[faulty]": "FAILED",
        "test_user.py::test_memory[fixed]": "PASSED",
        "test_user.py::test_memory[faulty]": "FAILED",
        "test_user.py::test_captured_logs_are_not_growth": "PASSED",
    }, output
    for source, line in [marked("plugin.c", "handle"), marked("plugin.c", "heap")]:
        assert f"{source}:{line}" in output
    assert "InferenceSession.run" in output
    assert f"test_user.py:{marked('users_tests.py', 'run')[1]}" in output


def test_a_probe_of_one_runtime_says_when_it_leaves_out_growth_in_the_package():
    code = """if True:
        import numpy, onnxruntime, ortprobe
        session, kept = onnxruntime.InferenceSession("matmul.onnx"), []
        run = lambda: session.run(None, {"x": numpy.zeros((1, 64), "f")})
        for step in (run, lambda: kept.append(run())):
            (result,) = ortprobe.load().probe(step).results
            print(result.findings, any("ortprobe.probe() sees" in note for note in result.notes))
    """
    with model_folder() as folder:
        assert run_python(code, cwd=folder) == "[] False\n[] True\n"
