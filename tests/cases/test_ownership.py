"""Calls after which one out-parameter is not simply one handle of the caller's."""

import pytest
from cases import calls
from cases.calls import Scope
from support import models

import ortprobe


@pytest.fixture
def scope(ort):
    with Scope(ort) as scope:
        yield scope


@pytest.fixture
def allocator(ort):
    return ort.api.GetAllocatorWithDefaultOptions()


@pytest.mark.parametrize("direct_alloc", [False, True])
@pytest.mark.parametrize("direct_free", [False, True])
@pytest.mark.parametrize("kind", ["default", "session"])
def test_blocks_by_the_table_or_the_allocators_own_functions(
    ort, scope, allocator, kind, direct_alloc, direct_free
):
    if kind == "session":
        allocator = scope.own(ort.api.CreateAllocator(scope.session(models.relu()), scope.cpu()))
    with ort.track() as tracker:
        block = (allocator.Alloc if direct_alloc else ort.api.AllocatorAlloc)(allocator, 100)
        assert tracker.outstanding() == {"allocator-block": 1}
        (allocator.Free if direct_free else ort.api.AllocatorFree)(allocator, block)
    counts = tracker.counts()["allocator-block"]
    assert (counts.created, counts.released) == (1, 1)
    assert tracker.report.findings == []


@pytest.mark.parametrize("direct_free", [False, True])
def test_a_name_from_the_users_own_allocator(ort, scope, direct_free):
    session, own = scope.session(models.relu()), calls.UserAllocator(ort, scope.cpu(calls.DEVICE))
    with ort.track() as tracker:
        name = ort.api.SessionGetInputName(session, 0, own.pointer)
        assert tracker.outstanding() == {"allocator-block": 1}
        (own.pointer.Free if direct_free else ort.api.AllocatorFree)(own.pointer, name)
    assert own.blocks == {}
    tracker.report.assert_clean()


def test_a_tensors_data_is_not_a_second_leak(ort, scope):
    own = calls.UserAllocator(ort, scope.cpu(calls.DEVICE))
    with ort.track() as tracker:
        value = ort.api.CreateTensorAsOrtValue(own.pointer, [4], calls.FLOAT)
        assert tracker.outstanding() == {"OrtValue": 1}
        ort.api.ReleaseValue(value)
    tracker.report.assert_clean()


def test_metadata_keys_are_an_array_and_its_strings(ort, scope, allocator):
    metadata = scope.own(ort.api.SessionGetModelMetadata(scope.session(models.relu())))
    with ort.track() as tracker:
        keys, count = ort.api.ModelMetadataGetCustomMetadataMapKeys(metadata, allocator)
        assert (count, tracker.outstanding()) == (1, {"allocator-block": 2})
        ort.api.AllocatorFree(allocator, keys[0])
        ort.api.AllocatorFree(allocator, keys)
        assert not ort.api.ModelMetadataLookupCustomMetadataMap(metadata, allocator, "missing")
    tracker.report.assert_clean()


def test_bound_outputs_are_new_values_at_each_call(ort, scope, allocator):
    binding = scope.own(ort.api.CreateIoBinding(scope.session(models.relu())))
    ort.api.BindOutput(binding, "y", scope.tensor(4))
    with ort.track() as tracker:
        values, _count = ort.api.GetBoundOutputValues(binding, allocator)
        assert tracker.outstanding() == {"allocator-block": 1, "OrtValue": 1}
        ort.api.ReleaseValue(values[0])
        ort.api.AllocatorFree(allocator, values)
    tracker.report.assert_clean()


def test_run_creates_only_the_outputs_that_were_null(ort, scope):
    from onnx import helper

    nodes = [helper.make_node("Relu", ["x"], ["y"]), helper.make_node("Neg", ["x"], ["z"])]
    model = models.serialize(nodes, [models.tensor("x", [4])], [models.tensor(name, [4]) for name in "yz"])
    session, x, y = scope.session(model), scope.tensor(4), scope.tensor(4)
    with ort.track() as tracker:
        same, z = ort.api.Run(session, None, ["x"], [x], ["y", "z"], [y, None])
        assert (same, tracker.outstanding()) == (y, {"OrtValue": 1})
        ort.api.ReleaseValue(z)
    tracker.report.assert_clean()


@pytest.fixture
def run_async(ort, scope):
    return calls.AsyncRunner(ort, scope.session(models.relu(), threads=2), scope.tensor(4))


