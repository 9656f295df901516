import pytest

from ortprobe.errors import UsageError
from ortprobe.inputs.types import ValueInfo
from ortprobe.probes.ranges import Range, check_ranges, guess_ranges, left_out, mix


def test_the_mix_covers_its_ranges_twice():
    ranges = [Range(("a", "b"), range(32, 3201, 32)), Range(("c",), range(1, 17))]
    shapes = mix(ranges, 10)
    first, second = ([(s["a"], s["c"]) for s in half] for half in (shapes[:10], shapes[10:]))
    assert shapes == mix(ranges, 10)
    assert sorted(first) == sorted(second)
    assert len(set(first)) == 10
    assert min(first)[0] == 32
    assert first[0] == min(first, key=lambda sizes: sizes[0] ** 2 * sizes[1])
    assert max(first) == (3200, 16)
    assert all(s["a"] == s["b"] and s["a"] % 32 == 0 and 1 <= s["c"] <= 16 for s in shapes)


@pytest.mark.parametrize(
    ("shape", "guessed", "fixed"),
    [
        (("batch", "seq_len", None), ["batch=1..8", "seq_len=8..128"], ["x:2"]),
        (("batch", "seq", "past_seq + 1"), ["batch=1..8"], ["seq", "past_seq"]),
        ((1, 3, "height"), [], ["height"]),
    ],
)
def test_guessed_ranges(shape, guessed, fixed):
    inputs = [ValueInfo("x", "tensor", "float32", shape)]
    ranges = guess_ranges(inputs)
    assert (list(map(str, ranges)), left_out(ranges, inputs)) == (guessed, fixed)


def test_a_dimension_has_one_range():
    with pytest.raises(UsageError, match="more than one range"):
        check_ranges([Range(("n",), range(1, 3))] * 2, [], "model", None)
