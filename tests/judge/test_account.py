"""The account and its remedies, on made-up holdings. Each threshold has a case on either side."""

from dataclasses import replace

import pytest

from ortprobe.judge.account import account
from ortprobe.judge.remedies import remedies
from ortprobe.report.causes import Process, worded
from ortprobe.report.frames import Frame, Node
from ortprobe.report.holdings import Holder, Holdings, Load, Model, Runs
from ortprobe.report.memory import PARTS

MB = 10**6
RUNS = Runs(count=10, like_largest=10, need=100 * MB, together=100 * MB, most_at_once=1)
ONE_NODE = replace(RUNS, node=Node("a", "Tile"), node_bytes=61 * MB, node_need=100 * MB)


def holdings(*members, **parts):
    amounts = dict.fromkeys(PARTS, 0) | {name.replace("_", "-"): size * MB for name, size in parts.items()}
    models = [each for each in members if isinstance(each, Model)]
    return Holdings(amounts, models, [each for each in members if isinstance(each, Holder)])


def listed(end, **moments):
    return [(each.cause, each.when, round(each.bytes / MB)) for each in account(end, **moments)]


def of_arena(runs, free=100, **fields):
    (reason,) = account(holdings(Model(1, arena_free=free * MB, runs=runs, **fields), arena_free=free))
    return reason


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        (ONE_NODE, "large-tensor"),
        (replace(ONE_NODE, node_bytes=60 * MB), "larger-input"),
        (replace(ONE_NODE, like_largest=5), "larger-input"),
        (replace(RUNS, together=150 * MB), "concurrent-runs"),
        (replace(RUNS, together=149 * MB), "larger-input"),
    ],
)
def test_why_an_arena_grew(runs, cause):
    assert of_arena(runs).cause == cause


@pytest.mark.parametrize(
    ("runs", "free", "shrinkable", "settings"),
    [
        (replace(RUNS, like_largest=1), 100, 50, ["shrinkage"]),
        (replace(RUNS, like_largest=1), 100, 49, ["no-arena", "mmap-threshold"]),
        (replace(ONE_NODE, like_largest=1, has_shrunk=True), 100, 100, ["no-arena"]),
        (ONE_NODE, 153, 153, []),
        (ONE_NODE, 154, 154, ["no-arena"]),
        (replace(RUNS, pattern=100 * MB), 200, 200, ["no-patterns", "shrinkage"]),
        (replace(RUNS, pattern=100 * MB, has_patterns=False), 200, 200, ["shrinkage"]),
        (replace(ONE_NODE, pattern=100 * MB, like_largest=1), 200, 200, ["shrinkage"]),
        (replace(RUNS, unfinished=True), 100, 100, []),
    ],
)
def test_only_settings_that_would_work_are_given(runs, free, shrinkable, settings):
    found = remedies(of_arena(runs, free, shrinkable=shrinkable * MB))
    assert [name for remedy in found for name in remedy.settings] == settings


@pytest.mark.parametrize(
    ("library", "shapes", "change"),
    [
        (None, 500, "no-patterns"),
        ("libopenvino_intel_cpu_plugin.so", 129, "small-caches"),
        ("libopenvino_intel_cpu_plugin.so", 128, "fewer-shapes"),
        ("libcudnn.so.9", 500, "fewer-shapes"),
    ],
)
def test_a_providers_cache_of_shapes_has_its_own_remedy(library, shapes, change):
    cache = Holder("run-heap", 50 * MB, "run", model=1, library=library)
    (reason,) = account(holdings(Model(1, runs=replace(RUNS, distinct_shapes=shapes)), cache, ort_heap=50))
    assert (reason.cause, remedies(reason)[0].changes) == ("new-shapes", (change,))


@pytest.mark.parametrize(("line", "settings"), [(7, ["no-model-bytes"]), (6, [])])
def test_a_models_bytes_can_be_dropped_only_if_the_program_does_not_hold_them(line, settings):
    held = Holder("model-bytes", 50 * MB, 1, (Frame(file="app.py", line=line),), model=1)
    (reason,) = account(holdings(Model(1, stack=(Frame(file="app.py", line=7),)), held, application=50))
    assert [name for remedy in remedies(reason) for name in remedy.settings] == settings


