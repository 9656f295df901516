"""Each mistake of a C or C++ program gives one finding, at the program's own line."""

import re

import pytest
from support import downloads
from support.watching import assert_clean, faults, linked, marked, only_fault, place, watch

pytestmark = pytest.mark.slow

# scenario: resource, count, created by, released with
LEAKS = {
    "kernel-allocator": ("OrtAllocator", 5, "KernelContext_GetAllocator", "ReleaseAllocator"),
    "kernel-buffer": ("allocator-block", 5, "AllocatorAlloc", "AllocatorFree"),
    "input-name": ("allocator-block", 1, "SessionGetInputName", "AllocatorFree"),
    "bound-outputs": ("allocator-block", 1, "GetBoundOutputValues", "AllocatorFree"),
    "status": ("OrtStatus", 1, "CreateSession", "ReleaseStatus"),
    "run-output": ("OrtValue", 1, "Run", "ReleaseValue"),
    "second-env": ("OrtEnv", 1, "CreateEnv", "ReleaseEnv"),
    "session": ("OrtSession", 1, "CreateSession", "ReleaseSession"),
    "pile": ("OrtValue", 400, "Run", "ReleaseValue"),
}
MISUSES = {
    "double-release": "double-release",
    "wrong-release": "wrong-release",
    "borrowed-allocator": "borrowed-release",
    "borrowed-shape": "borrowed-release",
    "use-after-release": "use-after-release",
}
HARMFUL_ORDERS = [
    "allocator-before-tensor",
    "binding-after-session",
    "run-after-env",
    "initializer-before-session",
]
HARMLESS_ORDERS = ["domain-first", "initializer-first", "allocator-after-session"]


class Program:
    def __init__(self, source, *flags):
        self.source = source
        self.path = linked(source, *flags)

    def watch(self, scenario, twin="faulty", options=()):
        return watch(self.path, scenario, twin, options=options)

    def line(self, marker):
        return marked(self.source, marker)

    def lines(self, scenario):
        """Either line of a wrong order explains it."""
        if scenario in ("domain-first", "initializer-first"):
            return [self.line(scenario)]
        return [self.line(scenario), self.line(f"{scenario}, earlier")]


@pytest.fixture(scope="module", params=["c", pytest.param("c++", marks=pytest.mark.downloads)])
def program(request):
    if request.param == "c":
        return Program("faults.c")
    return Program("faults.cc", "-O2", f"-I{downloads.headers()}")


def first_line_shown(text):
    name, line = re.search(r"([\w.]+\.(?:c|cc|h)):(\d+)", text).groups()
    return name, int(line)


@pytest.mark.parametrize("scenario", LEAKS)
def test_leak(program, scenario):
    resource, count, created_by, release_with = LEAKS[scenario]
    done = program.watch(scenario)
    finding = only_fault(done, kind="leak", resource=resource, count=count, created_by=created_by, fails=True)
    assert (finding["release_with"], finding["owner"]) == (release_with, "faults")
    assert place(finding["stack"]) == first_line_shown(done.stderr) == program.line(scenario)
    assert (done.returncode, done.stdout) == (1, "done\n")


def test_a_leaked_session_carries_the_bytes_that_it_keeps_alive(program):
    assert only_fault(program.watch("session"))["bytes"] > 100_000


def test_what_leaked_sessions_share_with_their_released_options_is_not_blamed_on_the_runtime():
    assert_clean(watch(linked("faults.c"), "sessions", "fixed"))
    only_fault(watch(linked("faults.c"), "sessions", "faulty"), kind="leak", resource="OrtSession", count=10)


def test_handles_that_pile_up_until_exit_are_growth_and_fail_unless_only_leaks_should(program):
    done = program.watch("pile-until-exit")
    finding = only_fault(done, kind="growth", resource="OrtValue", held_until="exit", fails=True)
    assert place(finding["stack"]) == program.line("pile")
    assert (done.returncode, finding["at_fault"]) == (1, "caller")
    lenient = program.watch("pile-until-exit", options=["--fail-on", "leak"])
    assert lenient.returncode == 0 and "passed, but OrtValue grew" in lenient.stderr


@pytest.mark.parametrize("scenario", MISUSES)
def test_misuse(program, scenario):
    done = program.watch(scenario)
    finding = only_fault(done, kind=MISUSES[scenario], count=1, fails=True)
    assert place(finding["stack"]) == first_line_shown(done.stderr) == program.line(scenario)
    assert place(finding["other_stack"]) == program.line(f"{scenario}, earlier")
    # Without ortprobe, the invalid releases kill the program.
    assert (done.returncode, done.stdout) == (1, "done\n")


@pytest.mark.downloads
def test_a_handle_that_is_freed_as_memory_names_its_release_function():
    program = Program("faults.cc", "-O2", f"-I{downloads.headers()}")
    expected = {"resource": "OrtMemoryInfo", "misused_by": "free", "release_with": "ReleaseMemoryInfo"}
    finding = only_fault(program.watch("freed-handle"), kind="mismatched-free", **expected)
    assert place(finding["stack"]) == program.line("freed-handle")
    assert_clean(program.watch("freed-handle", "fixed"))


@pytest.mark.parametrize("scenario", HARMFUL_ORDERS)
def test_harmful_order(program, scenario):
    done = program.watch(scenario)
    # ORT goes on to use freed memory, which may well kill it.
    (finding,) = [finding for finding in faults(done) if finding["kind"] != "crash"]
    assert (finding["kind"], finding["fails"], done.returncode) == ("release-order", True, 1)
    assert place(finding["stack"]) in program.lines(scenario)


@pytest.mark.parametrize("scenario", HARMLESS_ORDERS)
def test_harmless_order_warns_without_failing(program, scenario):
    done = program.watch(scenario)
    finding = only_fault(done, kind="release-order", fails=False)
    assert place(finding["stack"]) in program.lines(scenario)
    assert done.returncode == 0


@pytest.mark.parametrize("scenario", [*LEAKS, *MISUSES, *HARMFUL_ORDERS, *HARMLESS_ORDERS])
def test_fixed_twin_is_clean(program, scenario):
    assert_clean(program.watch(scenario, "fixed"))


@pytest.mark.parametrize("scenario", ["lawful-orders", "address-reuse", "off-table", "lending-allocator"])
def test_correct_programs_are_never_accused(scenario):
    assert_clean(watch(linked("faults.c"), scenario, "fixed"))
