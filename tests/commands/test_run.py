from pathlib import Path

import pytest

from ortprobe.commands.run import name_probes, select
from ortprobe.errors import UsageError
from ortprobe.probes.settings import Settings

PROBES = name_probes(
    {
        Path("a.py"): ["probe_many_runs", "probe_shared"],
        Path("x/b_c.py"): ["probe_shared", "probe_many_sessions"],
        Path("y/b_c.py"): ["probe_shared"],
    },
    Settings(),
)


def test_only_names_that_clash_get_their_script():
    assert [probe.name for probe in PROBES] == [
        "many-runs",
        "a.py:shared",
        "x/b_c.py:shared",
        "many-sessions",
        "y/b_c.py:shared",
    ]


@pytest.mark.parametrize(
    ("only", "indices"),
    [
        ([], [0, 1, 2, 3, 4]),
        (["many-runs"], [0]),
        (["many_runs"], [0]),
        (["probe_many_runs"], [0]),
        (["many-*"], [0, 3]),
        (["shared"], [1, 2, 4]),
        (["y/b_c.py:shared"], [4]),
        (["a.py:*"], [0, 1]),
        (["many-sessions", "many-*"], [0, 3]),
    ],
)
def test_only(only, indices):
    assert select(PROBES, only) == [PROBES[index] for index in indices]


def test_a_pattern_that_matches_nothing_is_refused_even_beside_one_that_does():
    with pytest.raises(UsageError, match=r"no probe matches --only many\n.*many-runs"):
        select(PROBES, ["shared", "many"])
