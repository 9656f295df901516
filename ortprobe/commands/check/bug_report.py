"""Makes the bug report for a judged report, and tells the user what is in it.

Files are only added to the user's folder, and never replaced.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ortprobe.api.providers import provider_key
from ortprobe.commands.check import child_jobs, issue
from ortprobe.commands.check.case import MODEL, WEIGHTS
from ortprobe.commands.check.program import Program, Verified, checks_for, verify
from ortprobe.commands.check.sample import Sample, make_sample
from ortprobe.commands.check.target import WORK, Sighting, choose, find_again, kind_of
from ortprobe.commands.check.trials import Children
from ortprobe.contract import session_makers
from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.errors import UsageError
from ortprobe.probes import Settings, plan
from ortprobe.probes.catalog import Probe
from ortprobe.probes.pool import pool
from ortprobe.probes.runner import RunOptions
from ortprobe.report import messages
from ortprobe.report.data import OUTSTANDING_KINDS, Report, RuntimeInfo
from ortprobe.text import paragraph, printable

# A part of a model can loop without end on other values. It gets this many times what the whole took.
_TIME_FACTOR, _LEAST_SECONDS = 20, 60.0
_MOST_LISTED = 10
PROGRAM, ISSUE = "reproduce.c", "issue.md"


def make_bug_report(
    report: Report, probes: Sequence[Probe], options: RunOptions, folder: Path, say: Callable[[str], None]
) -> None:
    """Writes a bug report on the first failing finding into `folder`. `say` gets the progress and summary."""
    chosen = choose(report, probes)
    if chosen is None:
        failed = report.verdict == "failed"
        why = "the probes that failed do not use your model" if failed else "there is no failing finding"
        say(f"no bug report was written: {why}")
        return
    probe, sighting = chosen
    finding, build = sighting.finding, sighting.build
    say(f"making a bug report on {printable(probe.name)}, {messages.title(finding, sighting.result.signal)}")
    options = replace(options, jobs=1, valgrind=finding.kind == "memory-error")
    probe_timeout = min(options.timeout, max(_TIME_FACTOR * (sighting.result.seconds or 0), _LEAST_SECONDS))
    builds = list(dict.fromkeys([build, *(result.runtimes[0] for result in report.results)]))
    with pool([Path(each.path) for each in builds], probe.settings.libraries) as processes:
        children = Children(processes, options, probe_timeout)
        files = children.new_folder()
        probe, sighting = _better_probe(children, probe, sighting)
        sample = make_sample(children, probe, sighting, files, say)

        say(f"  compiling and running {PROGRAM}")
        program = _program(children, probe, sample)
        checks = checks_for(sample.sighting.finding, sample.sighting.result, options.iterations)
        verified = verify(children, program, checks, files / MODEL, builds)
        answers = {each: _has_fault(children, probe, sample, each) for each in builds}
        (files / PROGRAM).write_text(verified.text, "utf-8")
        (files / ISSUE).write_text(issue.text(sample, program, verified, answers), "utf-8")
        _deliver(files, folder)
        names = ", ".join(sorted(file.name for file in files.iterdir()))
    say(f"wrote a bug report to {printable(str(folder))}: {names}")
    for line in _summary(sample, program, verified):
        say(f"  {printable(line)}")


def _better_probe(children: Children, probe: Probe, sighting: Sighting) -> tuple[Probe, Sighting]:
    """Changes to a probe that repeats session creation, if that shows the fault better.

    A fault of creating a session needs no run. And what a session loses once grows only with sessions.
    """
    finding = sighting.finding
    needs_rate = finding.kind in OUTSTANDING_KINDS
    in_creation = finding.during in session_makers()
    if not WORK[kind_of(probe)].runs or not (in_creation or (needs_rate and not finding.per_iteration)):
        return probe, sighting
    (planned,) = plan(Settings(), ["session" if in_creation else "session-and-run"])
    other = replace(planned, settings=probe.settings)
    result = children.probe(sighting.build, other)
    again = result and find_again(sighting, result)
    return (other, again) if again and (again.finding.per_iteration or not needs_rate) else (probe, sighting)


def _program(children: Children, probe: Probe, sample: Sample) -> Program:
    settings, work, provider = sample.settings, WORK[kind_of(probe)], None
    if kind_of(probe) == "custom-ops":
        settings = Settings(custom_ops=settings.custom_ops)
    if settings.provider and not settings.provider_library and provider_key(settings.provider) != "cpu":
        provider = children.ask(sample.sighting.build, child_jobs.provider_name, settings.provider)
    # Without the arena, each buffer that it would have held is a heap block, which the program can count.
    arena = work.arena and sample.sighting.finding.resource not in ("arena", ALLOCATOR_BLOCK)
    return Program(work, arena, settings, sample.feeds, sample.outputs, provider, sample.is_ort_format)


def _has_fault(children: Children, probe: Probe, sample: Sample, build: RuntimeInfo) -> str:
    """Whether a build has the fault with the report's model, in words for the issue."""
    if build == sample.sighting.build:
        return "yes"
    result = children.probe(build, replace(probe, settings=sample.settings))
    if result is None or result.skipped:
        return "unknown: it cannot run this"
    if find_again(sample.sighting, result):
        return "yes"
    if result.error or result.signal:
        return "unknown: the probe did not finish"
    return "no, but it has another fault" if result.verdict == "failed" else "no"


