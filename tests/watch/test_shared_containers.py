"""A container is judged whole, whichever callers fill it."""

import pytest
from support.watching import assert_clean, faults, linked, only_fault, watch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("scenario", "resource"), [("handles", "OrtValue"), ("heap", "heap")])
def test_a_caller_that_takes_over_a_full_cache_is_not_rising(scenario, resource):
    assert_clean(watch(linked("shared.c"), scenario, "fixed"))
    found = faults(watch(linked("shared.c"), scenario, "faulty"))
    assert {(each["resource"], each["evidence"]) for each in found} == {(resource, "rising")}


@pytest.mark.parametrize("scenario", ["middle-step", "last-step"])
def test_a_buffer_that_doubles_once_for_another_caller_is_rising(scenario):
    assert_clean(watch(linked("shared.c"), scenario, "fixed"))
    only_fault(watch(linked("shared.c"), scenario, "faulty"), evidence="rising", bytes=204800)
