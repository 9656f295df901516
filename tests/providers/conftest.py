import pytest
from support.watching import linked, watch


@pytest.fixture
def load():
    """Watch a host in which ORT loads, calls and unloads a fixture provider `times` times."""

    def load(library, act="", *, faulty=False, how="operators", times=3, options=(), env=None):
        env = {"PROVIDER_ACT": act, "PROVIDER_FAULTY": 1 if faulty else None, **(env or {})}
        return watch(linked("host.c"), how, "-", library, times, options=options, env=env)

    return load
