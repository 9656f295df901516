"""The parts of a prediction, on runs that are made up: choosing shapes, fitting sizes, replaying buffers."""

from pathlib import Path

import pytest

from ortprobe.commands.argument_types import dimension_range, setting_names
from ortprobe.commands.profile import words
from ortprobe.commands.profile.fitting import UnpredictableError, check_data
from ortprobe.commands.profile.profiler import Profile
from ortprobe.commands.profile.replay import Replay
from ortprobe.commands.profile.runs import HEAP, Buffer, Free, Pool, Run, Step, Tensor
from ortprobe.commands.profile.sampling import Sample, Sampler, ladders
from ortprobe.inputs.types import ValueInfo
from ortprobe.probes.workload import Loaded, Setting, Workload
from ortprobe.report.data import RuntimeInfo
from ortprobe.report.frames import Node

MIB = 1 << 20
CPU, GPU = Pool("Cpu"), Pool("Cuda", "Cuda:0")
WORKLOAD = Workload(Path("lib"), Path("model"))
INPUTS = (ValueInfo("x", "tensor", "float32", ("b", "s", "p")),)


def chain(*sizes, pool=CPU, scratch=0, op_type="Op", names="abcdef"):
    """Each node makes a tensor of bytes, after which the one before is freed. The first has scratch too."""
    run, before = Run(Step(None), {}, {}), []
    for name, size in zip(names, sizes, strict=False):
        output, extra = Tensor(Buffer(pool), "uint8"), Buffer(pool)
        run.sizes.update({output.buffer: size, extra: 0 if before else scratch})
        run.shapes[output] = (size,)
        step = Step(Node(name, op_type), [output.buffer, extra, Free(extra)], [output] * bool(size))
        run.root.events.extend([step, *before])
        before = [Free(output.buffer)]
    return run


def sampled(model, *dims, room=10**9):
    """A sampler that has done its runs, each of which must fit in `room`."""

    def record(shape):
        run = model(**shape)
        assert run.busiest().peak.most <= room
        return Sample(run, run.busiest().peak.most)

    sampler = Sampler(next(ladders(list(map(dimension_range, dims)), INPUTS)), record, room)
    sampler.begin()
    sampler.fill()
    return sampler


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (lambda b, s, p: 48 * b * s * (p + s), 0),
        (lambda b, s, p: b * s**3 + 7 * p, 0),
        (lambda b, s, p: 1000 * b * (s // 3) * (p // 7), 0.02),
        (lambda b, s, p: 1000 * b * s * p if s < 100 else 5000, 0.001),
    ],
    ids=["a decoder's scores", "cubic", "rounded", "a kernel that turns to blocks"],
)
def test_scratch_is_predicted_from_runs_that_fit_and_are_small(size, error):
    def model(b, s, p):
        return chain(1000 * b * s, scratch=size(b, s, p))

    sampler = sampled(model, "b=500", "s=3000", "p=2000", room=10**8 * (20 if error else 1))
    predicted, real = sampler.checked_fit().at(sampler.target), model(*sampler.target)
    assert predicted.busiest().peak.most == pytest.approx(real.busiest().peak.most, rel=error or 1e-9)


def test_small_runs_stop_at_a_sixteenth_of_the_target_or_at_256_mb():
    assert max(sampled(lambda b: chain(b), "b=1024").samples) == (64,)
    assert max(sampled(lambda b: chain(10**6 * b), "b=100000").samples) == (128,)


@pytest.mark.parametrize(("jump", "is_trusted"), [(1.05, True), (1.06, False)])
def test_a_fit_must_predict_a_size_that_it_has_not_seen_within_5_percent(jump, is_trusted):
    sampler = sampled(lambda b: chain(int(10**6 * b * (jump if b == 4 else 1))), "b=30", room=6 * 10**6)
    assert list(sampler.samples) == [(1,), (2,), (3,), (4,)]
    if is_trusted:
        sampler.checked_fit()
    else:
        with pytest.raises(UnpredictableError) as error:
            sampler.checked_fit()
        assert (error.value.cause, error.value.node.name) == ("missed", "a")


