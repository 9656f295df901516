"""Scores ortprobe and LeakSanitizer on a range of seeds."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .. import markdown, tools
from ..bench import ORTPROBE, BenchmarkError, progress
from . import judge, launch, truth
from .judge import Score
from .scenario import HANDLES, Scenario, draw


@dataclass(frozen=True)
class Run:
    """`folder` has ortprobe's `report.json` and `stderr`."""

    scenario: Scenario
    folder: Path
    status: int
    undecidable: str | None
    ortprobe: Score
    lsan: Score | None

    @property
    def wrong(self) -> bool:
        """Calling something reachable lost is wrong even where the run is undecidable."""
        return bool(self.ortprobe.falsely_lost) or not (self.undecidable or self.ortprobe.right)

    def __str__(self) -> str:
        outcome = "Wrong" if self.wrong else "Undecidable" if self.undecidable else "Right"
        heading = f"- {outcome}: seed {self.scenario.seed} {_demand(self.scenario)}; status {self.status}"
        return "\n  - ".join([heading, str(self.scenario), *self.ortprobe.mistakes])


def section(
    library: Path, folder: Path, seeds: Sequence[int], ortprobe: Sequence[str], audit: bool, jobs: int = 1
) -> str:
    lsan = tools.find_tool("lsan-stacks") if audit else None

    def run_one(seed: int) -> Run:
        run = run_seed(seed, library, folder, ortprobe, lsan)
        progress(f"server {seed}{': wrong' if run.wrong else ''}")
        return run

    with ThreadPoolExecutor(jobs) as pool:
        runs = list(pool.map(run_one, seeds))
    decidable = [run for run in runs if not run.undecidable]
    reasons = Counter(run.undecidable for run in runs if run.undecidable)
    blocks = [
        "## Servers",
        f"Seeds {seeds[0]} to {seeds[-1]}: {len(decidable)} of {len(runs)} runs are decidable. "
        "A run is right if its fault, if any, fails or is reported as it must, and nothing else fails.",
        "\n".join(f"- {count} undecidable: {reason}." for reason, count in reasons.most_common()),
        markdown.table(["decidable runs", "right", "fault missed", "false alarm"], _rows(decidable)),
        f"Of all {len(runs)} runs, {sum(bool(run.ortprobe.falsely_lost) for run in runs)} call something "
        f"reachable lost, and {sum(bool(run.ortprobe.false_growth) for run in runs)} report innocent growth "
        "that does not fail.",
        _audit(runs) if lsan else "LeakSanitizer was not run.",
        "\n".join(str(run) for run in runs if run.wrong),
        "\n".join(str(run) for run in runs if run.ortprobe.false_growth and not run.wrong),
    ]
    return "\n\n".join(block for block in blocks if block)


def run_seed(
    seed: int, library: Path, folder: Path, ortprobe: Sequence[str] = ORTPROBE, lsan: tools.Tool | None = None
) -> Run:
    scenario = draw(seed)
    watched, audited = folder / f"{seed}-ortprobe", folder / f"{seed}-lsan"
    status = launch.run(scenario, library, [*ortprobe, "watch", "--json", "report.json", "--"], watched)
    try:
        report = json.loads((watched / "report.json").read_text())
    except (OSError, ValueError) as error:
        said = (watched / "stderr").read_text(errors="replace")[-2000:]
        raise BenchmarkError(f"seed {seed} left no readable report ({error}):\n{said}") from None
    second_opinion = None
    if lsan and judge.lsan_can_run(scenario):
        launch.run(scenario, library, lsan.prefix, audited)
        second_opinion = judge.lsan(scenario, lsan.records(audited))
    score = judge.ortprobe(scenario, status, report)
    return Run(scenario, watched, status, truth.undecidable(scenario), score, second_opinion)


def _demand(scenario: Scenario) -> str:
    if truth.must_fail(scenario):
        return "must fail"
    return "must report growth" if scenario.fault else "must pass"


def _rows(runs: Sequence[Run]) -> Iterator[list[str]]:
    groupings: list[Callable[[Scenario], str | None]] = [
        lambda each: "all",
        _demand,
        lambda each: f"fault: {each.fault_kind or 'none'}",
        lambda each: f"resource: {_family(each.fault.resource)}" if each.fault else None,
        lambda each: f"threads: {each.traffic}",
        lambda each: f"ending: {each.ending}",
        lambda each: f"program: {each.program}",
    ]
    for label_of in groupings:
        for label in sorted({label for run in runs if (label := label_of(run.scenario))}):
            scores = [run.ortprobe for run in runs if label_of(run.scenario) == label]
            missed, alarms = sum(each.missed for each in scores), sum(bool(s.false_alarms) for s in scores)
            yield [label, _share(scores), str(missed), str(alarms)]


def _family(resource: str) -> str:
    return "handle" if resource in HANDLES else resource


def _share(scores: Sequence[Score]) -> str:
    right = sum(score.right for score in scores)
    return f"{right} of {len(scores)} ({right / len(scores):.1%})" if scores else "no runs"


def _audit(runs: Sequence[Run]) -> str:
    audited = [(run, run.lsan) for run in runs if run.lsan]
    disputed = [
        f"- Seed {run.scenario.seed} ({run.scenario}): LeakSanitizer {'; '.join(lsan.mistakes)}"
        for run, lsan in audited
        if lsan.falsely_lost or (lsan.missed and judge.lsan_can_see(run.scenario))
    ]
    decidable = [(run, lsan) for run, lsan in audited if not run.undecidable]
    visible = [
        pair for pair in decidable if not pair[0].scenario.fault or judge.lsan_can_see(pair[0].scenario)
    ]
    rows = (
        [label, _share([run.ortprobe for run, _ in pairs]), _share([lsan for _, lsan in pairs])]
        for label, pairs in (("all of them", decidable), ("no fault, or lost heap or handles", visible))
    )
    blocks = [
        f"LeakSanitizer can judge the {len(audited)} runs in C that reach their exit handlers. "
        f"It agrees with the truth about lost heap and handles in {len(audited) - len(disputed)}.",
        "\n".join(disputed),
        markdown.table(["decidable runs that it can judge", "ortprobe", "LeakSanitizer"], rows),
    ]
    return "\n\n".join(block for block in blocks if block)
