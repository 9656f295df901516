"""Probe scripts, from the file to the result."""

import signal

import pytest
from support import models
from support.cli import run_ortprobe
from support.processes import write_script

pytestmark = pytest.mark.slow

SCRIPT = """
    import contextlib, ctypes, functools, os, sys

    probe_count = 3  # not a function, so not a probe

    def use(ort):
        ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())

    def decorated(function):
        return functools.wraps(function)(lambda *args: function(*args))

    def probe_z_plain(ort):
        use(ort)

    def probe_leaky(ort):
        ort.api.CreateSessionOptions()  # leak

    def probe_generator(ort):
        options = ort.api.CreateSessionOptions()
        yield lambda: use(ort)
        ort.api.ReleaseSessionOptions(options)

    def probe_no_teardown(ort):
        ort.api.CreateSessionOptions()
        yield lambda: use(ort)

    @decorated
    def probe_decorated(ort):
        yield lambda: ort.api.CreateSessionOptions()

    @contextlib.contextmanager
    def probe_context_manager(ort):
        yield lambda: ort.api.CreateSessionOptions()

    def probe_released_at_exit(ort):
        release = ctypes.c_void_p(int(ort.ffi.cast("uintptr_t", ort.raw.ReleaseSessionOptions)))
        options = ctypes.c_void_p(int(ort.ffi.cast("uintptr_t", ort.api.CreateSessionOptions())))
        getattr(ctypes.CDLL(None), "__cxa_atexit")(release, options, None)
        yield lambda: use(ort)

    def probe_raises(ort):
        yield lambda: {}["missing"]  # raises
        print("torn down")
        raise ValueError("a later failure")

    def probe_yields_value(ort):
        yield 42

    def probe_never_yields(ort):
        return
        yield

    def probe_yields_twice(ort):
        yield lambda: use(ort)
        yield lambda: use(ort)

    async def probe_async(ort):
        use(ort)

    def probe_returns_generator(ort):
        return probe_generator(ort)

    def probe_returns_step(ort):
        use(ort)
        return lambda: use(ort)

    def probe_three_parameters(ort, settings, more):
        use(ort)

    def probe_sys_exit(ort):
        use(ort)
        sys.exit(0)

    def probe_os_exit(ort):
        use(ort)
        os._exit(0)

    def probe_fails_at_exit(ort):
        import atexit
        atexit.register(os._exit, 7)
        yield lambda: use(ort)

    def probe_unsupported(ort):
        from ortprobe.errors import UnsupportedError
        raise UnsupportedError("this build has no such thing")

    def probe_crashes(ort):
        print("last words")
        ort.raw.SetIntraOpNumThreads(ort.ffi.cast("OrtSessionOptions*", 8), 1)

    def probe_chatty(ort):
        yield lambda: use(ort)
        os.write(2, b"x" * 1_000_000 + b"\\xff\\x1b[2J\\n")
        print("the end")

    def probe_forks(ort):
        use(ort)
        if os.fork() == 0:
            raise RuntimeError("only in the fork")
        os.wait()
        yield lambda: use(ort)

    def probe_reads_input(ort):
        assert sys.stdin.read() == ""
        use(ort)

    if __name__ == "__main__":
        raise SystemExit("the script was run as a program")
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return write_script(tmp_path_factory.mktemp("script") / "probes.py", SCRIPT)


@pytest.fixture(scope="module")
def done(script):
    return run_ortprobe("run", script, input="for ortprobe, not for a probe")


def line(script, marker):
    return next(number for number, text in enumerate(script.read_text().splitlines(), 1) if marker in text)


def test_results_come_in_the_order_of_definition(done):
    assert [result["name"] for result in done.results][:4] == ["z-plain", "leaky", "generator", "no-teardown"]
    assert len(done.results) == SCRIPT.count("def probe_")
    assert done.returncode == 1


@pytest.mark.parametrize("name", ["z-plain", "generator", "released-at-exit", "forks", "reads-input"])
def test_clean_probes(done, name):
    assert done.result(name)["verdict"] == "clean", done.result(name)


@pytest.mark.parametrize("name", ["leaky", "no-teardown", "decorated", "context-manager"])
def test_leaky_probes(done, name):
    failing = [finding for finding in done.result(name)["findings"] if finding["fails"]]
    assert [(finding["kind"], finding["resource"]) for finding in failing] == [("leak", "OrtSessionOptions")]


def test_a_leak_is_shown_at_the_scripts_line(done, script):
    frame = done.result("leaky")["findings"][0]["stack"][0]
    assert (frame["file"], frame["line"]) == (str(script), line(script, "# leak"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("yields-value", "yielded int, which cannot be called"),
        ("never-yields", "returned before it yielded"),
        ("yields-twice", "yielded twice"),
        ("async", "is async"),
        ("returns-generator", "returned a generator without running it"),
        ("returns-step", "to `yield` it"),
        ("three-parameters", "must take (ort) or (ort, settings)"),
        ("sys-exit", "sys.exit(0) was called"),
        ("os-exit", "exited with status 0 before the probe had finished"),
        ("fails-at-exit", "exited with status 7 after the probe had finished"),
    ],
)
def test_inconclusive_probes_say_why(done, name, reason):
    assert done.result(name)["verdict"] == "inconclusive"
    assert reason in done.result(name)["error"]


def test_a_step_that_raises_is_located_and_torn_down(done, script):
    result = done.result("raises")
    assert result["verdict"] == "inconclusive"
    assert f"KeyError: 'missing' (at {script}:{line(script, '# raises')})" in result["error"]
    assert "output:\ntorn down" in result["notes"]


def test_an_unsupported_probe_is_skipped(done):
    assert done.result("unsupported")["verdict"] == "skipped"
    assert done.result("unsupported")["notes"] == ["this build has no such thing"]


def test_a_crash_names_the_call_and_keeps_the_output(done):
    result = done.result("crashes")
    assert result["signal"] == signal.SIGSEGV
    assert [(f["kind"], f["during"]) for f in result["findings"] if f["fails"]] == [
        ("crash", "SetIntraOpNumThreads")
    ]
    assert "output:\nlast words" in result["notes"]


def test_output_is_capped_and_stays_out_of_the_report_stream(done):
    (note,) = [note for note in done.result("chatty")["notes"] if note.startswith("output:")]
    assert note.endswith("the end") and "earlier bytes left out" in note and len(note) < 5000
    assert len(done.output) < 50_000 and "\x1b[2J" not in done.output


def test_every_result_names_its_build(done, ort):
    for result in done.results:
        assert result["runtimes"] == [{"path": str(ort.path), "version": ort.version}]


@pytest.mark.parametrize(
    ("only", "status"), [("z_plain", 0), ("probe_leaky", 1), ("sys-exit", 3), ("unsupported", 3)]
)
def test_exit_status(script, only, status):
    done = run_ortprobe("run", script, "--only", only)
    assert (done.returncode, len(done.results)) == (status, 1)


def test_iterations(script):
    (result,) = run_ortprobe("run", script, "--only", "leaky", "--iterations", 23).results
    assert result["iterations"] == 23 and result["findings"][0]["count"] >= 23


def test_a_script_gets_its_folder_and_the_settings(tmp_path):
    models.save(models.relu(("batch", 4)), tmp_path / "model.onnx")
    write_script(tmp_path / "my probes" / "helper.py", "ANSWER = 42")
    script = write_script(
        tmp_path / "my probes" / "prøbe.py",
        """
        import helper, ortprobe

        def probe_settings(ort, settings):
            print(helper.ANSWER, settings.models[0], settings.dims, ortprobe.load().path == ort.path)
            yield lambda: ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())
        """,
    )
    done = run_ortprobe("run", script, "--model", "model.onnx", "--dim", "batch=3", cwd=tmp_path)
    assert done.returncode == 0, done.output
    assert "output:\n42 model.onnx {'batch': 3} True" in done.results[0]["notes"]
