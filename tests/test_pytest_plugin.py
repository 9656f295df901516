"""The plug-in, in real pytest runs of its own."""

import re
import shutil

import pytest
from support import models
from support.build import ROOT, compile_library
from support.pytest_runs import run_pytest

MARKED = """
    import ctypes, unittest
    import pytest, ortprobe

    checked = pytest.mark.no_ort_leaks

    @pytest.fixture
    def options(ort):
        options = ort.api.CreateSessionOptions()
        yield options
        ort.api.ReleaseSessionOptions(options)

    @checked
    def test_clean(ort):
        ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())

    @checked
    def test_leaky(ort):
        ort.api.CreateSessionOptions()

    def test_unmarked(ort):
        ort.api.CreateSessionOptions()

    @checked
    def test_fixture_is_outside(ort, options):
        ort.api.SetIntraOpNumThreads(options, 1)

    @checked
    def test_cycle_is_collected(ort):
        class Owner:
            def __del__(self):
                ort.api.ReleaseSessionOptions(self.options)
        owner = Owner()
        owner.options, owner.cycle = ort.api.CreateSessionOptions(), owner

    @checked
    def test_own_failure(ort):
        ort.api.CreateSessionOptions()
        assert 1 == 2

    @checked
    def test_skips(ort):
        ort.api.CreateSessionOptions()
        pytest.skip()

    @checked(repeat=3)
    def test_skips_repeated(ort):
        pytest.skip()

    @checked
    @pytest.mark.xfail(raises=ortprobe.LeakError, strict=True)
    def test_known_leak(ort):
        ort.api.CreateSessionOptions()

    @checked(suppress={"resource": "OrtSessionOptions"})
    def test_suppressed(ort):
        ort.api.CreateSessionOptions()

    @checked(suppress={"resource": "OrtValue"})
    def test_wrongly_suppressed(ort):
        ort.api.CreateSessionOptions()

    def grow(ort, options, keys=iter(range(10**9))):
        ort.api.AddSessionConfigEntry(options, f"key {next(keys)}", "value")

    @checked
    def test_growth_once(ort, options):
        grow(ort, options)

    @checked(repeat=20)
    def test_growth_repeated(ort, options):
        grow(ort, options)

    @checked(repeat=20, fail_on="leak")
    def test_growth_allowed(ort, options):
        grow(ort, options)

    @checked(repeat=20)
    def test_steady(ort, options):
        ort.api.SetSessionLogId(options, "a name long enough to be allocated")

    @checked(repeat=0)
    def test_bad_repeat():
        pass

    @checked(repaet=3)
    def test_bad_keyword():
        pass

    class TestOldStyle(unittest.TestCase):
        def setUp(self):
            self.api = ortprobe.load().api

        @checked
        def test_unit_leaky(self):
            self.api.CreateSessionOptions()

        @checked(repeat=3)
        def test_unit_clean(self):
            self.addCleanup(self.api.ReleaseSessionOptions, self.api.CreateSessionOptions())

        @checked(repeat=3)
        def test_unit_own_failure(self):
            self.api.CreateSessionOptions()
            self.assertEqual(1, 2)

        @checked
        def test_unit_skips(self):
            self.api.CreateSessionOptions()
            self.skipTest("no")

    class TestAsynchronous(unittest.IsolatedAsyncioTestCase):
        @checked(repeat=3)
        async def test_async_clean(self):
            api = ortprobe.load().api
            api.ReleaseSessionOptions(api.CreateSessionOptions())

        @checked(repeat=3)
        async def test_async_leaky(self):
            ortprobe.load().api.CreateSessionOptions()
"""


@pytest.fixture(scope="module", params=[[], ["-n", "2"]], ids=["one process", "xdist"])
def marked(request, tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("marked"), MARKED, *request.param)


@pytest.mark.slow
def test_outcomes(marked):
    assert marked.outcomes == {
        "clean": "passed",
        "leaky": "failure",
        "unmarked": "passed",
        "fixture_is_outside": "passed",
        "cycle_is_collected": "passed",
        "own_failure": "failure",
        "skips": "skipped",
        "skips_repeated": "skipped",
        "known_leak": "xfail",
        "suppressed": "passed",
        "wrongly_suppressed": "failure",
        "growth_once": "passed",
        "growth_repeated": "failure",
        "growth_allowed": "passed",
        "steady": "passed",
        "bad_repeat": "failure",
        "bad_keyword": "failure",
        "unit_leaky": "failure",
        "unit_clean": "passed",
        "unit_own_failure": "failure",
        "unit_skips": "skipped",
        "async_clean": "passed",
        "async_leaky": "failure",
    }, marked.output


def test_a_leak_is_plain_text_without_a_traceback(marked):
    first, *rest = marked.messages["leaky"].splitlines()
    assert first.startswith("leak: 1 OrtSessionOptions")
    assert re.search(r"created by CreateSessionOptions at \S*test_it.py:18", rest[0])
    assert "ReleaseSessionOptions" in "".join(rest) and len(rest) < 6
    assert re.search(r"FAILED test_it.py::test_leaky - .*leak: 1 Ort", marked.output)


