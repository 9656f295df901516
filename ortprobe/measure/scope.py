"""What happened in a ledger since some moment, and what may undermine a verdict on it."""

from __future__ import annotations

import errno
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortprobe.judge.causes import Cause, find_causes
from ortprobe.judge.evidence import Address, Key, Misuse, Module, Site, Snapshot
from ortprobe.judge.findings import misuse_findings, resource_findings, retained_findings
from ortprobe.judge.stacks import Stacks
from ortprobe.judge.verdict import Observation
from ortprobe.ledger import layout
from ortprobe.ledger.nodes import nodes_of
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.tables import SITE_MASK
from ortprobe.measure.explanation import explain
from ortprobe.measure.holdings import HoldingsReader, largest_input, model_name
from ortprobe.measure.reading import Readings
from ortprobe.report.data import NOT_HANDLES, Counts, Finding, Frame, Node, Report, Result
from ortprobe.report.hints import with_hint
from ortprobe.report.policy import check_fail_on, make_report
from ortprobe.report.suppressions import load_suppressions, project_suppressions
from ortprobe.system.symbols.demangle import readable
from ortprobe.system.temporary import remedy


def name_addresses(addresses: Iterable[Address]) -> dict[Address, tuple[Frame, ...]]:
    """The frames at each address, innermost inlined call first."""
    wanted = list(addresses)
    if not wanted:
        return {}
    # Imported late: a clean result has nothing to name.
    from ortprobe.system.symbols import symbolize

    return {at: tuple(Frame(*each) for each in found) for at, found in symbolize(wanted).items()}


def _has_text(module: Module, text: str) -> bool:
    """Whether a library's file holds a string. One that cannot be read gets the benefit of the doubt."""
    try:
        return f"{text}\0".encode() in Path(module.path).read_bytes()
    except OSError:
        return True


def _why_stopped(error: int) -> str:
    if error == errno.EDEADLK:
        return "recording stopped, because a signal handler that uses ORT or the heap interrupted the tracer"
    if step := remedy(error):
        return (
            "the ledger is full, so later resources went unrecorded: it could not grow in the temporary "
            f"folder ({os.strerror(error)}); {step}"
        )
    if error:
        return f"the ledger is full, so later resources went unrecorded ({os.strerror(error)})"
    return "the ledger is full, so later resources went unrecorded; raise ORTPROBE_LEDGER_MB"


