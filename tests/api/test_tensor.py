import gc

import ml_dtypes
import numpy as np
import pytest
from support.builds import builds, no_leaks

from ortprobe.errors import UnsupportedError, UsageError
from ortprobe.inputs.types import RawArray

build = builds("1.10.0", "1.14.0", "1.20.1")

NUMBERS = [np.dtype(code).name for code in "?bBhHiIlLefd"] + ["longlong"]
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def round_trip(ort, array):
    with no_leaks(ort), ort.tensor(array) as tensor:
        return tensor.numpy()


@pytest.mark.parametrize("dtype", NUMBERS)
def test_numbers_keep_their_type_and_values(build, dtype):
    np.testing.assert_array_equal(round_trip(build, GRID.astype(dtype)), GRID.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers_are_refused_where_the_runtime_lacks_them(build, dtype):
    with no_leaks(build), pytest.raises(UnsupportedError, match=f"no {dtype} tensors"):
        build.tensor(GRID.astype(dtype))


@pytest.mark.parametrize(
    "array",
    [GRID.T, GRID[::-1, ::2], GRID.astype(">f4"), GRID[:0], GRID[1, 1], np.broadcast_to(GRID[0], (3, 6))],
    ids=["transposed", "strided", "byte-swapped", "empty", "0-d", "read-only"],
)
def test_any_layout_gives_the_same_values(build, array):
    np.testing.assert_array_equal(round_trip(build, array), np.asarray(array, np.float32), strict=True)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([["", "é世"], ["a" * 99, "b"]]).T, [["", "a" * 99], ["é世", "b"]]),
        (np.array([b"ab", b"\xff"]), ["ab", "\udcff"]),
        (np.array(["text", b"bytes"], object), ["text", "bytes"]),
        (np.array(["", ""]), ["", ""]),
        (np.array([], str), []),
        ("alone", "alone"),
    ],
)
def test_strings(build, array, expected):
    assert round_trip(build, array).tolist() == expected


def test_a_string_keeps_its_nul(ort):
    assert round_trip(ort, np.array(["a\0b", ""], object)).tolist() == ["a\0b", ""]


def test_types_that_numpy_lacks_are_raw_bytes(ort):
    packed = RawArray("int4", (3,), b"\x21\x03")
    assert round_trip(ort, packed) == packed
    assert round_trip(ort, np.ones(2, ml_dtypes.bfloat16)) == RawArray("bfloat16", (2,), b"\x80\x3f" * 2)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([1, None]), "holds a int"),
        (np.zeros(1, "datetime64[s]"), "not a known tensor element type"),
        (np.zeros(2, ml_dtypes.int4), "not packed"),
        (RawArray("bfloat16", (2,), b"\0"), "1 bytes do not make"),
    ],
)
def test_what_is_no_tensor_is_refused(ort, array, cause):
    with pytest.raises(UsageError, match=cause):
        ort.tensor(array)


def test_the_tensor_and_its_arrays_share_nothing(ort):
    source = GRID.copy()
    with ort.tensor(source) as tensor:
        source[:] = 0
        tensor.numpy()[:] = 0
        assert ort.api.IsTensor(tensor.handle)
        np.testing.assert_array_equal(tensor.numpy(), GRID)


def test_closing_twice_is_harmless_and_later_use_is_an_error(ort):
    with no_leaks(ort), ort.tensor(GRID) as tensor:
        tensor.close()
    with pytest.raises(UsageError, match="closed"):
        tensor.numpy()


def test_the_garbage_collector_releases_nothing(ort):
    with ort.track() as tracker:
        handle = ort.tensor(GRID).handle
        gc.collect()
        assert tracker.outstanding() == {"OrtValue": 1}
        ort.api.ReleaseValue(handle)
