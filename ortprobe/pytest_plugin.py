"""The pytest plug-in. Every pytest run imports it, so it imports the rest of ortprobe only when asked."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ortprobe.report.budget import Budget
    from ortprobe.report.data import Report
    from ortprobe.report.policy import FailOn
    from ortprobe.report.suppressions import Suppression
    from ortprobe.runtime import Runtime

_MARKER = "no_ort_leaks"
_SIGNATURE = f"{_MARKER}(repeat=None, suppress=None, fail_on='growth')"
_BUDGET = "ort_memory"
_BUDGET_SIGNATURE = f"{_BUDGET}(max_peak=None, max_growth=None)"
_PLUGIN = "ortprobe-checks"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ortprobe", "ONNX Runtime leak checks")
    group.addoption("--ortprobe", action="store_true", help="check every test for ONNX Runtime leaks")
    group.addoption(
        "--ort-lib",
        metavar="PATH",
        action="append",
        default=[],
        help="run the tests that use the `ort` fixture against this build (repeatable)",
    )
    group.addoption(
        "--ort-suppress",
        metavar="FILE",
        action="append",
        default=[],
        help="a TOML file of suppressions, beside those in pyproject.toml (repeatable)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_SIGNATURE}: fail if the test leaks ONNX Runtime handles or misuses them; "
        "with repeat=N, run it N times after a warm-up and also fail if memory keeps growing",
    )
    config.addinivalue_line(
        "markers",
        f"{_BUDGET_SIGNATURE}: fail, and say why, if resident memory rises further than this in the test, or "
        'stays higher after it; a size is bytes or a text such as "500MB"',
    )
    config.pluginmanager.register(_Checks(config), _PLUGIN)


@pytest.fixture(scope="session")
def _ort_library(request: pytest.FixtureRequest) -> Path | None:
    """The build behind `ort`. It is a fixture of its own so that users can override `ort`."""
    if hasattr(request, "param"):
        return Path(request.param)
    checks: Any = request.config.pluginmanager.get_plugin(_PLUGIN)
    builds: list[Path] = list(checks.builds)
    if len(builds) > 1:
        warnings.warn(
            "a test that pytest cannot parametrize gets only the first --ort-lib; "
            "name `ort` as a parameter of a plain test function",
            pytest.PytestWarning,
            stacklevel=1,
        )
    return builds[0] if builds else None


@pytest.fixture(scope="session")
def ort(_ort_library: Path | None) -> Runtime:
    """The ONNX Runtime build of --ort-lib, or else the one that `ortprobe.load()` finds."""
    from ortprobe import load
    from ortprobe.errors import UsageError

    try:
        return load(_ort_library)
    except UsageError as error:
        problem = str(error)
    pytest.fail(problem, pytrace=False)


class _Checks:
    """Measures the tests that ask for it, and adds up what they report, also from xdist's workers."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._everything: bool = config.getoption("ortprobe")
        self._tallies: dict[str, dict[str, Any]] = {}
        self._totals: Counter[str] = Counter()
        self._unused: list[str] | None = None
        self._shared: list[Suppression] | None = None
        self.builds: dict[Path, str] = {}
        if config.getoption("ort_lib") or os.environ.get("ORTPROBE_LIB"):
            from ortprobe.api.search import preload_libstdcxx

            preload_libstdcxx(self._paths("ort_lib") or [None])  # before a test imports numpy
        if self._everything or config.getoption("ort_lib") or config.getoption("ort_suppress"):
            self._prepare()

    def _prepare(self) -> None:
        """Refuse bad options once, before any test."""
        from ortprobe.errors import UsageError

        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            self._suppressions()
            self.builds = _name_builds(self._paths("ort_lib"))
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None

    def _paths(self, option: str) -> list[Path]:
        return [self._config.invocation_params.dir / path for path in self._config.getoption(option)]

    def _suppressions(self) -> list[Suppression]:
        """Those for every test. Not a property, which pytest 7 would evaluate as it looks for fixtures."""
        from ortprobe.report.suppressions import load_suppressions, project_suppressions

        if self._shared is None:
            given = load_suppressions(self._paths("ort_suppress"))
            self._shared = [*given, *project_suppressions(self._config.rootpath)]
        return self._shared

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if self.builds and "_ort_library" in metafunc.fixturenames:
            ids = list(self.builds.values())
            metafunc.parametrize("_ort_library", list(self.builds), ids=ids, indirect=True, scope="session")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """A budget's causes can name a fixture's session only if that was seen as it was made."""
        if any(item.get_closest_marker(_BUDGET) for item in session.items):
            from ortprobe.errors import UsageError
            from ortprobe.ledger.in_process import attach

            with suppress(UsageError):  # each of those tests fails with it
                attach()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, None]:
        marker, budget = item.get_closest_marker(_MARKER), item.get_closest_marker(_BUDGET)
        if marker is None and budget is None and not self._everything:
            yield
            return
        # From inside runtest, a leak is a failure like any other to xfail, --pdb and other plug-ins.
        runtest = item.runtest
        if marker or self._everything:
            runtest = partial(self._check, item, runtest, marker)
        vars(item)["runtest"] = partial(self._check_budget, item, runtest, budget) if budget else runtest
        yield
        del vars(item)["runtest"]

    def _check_budget(self, item: pytest.Item, runtest: Callable[[], None], marker: pytest.Mark) -> None:
        __tracebackhide__ = True
        from ortprobe.errors import UsageError
        from ortprobe.measure.budgeting import within_budget
        from ortprobe.report.policy import make_report

        try:
            budget, suppressions = _budget(marker), self._suppressions()
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        report = make_report([within_budget(runtest, budget, item.name)], suppressions=suppressions)
        dataclasses.replace(report, notes=[]).assert_clean()

    def _check(self, item: pytest.Item, runtest: Callable[[], None], marker: pytest.Mark | None) -> None:
        __tracebackhide__ = True
        from ortprobe.errors import UsageError

        try:
            repeat, own, fail_on = _marker_options(marker)
            suppressions = [*own, *self._suppressions()]
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        try:
            report, used = _measure(item, runtest, repeat, suppressions, fail_on)
        except _HasOwnOutcome:
            return
        if marker is None and not used and report.verdict != "failed":
            return

        named = [(finding, result.name) for result in report.results for finding in result.findings]
        hidden = [(finding, name) for finding, name in named if finding.suppressed]
        unused = [each for each in suppressions if not any(each.matches(*pair) for pair in hidden)]
        self._tallies[item.nodeid] = {
            "suppressed": len(hidden),
            "unused": [str(each) for each in self._suppressions() if each in unused],
            "unused_own": sum(each in unused for each in own),
        }
        # A suppression that this test did not need may serve another, so only the summary names it.
        dataclasses.replace(report, notes=[]).assert_clean()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if call.when != "call" or not (item.nodeid in self._tallies or item.get_closest_marker(_BUDGET)):
            return
        report.ortprobe = self._tallies.pop(item.nodeid, None)  # xdist carries plain attributes over
        from ortprobe.report.data import LeakError

        if report.failed and call.excinfo is not None and isinstance(call.excinfo.value, LeakError):
            report.longrepr = _plain_failure(item, str(call.excinfo.value))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        tally = getattr(report, "ortprobe", None)
        if tally is None:
            return
        self._totals.update(checked=1, suppressed=tally["suppressed"], unused_own=tally["unused_own"])
        before = tally["unused"] if self._unused is None else self._unused
        self._unused = [each for each in dict.fromkeys(before) if each in tally["unused"]]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._totals and not self._everything:
            return
        from ortprobe.text import plural

        unused = self._unused or []
        parts = [f"{plural(self._totals['checked'], 'test')} checked for ONNX Runtime leaks"]
        if self._totals["suppressed"]:
            parts.append(f"{plural(self._totals['suppressed'], 'finding')} suppressed")
        if count := len(unused) + self._totals["unused_own"]:
            parts.append(plural(count, "unused suppression"))
        terminalreporter.write_line(f"ortprobe: {', '.join(parts)}")
        for suppression in unused:
            terminalreporter.write_line(f"  unused suppression: {suppression}")