class Scope:
    """What a ledger records from now on, or with `from_start` in its whole life.

    `runtime` leaves out the others.
    Python's objects are never outstanding, so a window does not count them.
    """

    def __init__(self, ledger: Ledger, runtime: Path | None = None, *, from_start: bool = False) -> None:
        self.ledger = ledger
        self.stacks = Stacks(name_addresses)
        self._runtime = runtime
        self._counts_objects = from_start
        self._counters = {} if from_start else ledger.counters()
        self._calls = 0 if from_start else ledger.calls()
        self._unmodelled = 0 if from_start else int(ledger.header["unmodelled_calls"])
        self._epoch = 0 if from_start else int(ledger.header["epoch"])
        self._same: dict[str, bool] = {}
        self._left_out = False
        self.causes: list[Cause] = []

    def _is_ours(self, path: str) -> bool:
        if self._runtime and path not in self._same:
            self._same[path] = os.path.realpath(path) == os.path.realpath(self._runtime)
        return self._same.get(path, True)

    def covers(self, site: Site) -> bool:
        runtime = (
            next((call.runtime for call in site.call.chain if call.runtime), None) if site.call else None
        )
        return runtime is None or self._is_ours(runtime.path)

    def _counts(self, site: Site) -> bool:
        return self.covers(site) and (self._counts_objects or not site.is_python_object)

    @property
    def used(self) -> bool:
        return self.ledger.calls() != self._calls

    def outstanding(self, snapshot: Snapshot) -> dict[str, int]:
        numbers: Counter[str] = Counter()
        for key in (
            snapshot.keys[self.ledger.traits(snapshot.keys).is_handle].tolist() if snapshot.handles else ()
        ):
            group = self.ledger.group(key)
            if not group.excused and self._counts(group.site):
                numbers[group.site.resource] += snapshot.amount(key).number
        return dict(numbers)

    def counts(self, outstanding: dict[str, int]) -> dict[str, Counts]:
        created: Counter[str] = Counter()
        for site, number in self.ledger.activity(self._counters)[0]:
            if self._counts(site):
                created[site.resource] += number
        # Another thread may have made one between the two readings.
        created |= Counter(outstanding)
        return {
            name: Counts(number, number - outstanding.get(name, 0))
            for name, number in sorted(created.items())
        }

    def misuses(self) -> list[Misuse]:
        return [misuse for misuse in self.ledger.activity(self._counters)[1] if self.covers(misuse.offender)]

    def _nodes(self, key: Key) -> dict[int, Node]:
        return nodes_of(self.ledger.log, key & SITE_MASK, self._epoch)

    def misuse_findings(self) -> list[Finding]:
        misuses = self.misuses()
        names = MethodNames(site for m in misuses for site in (m.offender, m.other) if site)
        return [with_hint(names.finding(each)) for each in misuse_findings(misuses, self.stacks, self._nodes)]

    def findings(self, seen: Observation, *, retained: Snapshot | None = None) -> list[Finding]:
        """Misuse, then leaks and growth; then a summary of the rest of `retained`."""
        causes = find_causes(seen)
        self.causes = [cause for cause in causes if self.covers(cause.head.site)]
        self._left_out = any(cause.head.kind != "retained" for cause in set(causes) - set(self.causes))
        names = MethodNames(cause.head.site for cause in self.causes if cause.head.evidence)
        found = [names.finding(each) for each in resource_findings(self.causes, seen, self._nodes, _has_text)]
        found += retained_findings(causes, replace(seen, live=retained)) if retained else []
        return [*self.misuse_findings(), *map(with_hint, found)]

    def memory(self, readings: Readings | None, seen: Observation) -> dict[str, Any]:
        """A result's fields on its memory and its model. Call `findings` first."""
        by_key, earlier = self.ledger.session_records(), readings.earlier_sessions if readings else {}
        records = list(by_key.values())
        models = {
            earlier[key].name if key in earlier else model_name(self.ledger, by_key[key]) for key in by_key
        }
        reader = readings and HoldingsReader(self.ledger, self.causes, seen, name_addresses, earlier)
        has_threshold = self.ledger.has(layout.STATUS_MMAP_THRESHOLD)
        return {
            "memory": readings and reader and explain(readings, reader, has_threshold=has_threshold),
            "model": models.pop() if len(models) == 1 else None,
            "input_shapes": (len(records) == 1 and largest_input(records[0])) or None,
        }

    def left_out(self) -> list[str]:
        """A note, if `findings` met a fault in another runtime."""
        note = "something piled up in another runtime, such as that of `import onnxruntime`, and is left out"
        return [f"{note}; ortprobe.probe() sees them all"] if self._left_out else []

    def doubts(self) -> list[str]:
        """Why nothing may be called clean."""
        ledger = self.ledger
        runtimes = [entry for entry in ledger.runtimes() if self._is_ours(entry[0].path)]
        doubts = [f"{info.path} could not be hooked: {refusal}" for info, _, refusal in runtimes if refusal]
        if not runtimes:
            doubts.append("no ONNX Runtime is loaded in the process, so there was nothing to look at")
        if ledger.full:
            doubts.append(_why_stopped(int(ledger.header["full_because"])))
        if ledger.has(layout.STATUS_UNHOOKED):
            doubts.append("some imports could not be hooked, so resources may have been missed")
        if ledger.header["unmodelled_calls"] != self._unmodelled:
            function = ledger.log.text(ledger.header["unmodelled"])
            doubts.append(
                f"{function} was called, which is unknown to ortprobe: what it hands out is not tracked"
            )
        if ledger.has(layout.STATUS_UNFOLLOWED):
            doubts.append(
                "a vendor object lies in no heap block that was seen, so its end could not be followed"
            )
        return doubts

    def result(
        self, name: str, findings: list[Finding], outstanding: dict[str, int], **fields: Any
    ) -> Result:
        """Makes the result. `fields` are its own, and their `error` and `notes` come before the ledger's."""
        doubts = self.doubts()
        errors = [error for error in (fields.pop("error", None), *doubts) if error]
        notes = [*fields.pop("notes", []), *doubts]
        if self.ledger.has(layout.STATUS_SANITIZER):
            notes.append(
                "the program runs under a sanitizer, so heap leaks and mismatched frees are left to it; "
                "handles, mappings, descriptors and threads are still paired"
            )
        known = [entry for entry in self.ledger.runtimes() if self._is_ours(entry[0].path)]
        runtimes = [info for info, used, _ in known if used] or [info for info, _, _ in known]
        error = errors[0] if errors else None
        counts = self.counts(outstanding)
        if self.ledger.has(layout.STATUS_NO_ARENA) and not self.ledger.has(layout.STATUS_SANITIZER):
            symbol = self.ledger.log.text(int(self.ledger.header["unhooked_arena"]))
            which = f"arenas of class {readable('_Z' + symbol)}" if symbol else "arenas"
            notes.append(
                f"the {which} of this build could not be followed; leaks inside them show with the arena off"
            )
        return Result(name, findings, notes=notes, error=error, runtimes=runtimes, counts=counts, **fields)


class Policy:
    """The caller's `suppress` and `fail_on`, checked before anything is measured."""

    def __init__(self, suppress: Any, fail_on: Any) -> None:
        self._fail_on = fail_on
        self.needs_evidence = isinstance(check_fail_on(fail_on), frozenset)
        self._suppressions = load_suppressions(suppress)

    def report(self, result: Result) -> Report:
        # The project's own are read only when there is something to suppress: every test comes here.
        project = project_suppressions(Path.cwd()) if result.findings else []
        return make_report([result], suppressions=[*self._suppressions, *project], fail_on=self._fail_on)


class MethodNames:
    """Names the frames of a stripped ORT, in stacks that were made from `sites`.

    It comes last, so that the names change no grouping, and so that a clean result reads no library for them.
    """

    def __init__(self, sites: Iterable[Site]) -> None:
        self._paths: dict[tuple[str | None, int | None], set[str]] = defaultdict(set)
        for site in sites:
            for native in (site.native, *(call.native for call in site.chain)):
                for module, offset in native:
                    if module.runtime or (module.owned and not module.vendor):
                        self._paths[module.name, offset].add(module.path)

    def _frame(self, frame: Frame) -> Frame:
        paths = self._paths.get((frame.module, frame.offset), ())
        if frame.function or frame.offset is None or len(paths) != 1:
            return frame
        # Imported late, as the other names are.
        from ortprobe.system.symbols import method_name

        return replace(frame, function=method_name(next(iter(paths)), frame.offset))

    def stack(self, stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
        return tuple(map(self._frame, stack))

    def finding(self, finding: Finding) -> Finding:
        """Names the frames of a finding. One-time memory is in every result, and is left as it is."""
        if finding.kind == "retained" and finding.resource in NOT_HANDLES:
            return finding
        return replace(finding, stack=self.stack(finding.stack), other_stack=self.stack(finding.other_stack))
