"""What `tune` measured, as a table with the lines to paste, and as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator

from rich.text import Text

from ortprobe.commands.tune.results import Measurement, Tuning, objection, slowdown, slower_alternative
from ortprobe.probes.workload import Setting
from ortprobe.report import setting_lines
from ortprobe.text import plural, printable


def render(tuning: Tuning, best: Measurement, max_slowdown: float) -> list[Text]:
    """The lines for the terminal, up to those to paste."""
    blocks = [
        list(_heading(tuning)),
        list(_table(tuning, best, max_slowdown)),
        [Text(printable(f"{name} {why}"), "yellow") for name, why in tuning.failed.items()],
        [Text(printable(f"note: {note}"), "dim") for note in tuning.notes],
        list(_conclusion(tuning, best, max_slowdown)),
    ]
    return [line for block in blocks if block for line in (Text(), *block)][1:]


def to_paste(setting: Setting, tuning: Tuning) -> list[str]:
    if tuning.needs_patch and tuning.language == "python":
        return setting_lines.patch(setting.changes)
    return setting_lines.to_paste(setting.changes, tuning.language)


def to_json(tuning: Tuning, best: Measurement) -> str:
    document = {
        "model": tuning.model,
        "command": tuning.command,
        "runtime": {"path": tuning.runtime.path, "version": tuning.runtime.version},
        "shapes": tuning.shapes,
        "concurrency": tuning.concurrency,
        "rounds": tuning.rounds,
        "language": tuning.language,
        "settings": [
            {
                "name": each.setting.name,
                "peak_rss": each.peak_rss,
                "idle_rss": each.idle_rss,
                "latency": each.latency,
                "seconds": each.seconds,
                "loaded_rss": each.loaded_rss,
                "outputs_agree": each.outputs_agree,
                "lines": to_paste(each.setting, tuning),
            }
            for each in tuning.measurements
        ],
        "failed": tuning.failed,
        "recommended": best.setting.name,
        "notes": tuning.notes,
    }
    return json.dumps(document, indent=2) + "\n"


def _heading(tuning: Tuning) -> Iterator[Text]:
    yield Text(
        printable(f"{tuning.command or tuning.model} on ONNX Runtime {tuning.runtime.version}"), "bold"
    )
    if tuning.command:
        seconds = tuning.measurements[0].seconds
        yield Text(f"{plural(tuning.rounds, 'round')}; with the default it ends in {seconds:,.1f} s")
        return
    runs = f"{len(tuning.shapes)} runs" + (f" on {tuning.concurrency} threads" * (tuning.concurrency > 1))
    shapes = plural(len({tuple(sorted(shape.items())) for shape in tuning.shapes}), "shape")
    ranges = "".join(f", {each}" for each in tuning.ranges)
    yield Text(printable(f"{plural(tuning.rounds, 'round')} of {runs} in {shapes}{ranges}"))


def _table(tuning: Tuning, best: Measurement, max_slowdown: float) -> Iterator[Text]:
    default = tuning.measurements[0]
    rows = [(["setting", "peak", "idle", "latency", "", ""], "dim")]
    for each in tuning.measurements:
        remark = "best" if each is best else objection(each, default, max_slowdown) or ""
        sizes = [_megabytes(each.peak_rss), _megabytes(each.idle_rss)]
        times = [_time(each.latency), f"{slowdown(each, default):.2f}x"]
        rows.append(([each.setting.name, *sizes, *times, remark], "bold green" if each is best else ""))
    widths = [max(len(cells[column]) for cells, _ in rows) for column in range(5)]
    for (name, *numbers, remark), style in rows:
        cells = [name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), remark]
        yield Text("  ".join(cells).rstrip(), style)


def _conclusion(tuning: Tuning, best: Measurement, max_slowdown: float) -> Iterator[Text]:
    default = tuning.measurements[0]
    yield Text(f"recommended: {best.setting.name}", "bold green")
    if best is default:
        yield Text(f"  no setting saves much memory at up to {max_slowdown:g} times its latency")
    else:
        yield Text(
            f"  {best.idle_rss / default.idle_rss:.0%} of the default's idle memory, "
            f"{best.peak_rss / default.peak_rss:.0%} of its peak and {slowdown(best, default):.2f} "
            "times its latency" + ("; the outputs agree" if best.outputs_agree else "")
        )
    for change in best.setting.changes:
        yield Text(f"  {change.name}: {change.summary}")
    if slower := slower_alternative(tuning.measurements, best):
        factor = slowdown(slower, default)
        yield Text(f"  {slower.setting.name} saves more at {factor:.2f} times; --max-slowdown can allow that")


def _megabytes(value: int) -> str:
    return f"{value / 1e6:,.0f} MB"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f} ms"
