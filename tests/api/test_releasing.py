"""`ort.releasing` and `ort.must_fail`."""

import numpy as np
import pytest
from support import models
from support.builds import no_leaks

from ortprobe import InconclusiveError, UsageError


def test_handles_lists_and_blocks_are_released_even_after_an_exception(ort):
    api, allocator = ort.api, ort.api.GetAllocatorWithDefaultOptions()
    with (
        no_leaks(ort),
        ort.session(models.relu()) as session,
        ort.tensor(np.ones(4, np.float32)) as x,
        pytest.raises(KeyError),
        ort.releasing(api.CreateRunOptions()) as options,
        ort.releasing(api.Run(session, options, ["x"], [x], ["y"])) as (y,),
        ort.releasing(api.SessionGetInputName(session, 0, allocator), allocator) as name,
        ort.releasing(api.CreateStatus(api.ORT_FAIL, "on purpose")),
        ort.releasing([None, ort.ffi.NULL]),
    ):
        assert (api.IsTensor(y), ort.ffi.string(name)) == (1, b"x")
        raise KeyError


def test_what_cannot_be_released_is_refused_at_once(ort):
    with pytest.raises(TypeError, match=r"pass that too: ort.releasing\(pointer, allocator\)"):
        ort.releasing(ort.ffi.new("char*"))
    with ort.tensor([1.0]) as tensor, pytest.raises(TypeError, match="block of its own"):
        ort.releasing(tensor)
    with ort.releasing(ort.api.CreateRunOptions()) as options, pytest.raises(TypeError, match="leave out"):
        ort.releasing(options, ort.api.GetAllocatorWithDefaultOptions())


@pytest.mark.parametrize("expected", [{"code": "ORT_FAIL"}, {"match": "("}])
def test_must_fail_refuses_what_it_could_never_see(ort, expected):
    with pytest.raises(UsageError, match=next(iter(expected))), ort.must_fail(**expected):
        pytest.fail("the block ran")


def test_must_fail_takes_only_the_expected_failure(ort):
    api = ort.api
    with ort.releasing(api.CreateSessionOptions()) as options:
        with ort.must_fail(code=api.ORT_INVALID_ARGUMENT, match="absent") as failure:
            api.GetSessionConfigEntry(options, "absent")
        assert failure.error.function == "GetSessionConfigEntry"
        for expected in ({"code": api.ORT_NO_SUCHFILE}, {"match": "something else"}):
            with pytest.raises(InconclusiveError, match="another way"), ort.must_fail(**expected):
                api.GetSessionConfigEntry(options, "absent")
        with pytest.raises(InconclusiveError, match="the lookup did not fail"), ort.must_fail("the lookup"):
            api.HasSessionConfigEntry(options, "absent")


@pytest.mark.parametrize("indices", [[0, 1, 0, 1], np.array([[0, 1], [0, 1]], np.int32)])
def test_block_indices_may_be_a_list_or_an_array(ort, indices):
    api = ort.api
    allocator, kind = api.GetAllocatorWithDefaultOptions(), api.ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
    with ort.releasing(api.CreateSparseTensorAsOrtValue(allocator, [2, 2], kind)) as value:
        memory = api.AllocatorGetInfo(allocator)
        api.FillSparseTensorBlockSparse(value, memory, [1, 1, 2], np.ones(2, np.float32), [2, 2], indices)
        count, stored = api.GetSparseTensorIndices(value, api.ORT_SPARSE_BLOCK_SPARSE_INDICES)
        assert ort.ffi.unpack(ort.ffi.cast("int32_t*", stored), count) == [0, 1, 0, 1]
