"""What every format says first: findings in order with repeats folded, and one-line verdicts."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from ortprobe.report import messages, outcome
from ortprobe.report.data import Coverage, Finding, Report, Result
from ortprobe.report.formats.comparison import Builds
from ortprobe.report.identity import identity, location
from ortprobe.text import plural, printable, signal_name

_MOST_NAMES = 8


@dataclass
class Group:
    """One finding, and the same one in other results. The first stands for all."""

    members: list[tuple[Finding, Result]] = field(default_factory=list)

    @property
    def finding(self) -> Finding:
        return self.members[0][0]

    @property
    def result(self) -> Result:
        return self.members[0][1]

    def where(self, builds: Builds, *, every: bool = False) -> str:
        differ = any(messages.headline(other) != messages.headline(self.finding) for other, _ in self.members)
        return seen_in([result for _, result in self.members], builds, figures_differ=differ, every=every)


def seen_in(results: list[Result], builds: Builds, *, figures_differ: bool, every: bool = False) -> str:
    """Names the results that something stands for. Its figures are those of the first."""
    names = [builds.name(result) for result in results]
    if figures_differ and len(names) > 1:
        names[0] += " (the figures above)"
    if len(names) > _MOST_NAMES and not every:
        names[_MOST_NAMES - 1 :] = [f"and {len(names) - _MOST_NAMES + 1:,} more"]
    return "seen in " + ", ".join(names)


def groups(report: Report) -> list[Group]:
    """Failing first, then largest first. Two findings of one result are two causes, and stay apart."""
    pairs = [(finding, result) for result in report.results for finding in result.findings]
    found: dict[object, Group] = defaultdict(Group)
    repeats: Counter[object] = Counter()
    for finding, result in sorted(pairs, key=lambda pair: messages.importance(pair[0])):
        # Each probe comes to the same code by its own Python lines, and often by another API call.
        in_native_code = finding.stack and finding.stack[0].offset is not None and finding.kind != "crash"
        key = (
            identity(replace(finding, during=None) if in_native_code else finding),
            location(finding),
            (
                finding.kind,
                finding.owner,
                finding.held_until,
                finding.detail,
                finding.evidence,
                finding.node,
                finding.nodes,
                result.signal,
            ),
            messages.standing(finding),
        )
        repeats[key, id(result)] += 1
        found[key, repeats[key, id(result)]].members.append((finding, result))
    for group in found.values():
        # A probe whose step makes the call once shows what one call costs.
        group.members.sort(
            key=lambda member: not (member[0].per_iteration and member[0].per_iteration.count == 1)
        )
    return list(found.values())


def _excused(findings: list[Finding]) -> list[str]:
    standings = Counter(
        "suppressed" if f.suppressed else "in the baseline" if f.baseline else f"{f.kind}, not failing"
        for f in findings
        if not f.fails and (f.suppressed or f.baseline or f.kind != "retained")
    )
    return [f"{count:,} {standing}" for standing, count in standings.items()]


def summary(result: Result, *, is_alone: bool = False) -> str:
    """What follows a result's verdict on its line. If it `is_alone`, the closing line says what grew."""
    failing = sorted((finding for finding in result.findings if finding.fails), key=messages.importance)
    parts = []
    if failing:
        first = failing[0]
        more = f" and {len(failing) - 1:,} more" if len(failing) > 1 else ""
        parts.append(f"{first.kind}: {messages.headline(first, result.signal)}{more}")
    elif result.verdict == "clean":
        parts += [grew] if not is_alone and (grew := outcome.what_grew([result])) else []
        parts += [plural(result.iterations, "iteration")] if result.iterations else []
    if result.signal and not any(finding.kind == "crash" for finding in failing):
        name = signal_name(result.signal)
        parts += [] if name in (result.error or "") else [f"ended by {name}"]
    return "; ".join([*parts, *_excused(result.findings)])


def versions(report: Report) -> str:
    """Such as "ONNX Runtime 1.14.0, 1.15.1", or nothing where no runtime was seen."""
    seen = list(Builds(report).labels.values()) or list(
        dict.fromkeys(printable(runtime.version) for result in report.results for runtime in result.runtimes)
    )
    return f"ONNX Runtime {', '.join(seen)}" if seen else ""


def _extent(report: Report) -> str:
    if any(result.pid is not None for result in report.results):
        return plural(sum(result.processes for result in report.results), "process", "processes")
    if builds := len(Builds(report).labels):
        return f"{plural(len({result.name for result in report.results}), 'probe')} on {builds} builds"
    return plural(len(report.results), "probe")


def called(coverage: Coverage) -> str:
    share = f" ({100 * coverage.called // coverage.functions}%)" if coverage.functions else ""
    return f"{coverage.called:,} of {plural(coverage.functions, 'function')} called{share}"


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    """The names that share each reason."""
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return names


def conclusion(report: Report, found: list[Group]) -> str:
    """What follows the report's verdict on the closing line."""
    verdicts: Counter[str] = Counter()
    for result in report.results:
        growing = result.verdict == "clean" and outcome.what_grew([result])
        verdicts["growing" if growing else result.verdict] += result.processes
    parts = []
    if failing := sum(group.finding.fails for group in found):
        parts.append(plural(failing, "failing finding"))
    if (doubt := messages.doubt(report)) is not None:
        parts.append(printable(doubt))
    if report.results:
        order = ("failed", "inconclusive", "growing", "clean", "skipped")
        tally = [f"{verdicts[verdict]:,} {verdict}" for verdict in order if verdicts[verdict]]
        parts.append(_extent(report) + (f" ({', '.join(tally)})" if len(tally) > 1 else ""))
    if report.coverage:
        parts.append(called(report.coverage))
    text = "; ".join([*parts, *_excused([group.finding for group in found])])
    return f"{text}; {runtime}" if (runtime := versions(report)) else text
