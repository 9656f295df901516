"""Ruby, where only finalizers release: garbage is no finding, and what the program keeps to its end is."""

import pytest
from support.languages import FIXTURES
from support.watching import assert_clean, installed_runtime, only_fault, watch

pytestmark = pytest.mark.downloads


@pytest.mark.parametrize("when", [(), ("at_exit",)], ids=["in the script", "in an at_exit block"])
def test_sessions_that_are_kept_fail_and_those_that_wait_for_the_collector_do_not(when):
    command = ["ruby", FIXTURES / "collected.rb", installed_runtime()]
    assert_clean(watch(*command, "drops", *when))
    done = watch(*command, "keeps", *when)
    finding = only_fault(
        done, resource="OrtSession", count=40, held_until="exit", language="ruby", fails=True
    )
    assert finding["hint"].startswith("in Ruby, drop every reference")
