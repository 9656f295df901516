"""A baseline excuses what it already holds, through rebuilds, and nothing else."""

import pytest
from support.reports import domain_leak, double_release, heap_leak, result

from ortprobe.report.data import Frame, Rate, Report
from ortprobe.report.identity import stable_module
from ortprobe.report.policy import make_report


def standings(before, now):
    report = make_report(now, baseline=Report(before))
    assert all(finding.fails == (finding.baseline != "known") for finding in report.findings)
    return [finding.baseline for finding in report.findings]


def at(line, function="RegisterCustomOps", file="/src/ops.cc", offset=None, **changes):
    return domain_leak(stack=(Frame("libmyops.so", function, file, line, offset),), **changes)


def inside(*frames, each=8192):
    """A leak in a stripped ORT. A frame is an offset, or an offset and a name."""
    pairs = [frame if isinstance(frame, tuple) else (frame, None) for frame in frames]
    stack = tuple(Frame("libonnxruntime.so.1.14.0", name, offset=offset) for offset, name in pairs)
    return heap_leak(each=each, stack=stack)


COMPUTE = "onnxruntime::Gemm<float>::Compute"
ONCE = {"per_iteration": None, "count": 1, "bytes": 312}
CASES = {
    "unchanged": ([at(41)], [at(41)], ["known"]),
    "another version": ([heap_leak("1.12.1", 0x100)], [heap_leak("1.14.0", 0x900)], ["known"]),
    "lines and folders moved": ([at(41)], [at(77, file="/ci/42/ops.cc")], ["known"]),
    "a built-in probe moved": (
        [at(100, "status", "/lib/ortprobe/probes/sweep/callbacks/bench.py")],
        [at(108, "fail", "/lib/ortprobe/commands/sweep/callbacks/harness.py")],
        ["known"],
    ),
    "a user's probe is another": (
        [at(1, "a", "/src/probes/a.py")],
        [at(1, "b", "/src/probes/b.py")],
        ["new"],
    ),
    "optimised": ([at(41)], [at(41, "RegisterCustomOps.isra.0")], ["known"]),
    "stripped": ([at(41)], [at(None, None, None, 0x40)], ["known"]),
    "named since": ([inside(1, 2)], [inside((1, COMPUTE), 2)], ["known"]),
    "named since, and not taken for each other": (
        [inside(1, 2, each=64), inside(1, 3)],
        [inside(1, (2, COMPUTE), each=128), inside(1, (3, COMPUTE), each=64)],
        ["worse", "known"],
    ),
    "another kernel": ([inside((1, COMPUTE))], [inside((9, "onnxruntime::Relu::Compute"))], ["new"]),
    "a slot moved": (
        [inside((1, "onnxruntime::Conv::{virtual#5}"))],
        [inside((9, "onnxruntime::Conv::{virtual#6}"))],
        ["known"],
    ),
    "more iterations": ([heap_leak()], [heap_leak(iterations=500)], ["known"]),
    "smaller": ([heap_leak()], [heap_leak(each=64)], ["known"]),
    "a handle's size follows the runtime": ([at(41)], [at(41, per_iteration=Rate(1, 328))], ["known"]),
    "uneven rate": ([at(41, per_iteration=Rate(0.2))], [at(41, per_iteration=Rate(0.25))], ["known"]),
    "misuse in a longer run": ([double_release(count=8)], [double_release(count=80)], ["known"]),
    "loop unrolled": ([at(41, per_iteration=Rate(2))], [at(41, offset=1), at(41, offset=2)], ["known"] * 2),
    "stripped stacks folded": (
        [heap_leak(offset=1), heap_leak(offset=2)],
        [heap_leak(offset=3, per_iteration=Rate(2, 16384))],
        ["known"],
    ),
    "leak became growth": ([at(41)], [at(41, kind="growth")], ["known"]),
    "growth became a leak": ([at(41, kind="growth")], [at(41)], ["worse"]),
    "an older baseline": ([at(41)], [at(41, evidence="lost")], ["known"]),
    "older growth proves lost": ([at(41, kind="growth")], [at(41, evidence="lost")], ["known"]),
    "older growth was given back": (
        [at(41, kind="growth", held_until="exit", evidence="rising")],
        [at(41, evidence="lost")],
        ["worse"],
    ),
    "rising became lost": ([at(41, kind="growth", evidence="rising")], [at(41, evidence="lost")], ["worse"]),
    "an accepted leak": ([at(41, evidence="outstanding")], [at(41, evidence="lost")], ["known"]),
    "a singleton that passed is lost": (
        [at(41, evidence="outstanding", fails=False)],
        [at(41, evidence="lost")],
        ["worse"],
    ),
    "larger": ([heap_leak()], [heap_leak(each=10_000)], ["worse"]),
    "faster": ([at(41, per_iteration=Rate(10))], [at(41, per_iteration=Rate(11))], ["worse"]),
    "faster in a shorter run": ([heap_leak(iterations=99)], [heap_leak(each=16384)], ["worse"]),
    "once became always": ([at(41, **ONCE)], [at(41)], ["worse"]),
    "once became twice": ([at(41, **ONCE)], [at(41, **ONCE | {"count": 2})], ["worse"]),
    "another function": ([at(41)], [at(41, "CreateKernel")], ["new"]),
    "another type": ([at(41)], [at(41, resource="OrtValue")], ["new"]),
    "another owner": ([at(41)], [at(41, owner="libother.so")], ["new"]),
    "was only retained": ([heap_leak(kind="retained", fails=False)], [heap_leak()], ["new"]),
    "a second in the same function": ([at(41)], [at(60), at(43)], ["new", "known"]),
    "a small one beside a large one": (
        [heap_leak(offset=1)],
        [heap_leak(offset=8, each=1), heap_leak(offset=9)],
        ["new", "known"],
    ),
    "a tenth more memory": ([heap_leak(each=1000)], [heap_leak(each=1090)], ["known"]),
    "over a tenth more": ([heap_leak(each=1000)], [heap_leak(each=1110)], ["worse"]),
    "a handle half as large again": (
        [at(1, per_iteration=Rate(1, 100))],
        [at(1, per_iteration=Rate(1, 149))],
        ["known"],
    ),
    "a larger handle still": (
        [at(1, per_iteration=Rate(1, 100))],
        [at(1, per_iteration=Rate(1, 151))],
        ["worse"],
    ),
    "every third for every fourth": (
        [at(1, per_iteration=Rate(1 / 4, 0))],
        [at(1, per_iteration=Rate(1 / 3, 0))],
        ["known"],
    ),
    "more often than that": (
        [at(1, per_iteration=Rate(1 / 4, 0))],
        [at(1, per_iteration=Rate(0.34, 0))],
        ["worse"],
    ),
    "a second misuse": ([double_release()], [double_release(), double_release(stack=())], ["known", "new"]),
}