def test_run_async_hands_its_outputs_to_the_callback(ort, scope, run_async):
    with ort.track() as leaky:
        scope.own(run_async()[0])
    (finding,) = leaky.report.findings
    assert (finding.resource, finding.created_by, finding.owner) == ("OrtValue", "RunAsync", "calls.py")
    with ort.track() as clean:
        ort.api.ReleaseValue(run_async()[0])
    clean.report.assert_clean()


def test_run_async_into_a_preallocated_output(ort, scope, run_async):
    y = scope.tensor(4)
    with ort.track() as tracker:
        assert run_async(into=y)[0] == y
    tracker.report.assert_clean()


def test_the_callback_owns_the_status_of_a_failed_run_async(ort, scope, run_async):
    with ort.track() as leaky:
        scope.own(run_async("no such output")[1])
    (finding,) = leaky.report.findings
    assert (finding.resource, finding.created_by) == ("OrtStatus", "RunAsync")
    with ort.track() as clean:
        ort.api.ReleaseStatus(run_async("no such output")[1])
    clean.report.assert_clean()


def test_a_model_takes_over_all_its_parts(ort):
    with ort.track() as tracker:
        model = calls.edited_model(ort)
        assert tracker.outstanding() == {"OrtModel": 1}
        ort.api.ReleaseModel(model)
    assert tracker.counts().keys() >= {"OrtGraph", "OrtNode", "OrtOpAttr", "OrtValue", "OrtValueInfo"}
    tracker.report.assert_clean()


def test_a_session_does_not_take_over_its_model(ort, scope):
    env, options = scope.env(), scope.options()
    with ort.track() as tracker:
        model = scope.own(calls.edited_model(ort))
        ort.api.ReleaseSession(ort.api.CreateSessionFromModel(env, model, options))
    assert tracker.outstanding() == {"OrtModel": 1}


def test_a_refused_transfer_leaves_the_handle_with_the_caller(ort, scope):
    graph = scope.own(ort.api.CreateGraph())
    with ort.track() as tracker:
        sequence = ort.api.CreateValue([scope.tensor(4)], calls.SEQUENCE)
        with pytest.raises(ortprobe.OrtError):
            ort.api.AddInitializerToGraph(graph, "not a tensor", sequence, False)
        assert tracker.outstanding() == {"OrtValue": 2}
        ort.api.ReleaseValue(sequence)
    assert [finding.created_by for finding in tracker.report.findings] == ["CreateTensorAsOrtValue"]


def test_a_tensor_with_a_deleter_takes_over_its_block(ort, allocator):
    out, shape = ort.ffi.new("OrtValue**"), ort.ffi.new("int64_t[]", [4])
    with ort.track() as tracker:
        block = ort.api.AllocatorAlloc(allocator, 16)
        assert not ort.raw.CreateTensorWithDataAndDeleterAsOrtValue(
            allocator, block, 16, shape, 1, calls.FLOAT, out
        )
        assert tracker.outstanding() == {"OrtValue": 1}
        ort.api.ReleaseValue(out[0])
    assert tracker.report.findings == []


def test_the_compiled_models_buffer_outlives_its_options(ort, scope, allocator, tmp_path):
    env, model = scope.env(), models.save(models.matmul(), tmp_path / "model.onnx")
    with ort.track() as tracker:
        buffer, size = calls.compile_to_buffer(ort, env, model)
        assert size and tracker.outstanding() == {"allocator-block": 1}
        ort.api.AllocatorFree(allocator, buffer)
    tracker.report.assert_clean()


def test_borrowed_pointers_are_not_counted(ort, scope):
    env, value, cpu = scope.env(), scope.tensor(4), scope.cpu(calls.DEVICE)
    info = scope.own(ort.api.GetTypeInfo(value))
    with ort.track() as tracker:
        assert ort.api.GetAllocatorWithDefaultOptions()
        assert ort.api.CastTypeInfoToTensorInfo(info)
        assert ort.api.GetTensorMemoryInfo(value)
        assert ort.api.GetTensorMutableData(value)
        ort.api.GetSharedAllocator(env, cpu)
        ort.api.ReleaseValue(None)
    assert tracker.outstanding() == {}
    tracker.report.assert_clean()


def test_a_failed_call_leaves_only_its_status(ort, scope):
    out = ort.ffi.new("OrtSession**", ort.ffi.cast("OrtSession*", 0x1000))
    env, options = scope.env(), scope.options()
    with ort.track() as tracker:
        scope.own(ort.raw.CreateSessionFromArray(env, b"not a model", 11, options, out))
    assert tracker.outstanding() == {"OrtStatus": 1}
