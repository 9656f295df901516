"""Scores ortprobe and LeakSanitizer on a range of seeds."""

from __future__ import annotations

import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import markdown, tools
from ..bench import ORTPROBE, BenchmarkError, progress
from . import judge, launch, truth
from .judge import Score
from .scenario import HANDLES, Scenario, draw


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    undecidable: str | None
    ortprobe: Score
    lsan: Score | None

    @property
    def wrong(self) -> bool:
        """Calling something reachable lost is wrong even where the run is undecidable."""
        return bool(self.ortprobe.falsely_lost) or not (self.undecidable or self.ortprobe.right)


def section(library: Path, folder: Path, seeds: range, ortprobe: Sequence[str], audit: bool) -> str:
    lsan = tools.find_tool("lsan-stacks") if audit else None
    runs = []
    for seed in seeds:
        progress(f"server {seed}")
        runs.append(run_seed(seed, library, folder, ortprobe, lsan))
    decidable = [run for run in runs if not run.undecidable]
    reasons = Counter(run.undecidable for run in runs if run.undecidable)
    blocks = [
        "## Servers",
        f"Seeds {seeds[0]} to {seeds[-1]}: {len(decidable)} of {len(runs)} runs are decidable. "
        "A run is right if its fault, if any, is accused as lost or rising, and nothing else is.",
        "\n".join(f"- {count} undecidable: {reason}." for reason, count in reasons.most_common()),
        markdown.table(["decidable runs", "right", "fault missed", "false alarm"], _rows(decidable)),
        f"Runs in which something reachable is called lost: "
        f"{sum(bool(run.ortprobe.falsely_lost) for run in runs)} of {len(runs)}.",
        _audit(runs) if lsan else "LeakSanitizer was not run.",
        "\n".join(_explain(run, library, ortprobe) for run in runs if run.wrong),
    ]
    return "\n\n".join(block for block in blocks if block)


def run_seed(
    seed: int, library: Path, folder: Path, ortprobe: Sequence[str] = ORTPROBE, lsan: tools.Tool | None = None
) -> Run:
    scenario = draw(seed)
    watched, audited = folder / f"{seed}-ortprobe", folder / f"{seed}-lsan"
    launch.run(scenario, library, [*ortprobe, "watch", "--json", "report.json", "--"], watched)
    try:
        report = json.loads((watched / "report.json").read_text())
    except (OSError, ValueError) as error:
        said = (watched / "stderr").read_text(errors="replace")[-2000:]
        raise BenchmarkError(f"seed {seed} left no readable report ({error}):\n{said}") from None
    second_opinion = None
    if lsan and judge.lsan_can_run(scenario):
        launch.run(scenario, library, lsan.prefix, audited)
        second_opinion = judge.lsan(scenario, lsan.records(audited))
    return Run(scenario, truth.undecidable(scenario), judge.ortprobe(scenario, report), second_opinion)


def _rows(runs: Sequence[Run]) -> Iterator[list[str]]:
    groupings: list[Callable[[Scenario], str | None]] = [
        lambda each: "all",
        lambda each: f"fault: {each.fault_kind or 'none'}",
        lambda each: f"resource: {_family(each.fault.resource)}" if each.fault else None,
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


def _explain(run: Run, library: Path, ortprobe: Sequence[str]) -> str:
    seed = run.scenario.seed
    command = ["python", "-m", "scripts.benchmark", "--sections", "servers", "--lib", str(library)]
    if tuple(ortprobe) != ORTPROBE:
        command += ["--ortprobe", shlex.join(ortprobe)]
    command += ["--first-seed", str(seed), "--seeds", "1"]
    lines = [f"- Wrong: seed {seed} ({run.scenario})", *run.ortprobe.mistakes, f"`{shlex.join(command)}`"]
    return "\n  - ".join(lines)