class _HasOwnOutcome(Exception):
    """A unittest test failed or was skipped, which its runner records instead of raising."""


def _measure(
    item: pytest.Item,
    runtest: Callable[[], None],
    repeat: int | None,
    suppressions: list[Suppression],
    fail_on: Any,
) -> tuple[Report, bool]:
    """The test's report, and whether it called ONNX Runtime."""
    __tracebackhide__ = True
    from ortprobe.measure.probing import probe
    from ortprobe.measure.tracking import track

    def step() -> None:
        __tracebackhide__ = True
        # From Python 3.11 an IsolatedAsyncioTestCase keeps its closed runner, and then refuses to run again.
        if hasattr(case := getattr(item, "instance", None), "_asyncioRunner"):
            vars(case)["_asyncioRunner"] = None
        runtest()
        if getattr(item, "_excinfo", None):
            raise _HasOwnOutcome

    with track(suppress=suppressions, fail_on=fail_on) as tracker:
        step()
    if repeat is None or tracker.report.verdict == "failed":
        return tracker.report, tracker.used
    # That run was the first half of the warm-up.
    return probe(step, iterations=repeat, warmup=1, suppress=suppressions, fail_on=fail_on), True


def _marker_options(marker: pytest.Mark | None) -> tuple[int | None, list[Suppression], FailOn]:
    from ortprobe.errors import UsageError
    from ortprobe.report.policy import check_fail_on
    from ortprobe.report.suppressions import load_suppressions

    options = dict(marker.kwargs) if marker else {}
    repeat, own = options.pop("repeat", None), options.pop("suppress", None)
    fail_on = options.pop("fail_on", "growth")
    if marker and (marker.args or options):
        given = ", ".join([*map(repr, marker.args), *(f"{name}=" for name in options)])
        raise UsageError(f"{_MARKER} does not take {given}", f"its keywords are {_SIGNATURE}")
    if repeat is not None and (type(repeat) is not int or repeat < 1):
        raise UsageError(f"{_MARKER}: repeat cannot be {repeat!r}", "give a whole number, such as repeat=20")
    return repeat, load_suppressions(own), check_fail_on(fail_on)


