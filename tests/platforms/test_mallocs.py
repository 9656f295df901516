"""malloc's state is read on each glibc, and one that is not recognised never gives "clean"."""

import pytest
from support import build, inspecting, new_glibc, old_glibc
from support.watching import assert_clean, installed_runtime, link_flags, only_fault, watch

GLIBCS = pytest.mark.parametrize(
    "glibc",
    [
        pytest.param(None, id="installed", marks=pytest.mark.slow),
        pytest.param(old_glibc, id="2.28", marks=pytest.mark.downloads),
        pytest.param(new_glibc, id="newest", marks=pytest.mark.downloads),
    ],
)


def flags_for(glibc):
    return glibc.program_flags() if glibc else []


def freed_list(*flags, defines=()):
    return build.compile_program(
        "state/freed_list.c", defines=defines, flags=[*flags, *link_flags(installed_runtime())]
    )


@pytest.mark.downloads
def test_the_newest_glibc_is_one_without_fastbins():
    assert new_glibc.version() >= (2, 43)


# The tracer of this checkout needs a later glibc than 2.28. test_old_glibc.py builds one that does not.
@pytest.mark.parametrize("glibc", [each for each in GLIBCS.args[1] if each.id != "2.28"])
def test_a_pointer_in_a_free_chunk_keeps_nothing(glibc):
    program = freed_list(*flags_for(glibc))
    only_fault(watch(program, "faulty"), resource="OrtMemoryInfo", evidence="lost", count=200)
    assert_clean(watch(program, "fixed"))


@pytest.mark.slow
def test_a_malloc_that_is_not_recognised_never_gives_clean():
    done = watch(freed_list(defines=["OWN_MALLOC"]), "faulty")
    assert (done.report["verdict"], done.returncode) == ("inconclusive", 3), done.output
    assert "malloc" in done.results[0]["error"]


@GLIBCS
def test_inspect_splits_the_heap(glibc):
    memory = inspecting.inspected(inspecting.native("tree", flags=flags_for(glibc)))
    assert memory["notes"] == []
    assert memory["end"]["parts"]["application"] == pytest.approx(1_000_000 * (88 + 8), rel=0.05)
    # A released session's weights stay in malloc, in the heap of the thread that loaded them.
    memory = inspecting.inspected(inspecting.native("freed", flags=flags_for(glibc)))
    assert memory["end"]["parts"]["allocator-free"] > 20 * inspecting.LAYERS_BYTES
    assert memory["end"]["parts"]["application"] < 5e6
    assert memory["cause"] == "freed-not-returned"


@pytest.mark.downloads
@pytest.mark.parametrize("library", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_under_another_malloc_the_sessions_are_found_and_the_rest_is_other(library):
    memory = inspecting.inspected(inspecting.native("released"), env={"LD_PRELOAD": library})
    assert [(each["model"], each["count"]) for each in memory["sessions"]] == [
        ("attention.onnx", 1),
        (None, 0),
    ]
    parts = memory["end"]["parts"]
    assert parts["arena-used"] == pytest.approx(100 * 2**20, rel=0.01) and parts["arena-free"] > 125e6
    assert parts["application"] == parts["allocator-free"] == 0 < parts["other"]
    assert library[3:11] in memory["notes"][0]