@pytest.mark.parametrize(("sampled", "sizes"), [(84, [100]), (83, [83, 17]), (300, [100])])
def test_a_sample_is_fitted_to_what_is_resident(sampled, sizes):
    end = holdings(Holder("application", sampled * MB, "line", estimated=True), application=100)
    assert [size for _, _, size in listed(end)] == sizes


@pytest.mark.parametrize(("size", "is_listed"), [(32, True), (31, False)])
def test_what_any_program_takes_as_it_starts_is_not_listed(size, is_listed):
    moment = holdings(application=size)
    assert listed(moment, start=moment, base={}) == [("application", "load", size)] * is_listed


@pytest.mark.parametrize(("weights", "is_short"), [(67, True), (69, False)])
def test_smaller_causes_are_listed_if_the_large_ones_cover_too_little(weights, is_short):
    model = Model(1, weights=weights * MB)
    end = holdings(model, weights=weights, application=6, shared_memory=3, allocator_free=3)
    more = [("application", "growth", 6), ("unknown", "growth", 6)]
    assert listed(end) == [("weights", "load", weights), *more * is_short]


def test_what_loading_left_free_in_an_arena_is_no_growth():
    model = Model(1, arena_free=100 * MB, left_in_arena=70 * MB, runs=RUNS)
    assert listed(holdings(model, arena_free=100)) == [
        ("freed-not-returned", "load", 70),
        ("larger-input", "growth", 30),
    ]


def test_a_peak_counts_only_as_far_as_memory_has_fallen():
    running = Model(1, in_runs=100 * MB, runs=RUNS)
    peak, end = holdings(running, ort_heap=100), holdings(Model(1, runs=RUNS), allocator_free=70)
    assert listed(end, peak=peak) == [("freed-not-returned", "growth", 70), ("larger-input", "peak", 30)]
    assert account(end, peak=peak)[0].formerly.cause == "larger-input"


def test_weights_that_malloc_keeps_take_nothing_from_the_other_causes_of_a_peak():
    model = Model(1, weights=50 * MB, arena_free=100 * MB, load=Load(size=50 * MB), runs=RUNS)
    peak = holdings(model, weights=50, arena_free=100)
    end = holdings(replace(model, alive=0, weights=0, arena_free=0), allocator_free=50)
    assert listed(end, peak=peak) == [("larger-input", "peak", 100), ("freed-not-returned", "load", 50)]


def test_outputs_that_wait_for_a_collector_are_not_called_kept():
    waiting = Holder("outputs", 50 * MB, 1, count=50, resource="OrtValue", finalized=True)
    (reason,) = account(holdings(waiting, arena_used=50))
    assert worded(reason, Process(), [], []).explanation[0].endswith("leaves to the garbage collector")


def test_what_loading_left_is_trimmed_only_if_it_is_still_there():
    model = Model(1, load=Load(freed=60 * MB, left_free=60 * MB))
    loaded = holdings(model, allocator_free=60)
    (left,), (gone,) = account(loaded), account(holdings(model), peak=loaded)
    assert (left.when, gone.when) == ("load", "load")
    assert [each.settings for each in remedies(left)] == [["trim"]] and not remedies(gone)
    assert worded(gone, Process(), [], []).explanation[0].startswith("60 MB was left over")


@pytest.mark.parametrize(("files", "causes"), [(47, []), (48, [("files", "load", 48)])])
def test_the_code_that_any_program_starts_with_is_no_cause(files, causes):
    assert listed(holdings(files=files), base={}) == causes


def test_malloc_keeps_only_so_much_of_sessions_that_come_and_go():
    model = Model(1, alive=0, made=40, most_alive=1, load=Load(size=30 * MB))
    assert listed(holdings(model, allocator_free=100)) == [
        ("session-per-request", "growth", 60),
        ("freed-not-returned", "growth", 40),
    ]