def _budget(marker: pytest.Mark) -> Budget:
    from ortprobe.errors import UsageError
    from ortprobe.report.budget import Budget
    from ortprobe.text import read_size

    given = {name: value for name, value in marker.kwargs.items() if value is not None}
    if marker.args or not given or set(marker.kwargs) - {"max_peak", "max_growth"}:
        raise UsageError(f"{_BUDGET} takes one or both of its keywords", f"they are {_BUDGET_SIGNATURE}")
    sizes = {}
    for name, value in given.items():
        size = read_size(value) if isinstance(value, str) else value
        if isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < math.inf:
            raise UsageError(
                f"{_BUDGET}: {name} cannot be {value!r}", 'give bytes, or a size such as "500MB"'
            )
        sizes[name] = int(size)
    return Budget(**sizes)


def _plain_failure(item: pytest.Item, text: str) -> object:
    """The findings alone. The traceback would show only how pytest reached the end of the test."""
    try:
        pytest.fail(text, pytrace=False)
    except pytest.fail.Exception:
        plain: Any = item.repr_failure(pytest.ExceptionInfo.from_current())
    if getattr(plain, "reprcrash", None) is not None:
        plain.reprcrash.message = text
    return plain


def _name_builds(paths: list[Path]) -> dict[Path, str]:
    """Each distinct build with its test id: the version, and the folder too where versions are equal."""
    if not paths:
        return {}
    from ortprobe.runtime import load

    versions = {runtime.path.resolve(): runtime.version for runtime in map(load, paths)}
    ids = {}
    for path, version in versions.items():
        rivals = [other for other in versions if versions[other] == version and other != path]
        own = [part for part in path.parts if not any(part in other.parts for other in rivals)]
        ids[path] = f"{version}-{own[0]}" if rivals and own else version
    return ids
