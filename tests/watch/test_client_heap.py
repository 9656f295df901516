"""The heap of whatever calls the API is recorded, and that of an interpreter is not."""

import sys

import pytest
from support import build
from support.watching import assert_clean, installed_runtime, linked, marked, only_fault, place, watch

pytestmark = pytest.mark.slow


def wrapper(twin, *defines):
    library = build.compile_library("watch/wrapper.c", defines=defines)
    program = build.compile_program("watch/wrapper.c", defines=["PROGRAM"])
    return watch(program, library, installed_runtime(), twin)


def assert_lost_tokens(done):
    finding = only_fault(
        done, kind="leak", evidence="lost", owner="libwrapper.so", count=100, bytes=7_000_000
    )
    assert (place(finding["stack"]), done.returncode) == (marked("wrapper.c", "tokens"), 1)


def test_a_library_that_loads_the_runtime_itself():
    assert_clean(wrapper("fixed"))
    assert_lost_tokens(wrapper("faulty"))


@pytest.mark.parametrize(
    "sign",
    [
        "napi_create_object",
        *(
            pytest.param(sign, marks=pytest.mark.downloads)
            for sign in ("Py_Initialize", "JNI_CreateJavaVM", "ruby_init", "ffi_call")
        ),
    ],
)
def test_an_interpreter_or_ffi_that_calls_the_api_is_left_out(sign):
    assert_clean(wrapper("faulty", f"SIGN={sign}"))


def test_a_python_extension():
    library = build.compile_library("watch/wrapper.c", defines=["EXTENSION"])
    code = """if True:
        import ctypes, sys
        for _ in range(100):
            ctypes.CDLL(sys.argv[1]).tokenize(sys.argv[2].encode(), int(sys.argv[3]))
    """
    assert_clean(watch(sys.executable, "-c", code, library, installed_runtime(), 0))
    assert_lost_tokens(watch(sys.executable, "-c", code, library, installed_runtime(), 1))


@pytest.mark.parametrize(
    ("scenario", "size", "flags"),
    [
        ("buffer", 4000, []),
        pytest.param("name", 6, ["-Wl,-z,now"], marks=pytest.mark.downloads),
        pytest.param("resized", 4000, ["-no-pie", "-fno-plt"], marks=pytest.mark.downloads),
    ],
)
def test_what_a_caller_forgets_to_free(scenario, size, flags):
    program = linked("client_heap.c", *flags)
    assert_clean(watch(program, scenario, "fixed"))
    done = watch(program, scenario, "faulty")
    finding = only_fault(done, kind="leak", evidence="lost", resource="heap", count=200, bytes=200 * size)
    assert place(finding["stack"]) == marked("client_heap.c", scenario)


def test_keeping_ever_more_is_growth_and_passes():
    assert_clean(watch(linked("client_heap.c"), "history", "fixed"))
    done = watch(linked("client_heap.c"), "history", "faulty")
    only_fault(done, kind="growth", evidence="rising", resource="heap", count=200, fails=False)
    assert done.returncode == 0


@pytest.mark.parametrize(("twin", "kind"), [("faulty", "leak"), ("fixed", "growth")])
def test_what_holds_piled_up_handles_is_part_of_their_finding(twin, kind):
    finding = only_fault(watch(linked("client_heap.c"), "hoard", twin), kind=kind, resource="OrtValue")
    assert finding["bytes"] > 200 * 4000


@pytest.mark.parametrize("twin", ["faulty", "fixed"], ids=["killed", "exits"])
def test_buffers_that_waiting_threads_have_in_registers_are_not_lost(twin):
    assert_clean(watch(linked("client_heap.c", "-O2"), "waiting-workers", twin))


def test_blocks_that_were_freed_unseen_are_not_lost():
    assert_clean(watch(build.compile_program("watch/early_free.c"), installed_runtime()))
