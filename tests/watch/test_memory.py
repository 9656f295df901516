"""The parts add up to RSS, and the cause of growth comes with its evidence."""

import ctypes.util
import sys

import pytest
from support import build, downloads, memory_models
from support.cli import run_ortprobe
from support.watching import assert_clean, faults, linked, marked, only_fault, place

SERVICE = build.FIXTURES / "memory" / "service.py"
MEGABYTES = 100 * 2**20
LAYER_BYTES = 64 * 127 * 127 * 4
# Attention's scores, for a batch of 32 and a length of 700.
SCORES = 32 * 700 * 700 * 4


def near(size):
    return pytest.approx(size, rel=0.15)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    for name in ("negate", "attention", "chain"):
        (folder / f"{name}.onnx").write_bytes(getattr(memory_models, name)())
    (folder / "layers.onnx").write_bytes(memory_models.layers(64, 127))
    return folder


def memory_of(done):
    memory = done.results[-1]["memory"]
    for usage in (memory["start"], memory["peak"], memory["end"], *memory["timeline"]):
        assert sum(usage["parts"].values()) == usage["rss"] and min(usage["parts"].values()) >= 0
    assert memory["peak"]["rss"] >= memory["end"]["rss"]
    return memory


def serve(folder, case):
    done = run_ortprobe("watch", "--", sys.executable, SERVICE, case, cwd=folder)
    assert done.returncode == case.endswith("-kept"), done.output
    return done, memory_of(done)


def line(marker):
    return marked("../memory/service.py", marker)


def test_a_healthy_service_is_clean_and_its_books_are_the_kernels(folder):
    done, memory = serve(folder, "healthy")
    assert_clean(done)
    assert (memory["cause"], memory["advice"]) == (None, [])
    assert memory["end"]["rss"] == pytest.approx(int(done.stdout), rel=0.05)
    assert memory["end"]["parts"]["other"] < 0.1 * memory["end"]["rss"]
    assert (done.results[0]["model"], done.results[0]["input_shapes"]) == (
        "attention.onnx",
        {"x": [1, 64, 8]},
    )


@pytest.mark.parametrize("case", ["larger-input", "in-a-worker"])
def test_a_larger_input_is_named_with_its_line(folder, case):
    done, memory = serve(folder, case)
    assert (faults(done), memory["cause"]) == ([], "larger-input")
    assert memory["end"]["parts"]["arena-free"] == near(SCORES)
    assert "x [32, 700, 8]" in done.stderr and "{}:{}".format(*line("attend")) in done.stderr
    assert "add_run_config_entry" in memory["advice"][0]
    assert case == "in-a-worker" or place(memory["sessions"][0]["stack"]) == line("load")


@pytest.mark.slow
def test_runs_at_once(folder):
    done, memory = serve(folder, "concurrent-runs")
    assert (faults(done), memory["cause"]) == ([], "concurrent-runs")
    assert f"{memory['sessions'][0]['most_runs']} runs at once" in done.stderr


@pytest.mark.slow
def test_memory_that_malloc_keeps(folder):
    done, memory = serve(folder, "freed-not-returned")
    assert (faults(done), memory["cause"]) == ([], "freed-not-returned")
    assert memory["end"]["parts"]["allocator-free"] == pytest.approx(20 * LAYER_BYTES, rel=0.25)
    assert "malloc_trim" in memory["advice"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "resource", "marker"),
    [
        ("outputs-kept", "output-array", "outputs_kept"),
        ("views-kept", "output-array", "outputs_kept"),
        ("values-kept", "OrtValue", "values_kept"),
        ("bindings-kept", "IOBinding", "bindings_kept"),
    ],
)
def test_kept_outputs_are_counted_and_sized_at_their_line(folder, case, resource, marker):
    done, memory = serve(folder, case)
    finding = only_fault(done, kind="growth", evidence="rising", resource=resource, count=100)
    assert (finding["bytes"], place(finding["stack"])) == (near(MEGABYTES), line(marker))
    assert (memory["cause"], memory["end"]["parts"]["arena-used"]) == ("outputs-kept", near(MEGABYTES))


@pytest.mark.slow
def test_kept_sessions(folder):
    done, memory = serve(folder, "sessions-kept")
    finding = only_fault(
        done, kind="growth", resource="InferenceSession", count=20, bytes=near(20 * LAYER_BYTES)
    )
    assert (memory["cause"], place(finding["stack"])) == ("sessions-kept", line("load"))
    (session,) = memory["sessions"]
    assert (session["model"], session["count"], session["weights"]) == (
        "layers.onnx",
        20,
        near(20 * LAYER_BYTES),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "cause",
    [
        "larger-input",
        "concurrent-runs",
        "new-shapes",
        "sessions-kept",
        "freed-not-returned",
        "outputs-kept",
        "application",
    ],
)
def test_each_cause_in_c(folder, cause):
    faulty, fixed = (
        run_ortprobe("watch", "--", linked("growing.c"), cause, twin, cwd=folder)
        for twin in ("faulty", "fixed")
    )
    assert (memory_of(faulty)["cause"], faulty.returncode) == (cause, cause.endswith("-kept")), faulty.output
    assert memory_of(faulty)["advice"]
    assert not any(
        "ctypes" in sentence or "run_options." in sentence for sentence in memory_of(faulty)["advice"]
    )
    assert_clean(fixed)
    assert memory_of(fixed)["cause"] is None


def test_the_arena_of_a_session_that_is_released_at_the_end_keeps_its_cause(folder):
    done = run_ortprobe("watch", "--", linked("growing.c"), "released", "faulty", cwd=folder)
    first = memory_of(done)["causes"][0]
    assert (first["cause"], first["when"], first["bytes"]) == ("larger-input", "peak", near(SCORES))


@pytest.mark.slow
def test_check_gives_the_parts_for_a_model(folder):
    (result,) = run_ortprobe("check", "layers.onnx", "--only", "inference", cwd=folder).results
    assert (result["model"], result["memory"]["cause"]) == ("layers.onnx", None)
    assert result["memory"]["end"]["parts"]["weights"] == near(LAYER_BYTES)


@pytest.mark.downloads
def test_the_weights_of_a_real_model():
    (result,) = run_ortprobe("check", downloads.minilm(), "--only", "inference").results
    assert result["memory"]["end"]["parts"]["weights"] == near(downloads.minilm().stat().st_size)


@pytest.mark.downloads
@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal"])
def test_another_malloc_leaves_a_remainder_and_says_so(folder, allocator):
    env = {"LD_PRELOAD": ctypes.util.find_library(allocator)}
    done = run_ortprobe("watch", "--", sys.executable, SERVICE, "larger-input", cwd=folder, env=env)
    memory = memory_of(done)
    assert (memory["cause"], memory["end"]["parts"]["allocator-free"]) == ("larger-input", 0)
    assert allocator.removesuffix("_minimal") in memory["notes"][0] and memory["end"]["parts"]["other"] > 0
