"""Running a test on the installed runtime and, in the downloads tier, on old published ones."""

import contextlib

import pytest

import ortprobe
from support import downloads


def builds(*versions):
    """A fixture that gives the installed runtime and then each of `versions`."""
    params = ["installed", *(pytest.param(version, marks=pytest.mark.downloads) for version in versions)]

    @pytest.fixture(params=params)
    def build(request):
        return ortprobe.load(None if request.param == "installed" else downloads.runtime(request.param))

    return build


@contextlib.contextmanager
def no_leaks(ort):
    """The block must call the runtime, release all that it creates, and misuse nothing."""
    with ort.track() as tracker:
        yield
    assert tracker.used
    assert tracker.outstanding() == {}
    assert list(tracker.report.findings) == []
