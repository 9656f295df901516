"""A server's container of outputs is one finding if it has no bound, and none if it has."""

import pytest
from support.watching import assert_clean, faults, linked, only_fault, watch

pytestmark = pytest.mark.slow

REQUESTS = 3000
DIES_AT = 2400


@pytest.mark.parametrize(
    ("scenario", "kind", "count"),
    [
        ("cache-and-reloads", "growth", REQUESTS),
        ("batch-and-reloads", "growth", REQUESTS),
        ("consumer-dies", "growth", REQUESTS - DIES_AT),
        ("bound-outputs-leak", "leak", REQUESTS),
        ("bound-outputs-pile", "growth", REQUESTS),
    ],
)
def test_only_the_twin_without_a_bound_is_reported(scenario, kind, count):
    program = linked("containers.c")
    assert_clean(watch(program, scenario, "fixed"))
    only_fault(watch(program, scenario, "faulty"), kind=kind, resource="OrtValue", count=count)


def test_outputs_that_stopped_piling_up_long_before_the_end_have_levelled_off():
    assert_clean(watch(linked("containers.c"), "two-models", "faulty"))


def test_leaked_bound_outputs_do_not_hide_what_grows_in_another_session():
    program = linked("containers.c")
    assert_clean(watch(program, "bound-beside-profiled", "fixed"))
    found = faults(watch(program, "bound-beside-profiled", "faulty"))
    assert {(each["kind"], each["resource"], each["during"]) for each in found} == {
        ("leak", "OrtValue", None),
        ("growth", "heap", "RunWithBinding"),
    }
