"""Device memory at addresses that are no heap blocks: who has lost it, and who only keeps it."""

import functools

import pytest
from support import build, standins
from support.watching import assert_clean, installed_runtime, link_flags, marked, only_fault, place, watch

pytestmark = pytest.mark.slow

SOURCE = "../providers/device_program.c"
ALL = {"count": 300, "bytes": 300 * (64 << 20)}


@functools.cache
def program():
    functions = {"cudaMalloc", "cudaFree", "hipMalloc", "hipFree", "hipDeviceReset"}
    runtime = standins.linking(standins.library("libdevice.so", functions))
    framework = standins.linking(build.compile_library("providers/framework.c", flags=runtime))
    flags = [*framework, *runtime, *link_flags(installed_runtime())]
    return build.compile_program("providers/device_program.c", flags=flags)


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_dropped_device_memory_is_lost(vendor):
    done = watch(program(), vendor)
    finding = only_fault(done, kind="leak", evidence="lost", resource=f"{vendor}-device-memory", **ALL)
    assert (finding["release_with"], place(finding["stack"])) == (f"{vendor}Free", marked(SOURCE, vendor))
    assert (done.returncode, done.results[0]["memory"]["cause"]) == (1, "leak")


@pytest.mark.parametrize("how", ["tidy", "hip-reset"])
def test_the_fixed_twins_are_clean(how):
    assert_clean(watch(program(), how))


def test_a_pointer_into_a_block_keeps_it():
    only_fault(watch(program(), "kept"), kind="growth", evidence="rising", **ALL)


@pytest.mark.parametrize("ending", [[], ["exit"]])
def test_another_frameworks_cache_is_no_leak(ending):
    done = watch(program(), "framework", *ending)
    assert_clean(done)
    (cause,) = (each for each in done.results[0]["memory"]["causes"] if each["when"] == "growth")
    assert (cause["cause"], cause["on_device"]) == ("application", True)
    assert "libframework.so" in cause["explanation"][0]


def test_what_another_framework_drops_is_lost():
    only_fault(watch(program(), "framework-drops"), evidence="lost", owner="libframework.so", **ALL)
