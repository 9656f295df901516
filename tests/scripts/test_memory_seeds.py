"""The generator of programs whose causes of memory are known, and its score."""

import sys

import pytest
from support import build

sys.path.append(str(build.ROOT))
from scripts.benchmark.servers import memory


def test_a_missed_cause_a_wrong_size_and_a_false_cause_are_mistakes():
    parts = [memory.Part("application", 100, "arrays", 1, 100)]

    def mistakes(*causes):
        found = [dict(zip(("cause", "when", "bytes"), each, strict=True)) for each in causes]
        return len(list(memory.mistakes(parts, found)))

    assert mistakes(("application", "growth", 80), ("weights", "load", 50)) == 0
    assert [mistakes(), mistakes(("application", "growth", 121))] == [1, 1]
    assert mistakes(("application", "growth", 100), ("freed-not-returned", "growth", 9)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [6, 2075, 2088])
def test_each_planted_cause_is_found_with_its_size(seed, tmp_path):
    assert memory.run_seed(seed, tmp_path) == []
