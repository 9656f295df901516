"""After a kill or a failed allocation: who did it, the limit, the runs in progress, and the advice."""

import json
import signal
import sys

import pytest
from support import inspecting, models
from support.cli import run_ortprobe
from support.processes import wait_until
from support.serving import serving
from support.watching import FIXTURES, assert_clean, linked, marked, watch

from ortprobe.inputs.dimensions import sizes_in_run
from ortprobe.inputs.files import declared_shapes
from ortprobe.report.killed import RunInProgress
from ortprobe.report.kills import peak_cause
from ortprobe.system.out_of_memory import MemoryGroup

LIMIT = 600_000_000
LARGE, SCORES = {"x": [96, 1200, 8]}, 96 * 1200 * 1200 * 4


def program(*arguments):
    return [sys.executable, FIXTURES / "killed.py", inspecting.model_folder(), *arguments]


@pytest.fixture
def cgroup(tmp_path):
    """The environment of a process whose cgroup has a limit, and has seen kills before."""
    (tmp_path / "memory.max").write_text(f"{LIMIT}\n")
    (tmp_path / "memory.events").write_text("oom 9\noom_kill 7\noom_group_kill 0\n")
    return {"ORTPROBE_CGROUPS": str(tmp_path)}


def assert_blames_the_large_run(result, output, marker="large"):
    (run,) = result["killed"]["runs"]
    assert (run["model"], run["input_shapes"]) == ("attention.onnx", LARGE)
    assert run["node"]["op_type"].endswith(("MatMul", "Softmax"))
    assert marked("killed.py", marker) in [(frame["module"], frame["line"]) for frame in run["stack"]]
    assert "[96, 1200, 8]" in output and "a smaller input" in output and "ortprobe profile" in output
    assert "[2, 16, 8]" not in output and "shrinkage" not in output


def test_a_kill_names_the_run_in_progress_and_advises_a_smaller_input(cgroup):
    done = watch(*program("large", "count"), options=["-v"], env=cgroup)
    (result,) = done.results
    assert (done.returncode, result["signal"]) == (3, signal.SIGKILL)
    assert (result["killed"]["out_of_memory"], result["killed"]["limit"]) == (True, LIMIT)
    assert "the out-of-memory killer did it; its limit was 600 MB" in done.stderr
    assert (
        "--dim batch=1..96 --dim length=1200 --fit 600MB" in done.stderr and "no-patterns" not in done.stderr
    )
    assert_blames_the_large_run(result, done.stderr)
    memory = result["memory"]
    assert (memory["cause"], memory["causes"][0]["when"]) == ("larger-input", "peak")
    assert 90e6 < memory["causes"][0]["bytes"] <= memory["peak"]["rss"]


@pytest.mark.slow
def test_a_kill_between_runs_blames_no_run_and_an_old_count_is_no_proof(cgroup):
    (result,) = (done := watch(*program("idle"), env=cgroup)).results
    assert result["killed"] == {"out_of_memory": None, "limit": LIMIT, "runs": [], "refusals": 0}
    assert "is not known" in done.stderr and "smaller input" not in done.stderr


@pytest.mark.slow
def test_a_worker_that_the_kernel_kills_with_its_keeper_names_the_model_that_it_inherited(cgroup):
    done = watch(*program("worker", "count", "keeper"), env=cgroup)
    parent, worker = done.results
    assert (parent["killed"], worker["signal"], worker["killed"]["out_of_memory"]) == (None, 9, True)
    assert_blames_the_large_run(worker, done.stderr)


@pytest.mark.slow
def test_a_kill_in_a_second_run_has_a_node_and_names_the_memory_pattern():
    (result,) = watch(*program("second-run")).results
    (run,) = result["killed"]["runs"]
    assert run["node"] and run["pattern"] >= SCORES / 3
    assert ["no-patterns"] in [cause["settings"] for cause in result["memory"]["causes"]]


@pytest.mark.slow
def test_a_small_run_of_a_c_program_is_named_and_not_blamed():
    done = watch(linked("processes.c"), "killed", "faulty")
    (run,) = done.results[0]["killed"]["runs"]
    assert (run["model"], run["input_shapes"], run["node"]["op_type"]) == (
        "custom.onnx",
        {"x": [1, 64]},
        "Copy",
    )
    assert "run_custom" in [frame["function"] for frame in run["stack"]]
    assert "smaller input" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("allocator", ["arena", "no-arena"])
def test_a_failed_allocation_gets_the_same_answer(allocator):
    done = watch(*program("refused", "too-large", allocator))
    (result,) = done.results
    killed = result["killed"]
    assert (killed["out_of_memory"], killed["limit"], killed["refusals"]) == (True, int(done.stdout), 1)
    assert killed["runs"][0]["refused"] == pytest.approx(SCORES, rel=0.01)
    assert_blames_the_large_run(result, done.stderr, "refused")
    assert done.returncode == 0 and "no leak, but 1 run ran out of memory" in done.stderr


@pytest.mark.slow
def test_a_run_that_fails_otherwise_is_no_refusal():
    assert_clean(done := watch(*program("refused")))
    assert done.results[0]["killed"] is None