def _summary(sample: Sample, program: Program, verified: Verified) -> Iterator[str]:
    if sample.operators:
        origin = f", cut from {_listed(sample.origin)}" if sample.origin else ""
        yield f"{MODEL} has {issue.operators(sample)}{origin}"
    if sample.note:
        yield f"{MODEL}: {sample.note}"
    if verified.doubt:
        yield f"{PROGRAM} is NOT confirmed to reproduce it: {verified.doubt}"
        yield from (f"  {line}" for line in paragraph(verified.detail)[-_MOST_LISTED:] if line)
    else:
        runs = (f"{ended.ending} on {build.version}" for build, ended in verified.runs.items())
        yield f"{PROGRAM} reproduces it: it {'; '.join(runs)}"
    if sample.values:
        yield f"YOUR OWN VALUES REMAIN, since they could not be replaced: {_listed(sample.values)}"
    elif sample.operators:
        yield "all weights and inputs are generated"
    yours = ["the operators and their shapes"] if sample.operators else []
    yours += [f"the attributes {_listed(sample.attributes)}"] if sample.attributes else []
    yours += sample.texts
    if options := program.settings.provider_options:
        yours.append(f"the provider options {_listed([f'{key}={value}' for key, value in options.items()])}")
    if program.settings.libraries:
        names = _listed([path.name for path in program.settings.libraries])
        yours.append(f"the name of {names}, and of its functions and source files in the stack")
        yield f"the program needs {names}, which is not copied"
    if yours:
        yield f"also yours, so read before you share: {'; '.join(yours)}"


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more


def check_folder(folder: Path) -> None:
    """Raise `UsageError` now if `_deliver` would later. Changes nothing."""
    for name in (MODEL, WEIGHTS, PROGRAM, ISSUE):
        if os.path.lexists(folder / name):
            raise UsageError(
                f"--bug-report would overwrite {folder / name}", "name another folder, or remove that file"
            )
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path) or path == path.parent)
    try:
        os.rmdir(tempfile.mkdtemp(prefix=".ortprobe-", dir=nearest))
    except OSError as error:
        raise _unwritable(folder, error) from None


def _deliver(files: Path, folder: Path) -> None:
    """Copies all that is in `files`, or nothing."""
    check_folder(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            for file in files.iterdir():
                with file.open("rb") as source, (folder / file.name).open("xb") as copy:
                    undo.callback((folder / file.name).unlink)
                    shutil.copyfileobj(source, copy)
            undo.pop_all()
    except OSError as error:
        raise _unwritable(folder, error) from None


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot write a bug report to {folder}: {error.strerror}", "name a folder that you can write to"
    )