def test_no_room_for_a_check_is_no_prediction():
    with pytest.raises(UnpredictableError) as error:
        sampled(lambda b: chain(10**6 * b), "b=30", room=4 * 10**6).checked_fit()
    assert error.value.cause == "room"


def test_steps_towards_a_target_stop_before_the_room_runs_out():
    def model(s):
        return chain(s**2)

    assert sampled(model, "s=4096", room=30 * 10**6).reach(30 * 10**6)
    assert not sampled(model, "s=8192", room=30 * 10**6).reach(30 * 10**6)


def test_a_selection_that_was_empty_or_not_tried_twice_depends_on_the_data():
    empty, full = chain(0, op_type="NonZero"), chain(8, op_type="NonZero")
    check_data(full, full)
    for usual, scrambled in ((empty, empty), (full, None), (chain(8), chain(9))):
        with pytest.raises(UnpredictableError):
            check_data(usual, scrambled)


def test_a_decoders_total_length_follows_the_others():
    inputs = [ValueInfo(name, "tensor", "int64", (1, name)) for name in ("seq", "past", "total")]
    for total, count in ((108, 2), (109, 3)):
        ranges = list(map(dimension_range, ("seq=8", "past=100", f"total={total}")))
        assert len(next(ladders(ranges, inputs))) == count


@pytest.mark.parametrize(
    ("settings", "first", "later"),
    [
        # Regions of 64 and 64 MiB, then of 128 for the pattern. Each has a table of a 32nd of its size.
        ("default", 80 + 4, 160 + 8),
        ("no-patterns", 80 + 4, 80 + 4),
        ("same-as-requested", 80 + 2.5, 160 + 5),
        ("no-arena", 80, 80),
    ],
)
def test_what_two_tensors_of_40_mib_take(settings, first, later):
    run = chain(40 * MIB, 40 * MIB, 1, pool=HEAP if settings == "no-arena" else CPU)
    footprint = Replay(WORKLOAD, Setting(setting_names(settings))).footprint(run)
    assert footprint.first_run / MIB == pytest.approx(first, rel=0.06)
    assert footprint.host / MIB == pytest.approx(later, rel=0.06)


def test_blocks_in_mallocs_heap_count_four_times_unless_they_are_mapped():
    run = chain(31 * MIB, pool=HEAP)
    for settings, taken in (("no-arena", 124), ("no-arena,mmap-threshold", 31), ("default", 31)):
        assert Replay(WORKLOAD, Setting(setting_names(settings))).footprint(run).host == taken * MIB


def test_a_devices_bytes_are_no_part_of_rss():
    run = chain(40 * MIB, 40 * MIB, pool=GPU)
    footprint = Replay(WORKLOAD, Setting(), patterns=()).footprint(run)
    assert (footprint.host, footprint.devices) == (0, {"Cuda:0": 128 * MIB})
    assert [(each.device, each.peak.most) for each in run.timelines] == [(None, 0), ("Cuda:0", 80 * MIB)]
    lines = [line.plain for line in words.render([profile_of(run, reserved=footprint.devices)], None)]
    assert "  on Cuda:0, arenas reserve 134 MB; the peak is at b (Op), with 83.9 MB of tensors alive" in lines


def profile_of(run, **more):
    return Profile(WORKLOAD, Setting(), Loaded(RuntimeInfo("lib", "1.0"), (), 1, 1), {}, run, **more)


def test_a_node_that_a_build_only_names_otherwise_has_not_changed():
    before, after = chain(10, 20, 30, 40, names="abcd"), chain(20, 10, 35, names="abc")
    changes = words.node_changes(profile_of(before), profile_of(after))
    assert [(each.node.name, each.before, each.after) for each in changes] == [("d", 40, None), ("c", 30, 35)]
