"""Published programs run under `watch` with unchanged output."""

import subprocess

import pytest
from elftools.elf.elffile import ELFFile
from support import build, clients, models
from support.watching import (
    FIXTURES,
    assert_clean,
    faults,
    installed_runtime,
    only_fault,
    run_bare,
    watch,
)

pytestmark = pytest.mark.downloads

PACKAGE = "onnxruntime-package-1.32.0"
SYSTEM_PYTHON = "/usr/bin/python3"


def watch_unchanged(*command, env=None):
    done = watch(*command, env=env)
    assert done.stdout == run_bare(*command, env=env) != ""
    assert done.results[-1]["exit_code"] == 0, done.output
    return done


def versions(done):
    return sorted(runtime["version"] for result in done.results for runtime in result["runtimes"])


def test_node_with_every_session_released():
    done = watch_unchanged("node", FIXTURES / "sessions.js", "matmul.onnx", 20, 0, env=clients.node_modules())
    assert_clean(done)
    assert done.results[0]["counts"]["OrtSession"]["created"] == 20


def test_node_sessions_left_unreleased_are_counted_exactly():
    done = watch_unchanged("node", FIXTURES / "sessions.js", "matmul.onnx", 20, 7, env=clients.node_modules())
    (sessions,) = [finding for finding in faults(done) if finding["resource"] == "OrtSession"]
    assert (sessions["kind"], sessions["count"], sessions["owner"]) == ("leak", 7, "onnxruntime_binding.node")
    assert {finding["owner"] for finding in faults(done)} == {"onnxruntime_binding.node"}


def test_the_python_package_with_extensions(tmp_path):
    model = models.save(clients.upper_case_model(), tmp_path / "upper.onnx")
    env = clients.packages("3.11", PACKAGE, "onnxruntime-extensions-0.15.2")
    done = watch_unchanged(clients.python("3.11"), FIXTURES / "extensions_app.py", model, 40, env=env)
    # The library keeps two domains for each registration, until the process exits.
    facts = [(f["resource"], f["count"], f["kind"], f["held_until"], f["at_fault"]) for f in done.failing]
    assert facts == [("OrtCustomOpDomain", 40, "growth", "exit", "plugin")] * 2


def test_sherpa_onnx_keeps_its_own_runtime_beside_the_packages(tmp_path):
    model = models.save(clients.speech_model(), tmp_path / "speech.onnx")
    env = clients.packages("3.11", PACKAGE, "sherpa-onnx", "sherpa-onnx-core")
    done = watch_unchanged(clients.python("3.11"), FIXTURES / "sherpa_app.py", model, env=env)
    assert_clean(done)
    assert versions(done) == ["1.28.2", "1.32.0"]
    assert done.results[0]["counts"]["OrtSession"]["created"] == 1


def test_onnxruntime_genai(tmp_path):
    env = clients.packages("3.11", PACKAGE, "onnxruntime-genai")
    command = [clients.python("3.11"), FIXTURES / "genai_app.py", clients.counting_model(tmp_path)]
    done = watch_unchanged(*command, env=env)
    assert_clean(done)
    assert done.results[0]["counts"]["OrtSession"]["created"] >= 1


def test_the_hidden_table_of_an_old_python_package():
    env = clients.packages("3.10", "onnxruntime-package-1.16.3") | {"PLUGIN_ACT": "handle"}
    command = [
        clients.python("3.10"),
        FIXTURES / "package_app.py",
        50,
        build.compile_library("watch/plugin.c"),
    ]
    assert_clean(watch_unchanged(*command, env=env))
    done = watch(*command, env=env | {"PLUGIN_FAULTY": 1})
    only_fault(done, kind="leak", resource="OrtMemoryInfo", count=50, during="InferenceSession.run")
    assert versions(done) == ["1.16.3"]


def test_the_system_python_is_not_position_independent():
    with open(SYSTEM_PYTHON, "rb") as file:
        assert ELFFile(file)["e_type"] == "ET_EXEC", "the next tests need Debian's or Ubuntu's python3"


def test_ctypes_under_the_system_python():
    code = """if True:
        import ctypes, sys
        table = ctypes.POINTER(ctypes.c_void_p)
        library = ctypes.CDLL(sys.argv[1])
        library.OrtGetApiBase.restype = table
        api = ctypes.CFUNCTYPE(table, ctypes.c_uint32)(library.OrtGetApiBase()[0])(1)
        print(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(api[0])(1, b"lost") != 0)
    """
    done = watch_unchanged(SYSTEM_PYTHON, "-c", code, installed_runtime())
    only_fault(done, kind="leak", resource="OrtStatus", count=1, created_by="CreateStatus")


def test_the_python_package_under_the_system_python():
    version = subprocess.check_output([SYSTEM_PYTHON, "--version"], text=True).strip()
    if not version.startswith("Python 3.11."):
        pytest.skip(f"the pinned wheels are for Debian 12's Python 3.11, and this system has {version}")
    env = clients.packages("3.11", PACKAGE) | {"PLUGIN_ACT": "heap"}
    command = [SYSTEM_PYTHON, FIXTURES / "package_app.py", 300, build.compile_library("watch/plugin.c")]
    assert_clean(watch_unchanged(*command, env=env))
    done = watch(*command, env=env | {"PLUGIN_FAULTY": 1})
    only_fault(done, kind="leak", resource="heap", count=300, during="InferenceSession.run")
