import pytest
from support.builds import builds, no_leaks

from ortprobe.errors import OrtError, UsageError
from ortprobe.inputs.models import one_node

build = builds("1.10.0", "1.20.1")

FLOAT = 1
MODEL = one_node("Abs", "")


def test_it_counts_a_tensors_block(build):
    with no_leaks(build), build.allocator() as allocator:
        tensor = build.api.CreateTensorAsOrtValue(allocator, [4], FLOAT)
        assert allocator.outstanding == 1
        build.api.ReleaseValue(tensor)
        assert allocator.outstanding == 0
    with pytest.raises(UsageError, match="is closed"):
        build.api.AllocatorAlloc(allocator, 1)


def test_a_shared_one_serves_sessions_until_it_is_closed(build):
    sizes = []
    config = {"session.use_env_allocators": 1}
    with no_leaks(build), build.session(MODEL):  # which keeps the environment
        with (
            build.allocator(shared=True, fail_if=lambda callback, size: sizes.append(size)),
            build.session(MODEL, config=config) as session,
        ):
            assert session.run({"x": [-1, 2, -3, 4]})[0].tolist() == [1, 2, 3, 4]
        assert sizes
        sizes.clear()
        with build.session(MODEL, config=config) as session:
            session.run({"x": [1, 2, 3, 4]})
    assert not sizes


def test_it_has_the_memory_info_that_it_was_given(ort):
    api = ort.api
    info = api.CreateMemoryInfo("Cpu", api.OrtDeviceAllocator, 0, api.OrtMemTypeCPUOutput)
    with ort.allocator(info) as allocator:
        assert api.AllocatorGetInfo(allocator) == info
    api.ReleaseMemoryInfo(info)
    with pytest.raises(TypeError, match="OrtMemoryInfo"):
        ort.allocator("cpu")
    with pytest.raises(TypeError, match="fail_if"):
        ort.allocator(fail_if=True)


def test_each_callback_fails_when_told_to(ort):
    api, failing = ort.api, set()
    with no_leaks(ort), ort.allocator(fail_if=lambda callback, size: callback in failing) as allocator:
        block, stats = api.AllocatorAlloc(allocator, 8), api.AllocatorGetStats(allocator)
        assert block
        assert api.GetKeyValue(stats, "NumAllocs") == "1"
        api.ReleaseKeyValuePairs(stats)
        api.AllocatorFree(allocator, block)
        failing.update(["Alloc", "GetStats"])
        assert not api.AllocatorAlloc(allocator, 8)
        with pytest.raises(OrtError, match="GetStats was told to fail"):
            api.AllocatorGetStats(allocator)


def test_closing_raises_what_went_wrong_inside(ort):
    with pytest.raises(ZeroDivisionError), ort.allocator(fail_if=lambda callback, size: 1 / 0) as allocator:
        assert not ort.api.AllocatorAlloc(allocator, 8)
    with pytest.raises(UsageError, match="not one of its live blocks"), ort.allocator() as allocator:
        allocator.handle.Free(allocator.handle, ort.ffi.new("char[]", 8))


def test_a_tensor_may_outlive_it(ort):
    with no_leaks(ort):
        with ort.allocator() as first:
            tensor = ort.api.CreateTensorAsOrtValue(first, [4], FLOAT)
        with ort.allocator() as second:
            ort.api.ReleaseValue(tensor)
            assert (first.outstanding, second.outstanding) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("leaky", [True, False])
def test_a_forgotten_tensor_or_name_is_one_finding(ort, leaky):
    api = ort.api

    def tensor():
        value = api.CreateTensorAsOrtValue(allocator, [1000], FLOAT)
        leaky or api.ReleaseValue(value)

    def name():
        block = api.SessionGetInputName(session, 0, allocator)
        leaky or api.AllocatorFree(allocator, block)

    with ort.allocator() as allocator, ort.session(MODEL) as session:
        found = [
            [each.resource for each in ort.probe(step).findings if each.fails] for step in (tensor, name)
        ]
    assert found == ([["OrtValue"], ["allocator-block"]] if leaky else [[], []])
