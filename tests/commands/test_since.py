"""The difference between two reports of one process, on made-up reports."""

from dataclasses import replace

import pytest

from ortprobe.commands.report.since import since
from ortprobe.errors import UsageError
from ortprobe.report.data import Finding, Frame, Report, Result
from ortprobe.report.memory import Memory, Usage


def at(seconds, *findings, recording="a", pid=5, **fields):
    return Report([Result("server", list(findings), pid=pid, seconds=seconds, recording=recording, **fields)])


def leak(count, *functions, **fields):
    stack = tuple(Frame(function=function) for function in functions)
    return replace(Finding("leak", "OrtValue", count, 10 * count, stack=stack, evidence="lost"), **fields)


def added(new, old):
    return [(f.count, f.bytes) for f in since(new, old, "new", "old").findings]


def test_sites_with_the_same_first_frame_are_told_apart():
    old = at(1, leak(1, "make", "a"), leak(50, "make", "b"))
    assert added(at(2, leak(52, "make", "b"), leak(8, "make", "a")), old) == [(2, 20), (7, 70)]


def test_a_site_is_followed_when_its_kind_changes_or_it_gains_a_caller():
    old = at(1, leak(3, "make", "a", kind="retained", evidence="outstanding", fails=False))
    assert added(at(2, leak(10, "make")), old) == [(7, 70)]


def test_a_leak_that_has_stopped_is_left_out_and_does_not_fail():
    assert since(at(2, leak(3, "make")), at(1, leak(3, "make")), "new", "old").verdict == "clean"


def test_a_buffer_that_was_regrown_counts_as_one():
    buffer = Finding("growth", "heap", 1, 100, evidence="rising")
    assert added(at(2, replace(buffer, bytes=400)), at(1, buffer)) == [(1, 300)]


def test_the_cause_is_that_of_the_interval():
    def usage(seconds, arena, application):
        return Usage(arena + application, {"arena-free": arena, "application": application}, seconds)

    start, first, second = usage(0, 0, 10**7), usage(1, 5 * 10**8, 10**7), usage(2, 5 * 10**8, 10**8)
    old, new = (
        at(end.at, memory=Memory(end, end, "larger-input", ["shrink the arena"], start=start))
        for end in (first, second)
    )
    memory = since(new, old, "new", "old").results[0].memory
    assert (memory.cause, memory.advice, memory.start) == ("application", [], first)
    assert since(new, new, "new", "old").results[0].memory.cause is None


@pytest.mark.parametrize(
    ("old", "problem"),
    [
        (at(1, recording="b", pid=6), r"new \(pid 5\) and old \(pid 6\) are reports of different processes"),
        (at(1, recording="b"), "different watches of one"),
        (at(1, recording=None), "old is not a report on a watched process"),
        (at(3), "old is newer than new"),
        (at(1, since=0.5), "old is itself a comparison"),
    ],
)
def test_reports_that_cannot_be_compared_are_refused(old, problem):
    with pytest.raises(UsageError, match=problem):
        since(at(2), old, "new", "old")