@pytest.mark.slow
def test_after_a_kill_of_everything_the_last_report_is_not_clean_and_has_the_runs_beside_it(tmp_path, cgroup):
    path, page = tmp_path / "r.json", tmp_path / "r.html"
    flags = ["--interval", 0.2, "--json", path, "--html", page]

    def shown(file):
        return run_ortprobe("report", file, "--json", tmp_path / "shown.json")

    with serving(program("after-a-report", "everything"), watch=flags, env=cgroup) as server:
        wait_until(lambda: path.exists() and json.loads(path.read_text())["results"])
        assert shown(path).results[0]["killed"] is None
        print(file=server.process.stdin, flush=True)
        assert server.process.wait() == -signal.SIGKILL
    saved = json.loads(path.read_text())
    assert (saved["verdict"], saved["results"][0]["verdict"]) == ("inconclusive", "inconclusive")
    assert "ortprobe: inconclusive" in page.read_text()
    done = wait_until(lambda: (each := shown(path)).results[0]["killed"] and each)
    assert (done.returncode, done.results[0]["killed"]["limit"]) == (3, LIMIT)
    assert_blames_the_large_run(done.results[0], done.stdout)

    restarted = run_ortprobe("watch", *flags, "--", *program("after-a-report"))
    assert restarted.returncode == 0 and "r.killed.json" in restarted.stderr
    assert not (tmp_path / "r.json.runs").exists()
    assert shown(tmp_path / "r.killed.json").results == done.results

    (file,) = (tmp_path / "r.killed.json.runs").glob("*-runs")
    file.write_bytes(b"\xff" * file.stat().st_size)
    assert "cannot be read" in shown(tmp_path / "r.killed.json").stdout


@pytest.mark.slow
@pytest.mark.parametrize("earlier", ["", '{"schema": 1, "verdict": "clean", "results": [{"name": "old"}]}'])
def test_a_kill_before_the_first_interval_leaves_the_runs_and_no_earlier_verdict(tmp_path, earlier):
    path = tmp_path / "r.json"
    if earlier:
        path.write_text(earlier)
    with serving(
        program("after-a-report", "everything"), watch=["--interval", 600, "--json", path]
    ) as server:
        print(file=server.process.stdin, flush=True)
        server.process.wait()
    assert not earlier or json.loads(path.read_text())["verdict"] == "inconclusive"
    command = ["report", path, "--json", tmp_path / "shown.json"]
    done = wait_until(lambda: (each := run_ortprobe(*command)).report and each.results and each)
    assert_blames_the_large_run(done.results[0], done.stdout)


@pytest.mark.slow
def test_two_runs_at_once_are_both_named_and_advised_to_take_turns():
    (result,) = watch(*program("overlapping")).results
    assert [run["input_shapes"] for run in result["killed"]["runs"]] == [LARGE] * 2
    assert result["memory"]["cause"] == "concurrent-runs" and "take turns" in result["memory"]["advice"][0]


@pytest.mark.parametrize(
    ("shape", "given", "flags"),
    [
        (["batch", "seq", 8], [4, 9, 8], "m.onnx --dim batch=1..4 --dim seq=9 --fit SIZE"),
        (["batch", "seq", "seq + 1"], [1, 9, 10], "m.onnx --dim batch=1 --dim seq=1..9 --fit SIZE"),
        ([None, "?", -1], [4, 9, 8], "m.onnx --dim a:0,b:0=1..4 --dim a:1,b:1=9 --dim a:2,b:2=8 --fit SIZE"),
        ([4, 9], [4, 9], "m.onnx"),
        ([4, 9], [4], "m.onnx --dim NAME=LOW..HIGH --fit SIZE"),
    ],
)
def test_the_command_in_the_advice_has_the_models_own_dimensions(tmp_path, shape, given, flags):
    inputs = [models.tensor(name, shape) for name in "ab"]
    path = models.save(models.serialize([], inputs, inputs), tmp_path / "m.onnx")
    run = RunInProgress(
        path="m.onnx", dims=sizes_in_run(declared_shapes(path), dict.fromkeys("ab", given)), bytes=1
    )
    assert peak_cause("larger-input", [run], 0, None).advice[-1].endswith(f"\n  ortprobe profile {flags}")


@pytest.mark.parametrize(
    ("membership", "folder", "counter", "limit"),
    [
        ("0::/slice/unit/leaf", "slice/unit", "memory.events", "memory.max"),
        ("4:memory:/docker/unseen\n0::/", "memory", "memory.oom_control", "memory.limit_in_bytes"),
    ],
)
def test_both_versions_of_cgroups_are_read(tmp_path, monkeypatch, membership, folder, counter, limit):
    monkeypatch.setenv("ORTPROBE_CGROUPS", str(tmp_path))
    (folder := tmp_path / folder).mkdir(parents=True)
    (folder / counter).write_text("oom_kill_disable 0\noom_kill 2\n")
    (folder / limit).write_text(f"{LIMIT}\n")
    group = MemoryGroup(membership)
    assert (group.limit, group.has_killed()) == (LIMIT, False)
    (folder / counter).write_text("oom_kill_disable 0\noom_kill 3\n")
    group.look()
    (folder / counter).unlink()
    (folder / limit).unlink()
    assert (group.limit, group.has_killed()) == (LIMIT, True)
