"""A pairs file that was written for the first release means what it did."""

from pathlib import Path

from ortprobe.contract import read_pairs
from ortprobe.contract.pairs import Location, Pair


def test_a_file_from_the_first_release_reads_the_same():
    widget, context = read_pairs(Path(__file__).with_name("pairs-0.1.toml"))
    assert widget == Pair(
        "widget", "widget_open", Location(2, True), ("widget_close",), Location(1), "zero", 1
    )
    assert context == Pair(
        "context",
        "context_retain",
        Location(None, bits=32),
        ("context_release", "context_drop"),
        Location(0, bits=32),
        "always",
        counted=True,
    )
