"""--max-peak, --max-growth and the `ort_memory` marker fail on too much memory, and print the causes."""

import sys

import pytest
from support import models, pasting
from support.cli import run_ortprobe
from support.processes import write_script
from support.pytest_runs import run_pytest

from ortprobe.report.alike import AlikeResults
from ortprobe.report.budget import Budget
from ortprobe.report.data import Report, Result
from ortprobe.report.memory import Memory, Usage
from ortprobe.report.policy import make_report

ROWS = 6000
SCORES = ROWS * ROWS * 4


def result(start, peak, end, own=0):
    return Result(
        "a", memory=Memory(Usage(peak, {}, own=own), Usage(end, {}, own=own), start=Usage(start, {}))
    )


def over(budget, measured):
    return {finding.resource: finding.bytes for finding in budget.checked(measured).findings}


def test_what_exceeds_a_budget():
    budget = Budget(max_peak=500, max_growth=100)
    assert over(budget, result(100, 500, 200)) == {}
    assert over(budget, result(100, 501, 200)) == {"peak": 501}
    assert over(budget, result(100, 500, 201)) == {"growth": 101}
    assert over(budget, result(100, 550, 250, own=50)) == {}
    assert budget.checked(Result("unread")).verdict == "inconclusive"
    assert Budget().checked(Result("unread")).verdict == "clean"


@pytest.mark.parametrize(("peak", "standing"), [(1090, "known"), (1110, "worse")])
def test_a_baseline_excuses_only_about_as_much_as_it_had(peak, standing):
    old, new = (Budget(max_peak=500).checked(result(0, each, 0)) for each in (1000, peak))
    (finding,) = make_report([new], baseline=Report([old])).findings
    assert finding.baseline == standing


def test_the_highest_of_many_alike_processes_is_the_one_that_is_checked():
    alike = AlikeResults(most=2)
    for order, peak in enumerate((100, 900, 100, 100)):
        alike.add(order, result(0, peak, 0))
    assert [over(Budget(max_peak=500), each) for each in alike.by_order().values()] == [{"peak": 900}]


@pytest.fixture
def folder(tmp_path):
    models.save(pasting.attention(), tmp_path / "attention.onnx")
    return tmp_path


SERVE = f"""
    import numpy as np, onnxruntime

    def load():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession("attention.onnx", options)

    def serve(session, rows={ROWS}):
        for each in (8, rows, 8):
            session.run(None, {{"x": np.ones((each, 64), "f")}})
"""


@pytest.mark.slow
def test_watch_fails_on_a_peak_that_is_gone_again(folder):
    write_script(folder / "app.py", f"{SERVE}\n    import sys; serve(load(), int(sys.argv[1]))")
    flags = ("--max-peak", "170MB", "--max-growth", "50MB", "--", sys.executable, "app.py")
    done = run_ortprobe("watch", *flags, ROWS, cwd=folder)
    (finding,) = done.failing
    assert (done.returncode, finding["kind"], finding["resource"]) == (1, "over-budget", "peak")
    assert (finding["budget"], finding["bytes"]) == (170e6, pytest.approx(SCORES + 65e6, rel=0.15))
    assert f"x [{ROWS}, 64]" in done.stderr
    assert run_ortprobe("watch", *flags, 100, cwd=folder).returncode == 0


@pytest.mark.slow
def test_a_peak_that_the_tracer_did_not_see_fails_too(folder):
    write_script(folder / "app.py", f"\n    b'x' * 250_000_000{SERVE}\n    serve(load(), 8)")
    (finding,) = run_ortprobe(
        "watch", "--max-peak", "170MB", "--", sys.executable, "app.py", cwd=folder
    ).failing
    assert finding["bytes"] > 200e6 and "before ONNX Runtime was loaded" in finding["detail"]


@pytest.mark.slow
def test_check_and_run_have_budgets(folder):
    flags = ("--max-peak", "170MB", "--iterations", 3)
    done = run_ortprobe(
        "check", "attention.onnx", "--only", "inference", "--dim", f"rows={ROWS}", *flags, cwd=folder
    )
    assert (done.returncode, [finding["kind"] for finding in done.failing]) == (1, ["over-budget"])

    probes = """
        def probe_large(ort):
            with ort.session("attention.onnx", threads=1) as session:
                yield lambda: session.run({"x": __import__("numpy").ones((%d, 64), "f")})

        def probe_small(ort):
            yield lambda: ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())
    """
    write_script(folder / "probes.py", probes % ROWS)
    done = run_ortprobe("run", "probes.py", *flags, cwd=folder)
    assert [each["verdict"] for each in done.results] == ["failed", "clean"], done.output
    assert f"x [{ROWS}, 64]" in done.stdout


MARKED = """
    import pytest

    @pytest.fixture
    def session():
        return load()

    @pytest.mark.ort_memory(max_peak="50MB")
    def test_peak():
        serve(load())

    @pytest.mark.no_ort_leaks
    @pytest.mark.ort_memory(max_peak=50e6, max_growth="30MB")
    def test_small_after_large(session):
        serve(session, 100)

    @pytest.mark.ort_memory(max_growth="50MB")
    def test_growth(session):
        serve(session)

    @pytest.mark.ort_memory(max_growth="50MB")
    def test_given_back():
        serve(load())

    @pytest.mark.ort_memory(max_peak="lots")
    def test_bad_size():
        pass

    @pytest.mark.ort_memory
    def test_no_size():
        pass
"""


@pytest.mark.slow
def test_the_marker(folder):
    run = run_pytest(folder, SERVE + MARKED)
    passed = {name for name, outcome in run.outcomes.items() if outcome == "passed"}
    assert passed == {"small_after_large", "given_back"}, run.output
    for name in ("peak", "growth"):
        assert f"over-budget: the {name} is" in run.messages[name]
        assert f"x [{ROWS}, 64]" in run.messages[name] and "to lower" in run.messages[name]
    assert '"500MB"' in run.messages["bad_size"] and "keywords" in run.messages["no_size"]