@pytest.mark.parametrize(("before", "now", "expected"), CASES.values(), ids=CASES)
def test_findings(before, now, expected):
    assert standings([result("p", *before)], [result("p", *now, version="1.33.0")]) == expected


def test_a_probe_is_compared_with_itself_wherever_its_model_lies():
    before = [result("inference[/a/m.onnx]", at(41))]
    assert standings(before, [result("inference[/b/c/m.onnx]", at(41)), result("session", at(41))]) == [
        "known",
        "new",
    ]


def test_a_build_is_compared_with_itself_where_the_baseline_has_it():
    before = [result("p", heap_leak(), version="1.14.0"), result("p", version="1.15.1")]
    now = [result("p", heap_leak(version), version=version) for version in ("1.14.0", "1.15.1")]
    assert standings(before, now) == ["known", "new"]


def test_a_watched_program_is_found_under_another_pid():
    before = [result("/old/server --port 1", pid=10), result("/old/server --port 1", at(41), pid=11)]
    now = [result("./server --port 2", at(41), pid=99), result("./client", at(41), pid=100)]
    assert standings(before, now) == ["known", "new"]


@pytest.mark.parametrize(
    ("name", "stable"),
    [
        ("/opt/libonnxruntime.so.1.14.0", "libonnxruntime"),
        ("_ortcustomops.cpython-38-x86_64-linux-gnu.so", "_ortcustomops"),
        ("libgomp-a34b3233.so.1", "libgomp"),
        ("libops-2.1.so", "libops"),
        ("python3.11", "python"),
        ("libops2.so", "libops2"),
    ],
)
def test_file_names_lose_what_a_rebuild_changes(name, stable):
    assert stable_module(name) == stable


@pytest.mark.parametrize(
    ("before", "now", "standing"),
    [
        ("inference", "inference[a.onnx]", "known"),
        ("inference[a.onnx]", "inference", "known"),
        ("inference[a.onnx]", "inference[b.onnx]", "new"),
        ("inference", "inference-no-arena[a.onnx]", "new"),
    ],
)
def test_a_model_may_be_added_or_taken_away(before, now, standing):
    assert standings([result(before, heap_leak())], [result(now, heap_leak())]) == [standing]


def many(shift, sizes, function="RegisterCustomOps"):
    return [at(10 + shift + line, function, per_iteration=Rate(size)) for line, size in enumerate(sizes)]


@pytest.mark.parametrize("shift", [1000, 5000])
def test_only_what_changed_stands_out_among_many_findings_whose_lines_moved(shift):
    sizes = [1 + line * 7 % 50 for line in range(1000)]
    before = [result("p", *many(0, sizes))]
    assert set(standings(before, [result("p", *many(shift, sizes))])) == {"known"}
    found = standings(before, [result("p", *many(shift, [*sizes[:-1], 99]))])
    assert found == ["known"] * 999 + ["worse"]


def test_amounts_are_matched_when_only_one_build_has_names():
    before = [at(None, None, None, offset, per_iteration=Rate(rate)) for offset, rate in ((1, 9), (2, 1))]
    now = [at(1, "A", per_iteration=Rate(1)), at(2, "B", per_iteration=Rate(9))]
    assert standings([result("p", *before)], [result("p", *now)]) == ["known", "known"]