@pytest.mark.parametrize("name", ["own_failure", "unit_own_failure"])
def test_a_failed_test_keeps_its_own_failure(marked, name):
    assert re.search("1 [=!]= 2", marked.messages[name]) and "leak:" not in marked.messages[name]


def test_bad_marker_arguments_are_named(marked):
    assert "repeat cannot be 0" in marked.messages["bad_repeat"]
    assert "does not take repaet=" in marked.messages["bad_keyword"]


def test_the_summary_counts_suppressions(marked):
    assert "1 finding suppressed, 1 unused suppression\n" in marked.output


def test_the_example_in_the_manual_passes(tmp_path):
    manual = (ROOT / "docs" / "pytest.md").read_text()
    run = run_pytest(tmp_path, re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    assert run.outcomes == {"options": "passed", "tensor": "passed"}, run.output


def test_it_does_nothing_until_asked(tmp_path):
    source = """
        import sys

        def test_untouched():
            assert {name for name in sys.modules if "ortprobe." in name} == {"ortprobe.pytest_plugin"}
            assert "cffi" not in sys.modules and "numpy" not in sys.modules
    """
    run = run_pytest(tmp_path, source)
    assert run.returncode == 0 and "ortprobe:" not in run.output, run.output


@pytest.mark.slow
def test_with_no_runtime_only_the_marker_fails(tmp_path):
    source = """
        import pytest

        def test_unrelated():
            pass

        @pytest.mark.no_ort_leaks
        def test_marked():
            pass

        def test_loads_and_leaks():
            import ortprobe
            ortprobe.load().api.CreateSessionOptions()
    """
    run = run_pytest(tmp_path, source, "--ortprobe")
    assert run.outcomes == {"unrelated": "passed", "marked": "failure", "loads_and_leaks": "failure"}
    assert "inconclusive" in run.messages["marked"] and "OrtSessionOptions" in run.messages["loads_and_leaks"]


@pytest.mark.slow
@pytest.mark.parametrize(("domain", "outcome"), [("test.faulty", "failure"), ("test.fixed", "passed")])
def test_a_first_import_of_onnxruntime_inside_the_test_is_covered(tmp_path, domain, outcome):
    models.save(models.custom_op(domain, "Allocator"), tmp_path / "model.onnx")
    source = f"""
        import pytest

        @pytest.mark.no_ort_leaks(suppress={{"resource": "OrtCustomOpDomain"}})
        def test_plugin():
            import numpy, onnxruntime
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library({str(compile_library("ops.c"))!r})
            onnxruntime.InferenceSession("model.onnx", options).run(None, dict(x=numpy.zeros(4, "f")))
    """
    run = run_pytest(tmp_path, source)
    assert run.outcomes == {"plugin": outcome}, run.output
    assert ("KernelContext_GetAllocator" in run.messages["plugin"]) == (outcome == "failure")


@pytest.mark.slow
def test_each_build_runs_the_tests_that_use_ort(tmp_path, ort):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        shutil.copy(ort.path, tmp_path / name)
    source = """
        import pytest

        @pytest.fixture(scope="module")
        def folder(ort):
            return ort.path.parent.name

        def test_build(folder):
            assert folder == "new"

        def test_other():
            pass
    """
    run = run_pytest(tmp_path, source, "--ort-lib=old", "--ort-lib=new", "--ort-lib=./new")
    assert run.outcomes == {
        f"build[{ort.version}-old]": "failure",
        f"build[{ort.version}-new]": "passed",
        "other": "passed",
    }, run.output


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_suppressions_come_from_files_and_pyproject(tmp_path, workers):
    (tmp_path / "pyproject.toml").write_text('[[tool.ortprobe.suppress]]\nresource = "OrtRunOptions"\n')
    (tmp_path / "known.toml").write_text(
        '[[suppress]]\nresource = "OrtSessionOptions"\n[[suppress]]\nowner = "libgone.so"\n'
    )
    source = """
        def test_session_options(ort):
            ort.api.CreateSessionOptions()

        def test_run_options(ort):
            ort.api.CreateRunOptions()

        def test_domain(ort):
            ort.api.CreateCustomOpDomain("my.ops")
    """
    run = run_pytest(tmp_path, source, "--ortprobe", "--ort-suppress=known.toml", "-n", workers)
    assert run.outcomes == {"session_options": "passed", "run_options": "passed", "domain": "failure"}
    assert "3 tests checked for ONNX Runtime leaks, 2 findings suppressed, 1 unused" in run.output
    assert re.findall(r"unused suppression: (.*?) \(", run.output) == ['owner = "libgone.so"']


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--ort-lib", "--ort-suppress"])
def test_a_missing_file_is_refused_before_any_test(tmp_path, option):
    run = run_pytest(tmp_path, "def test_nothing(): pass", f"{option}=gone")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "gone" in run.output and "Traceback" not in run.output and run.outcomes == {}
