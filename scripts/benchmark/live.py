"""Attaches and snapshots under stress: a healthy server with 8 threads, which checks each of its answers."""

from __future__ import annotations

import random
import statistics
import time
from typing import Any

import psutil

from ortprobe.ledger.folder import ledger_of
from ortprobe.ledger.requests import snapshot
from ortprobe.report.data import Result

from . import markdown
from .bench import BenchmarkError, _support, progress

_THREADS = 8


def section(*, quick: bool) -> str:
    attaches, kills, snapshots, megabytes = (3, 3, 20, 50) if quick else (100, 30, 1000, 500)
    rows = [*_attaches(attaches, kills), *_snapshots(snapshots), _large(megabytes, 3 if quick else 10)]
    return "\n\n".join(
        [
            "## Running servers",
            f"A healthy server with {_THREADS} threads. Any failure or finding ends this run.",
            markdown.table(["what", "measured"], rows),
        ]
    )


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise BenchmarkError(otherwise)


def _clean_snapshot(pid: int) -> Result:
    (result,) = snapshot(pid)
    faults = [finding for finding in result.findings if finding.kind != "retained"]
    _require(not faults and not result.error, f"a snapshot was not clean: {result.error or faults}")
    return result


def _megabytes(pid: int) -> str:
    return f"{psutil.Process(pid).memory_info().rss / 1e6:.1f} MB"


def _settle(server: Any) -> None:
    """It must answer again, with nothing of the attach left."""
    _support("processes").wait_until(lambda: not server.traces())
    server.tell("serve 50")


def _attaches(count: int, kills: int) -> list[list[str]]:
    progress(f"{count} attaches, and {kills} that are killed")
    serving, seconds, sizes = _support("serving"), [], []
    with serving.serving(serving.native("fixed", _THREADS)) as server:
        for _ in range(count):
            began = time.monotonic()
            with serving.attaching(server.pid) as attachment:
                seconds.append(time.monotonic() - began)
                server.tell("serve 500")
                result = attachment.finish()
            faults = [finding for finding in result["findings"] if finding["kind"] != "retained"]
            _require(not faults and result["verdict"] == "clean", f"not clean:\n{attachment.output}")
            _settle(server)
            sizes.append(_megabytes(server.pid))
        moments = random.Random(0)
        for _ in range(kills):
            with serving.attaching(server.pid, "--interval", 0.01, wait=False) as attachment:
                time.sleep(moments.uniform(0.3, 1.5) * statistics.median(seconds))
                watch = psutil.Process(attachment.process.pid)
                watch.suspend()
                helpers = watch.children()
                watch.kill()
                _support("processes").wait_until(lambda helpers=helpers: not any(map(_is_alive, helpers)))
            _settle(server)
        served = server.tell("serve 1")
        _require(server.finish() == 0, f"the server failed: {server.errors}")
    return [
        [f"{count} attaches", f"recording after {markdown.duration(statistics.median(seconds))} (median)"],
        ["the server's RSS", f"{sizes[0]} after the first attach, {sizes[-1]} after the last"],
        [f"{kills} attaches ended by SIGKILL", f"the server went on, and served {served:,} requests in all"],
    ]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _snapshots(count: int) -> list[list[str]]:
    progress(f"{count:,} snapshots")
    serving, results, rows = _support("serving"), [], []
    flags = ["--interval", "5", "--json", "report.json", "--html", "report.html", "--metrics", "metrics.prom"]
    with serving.serving(serving.native("fixed", _THREADS), watch=flags) as server:
        _support("processes").wait_until((server.folder / "metrics.prom").exists)
        for number in range(1, count + 1):
            results.append(_clean_snapshot(server.pid))
            if number in (count // 10, count):
                ledger = ledger_of(server.pid)
                assert ledger is not None
                files = [
                    f"{name} {(server.folder / name).stat().st_size / 1e3:.1f} kB" for name in flags[3::2]
                ]
                space = ledger.stat().st_blocks * 512 / 1e6
                sizes = f"ortprobe {_megabytes(server.process.pid)}, ledger {space:.1f} MB"
                rows.append(
                    [f"after {number:,} snapshots ({results[-1].seconds:.0f} s)", ", ".join([sizes, *files])]
                )
        served = server.tell("serve 1")
        _require(server.finish() == 0, f"the watch failed: {server.errors}")
    return [[f"{count:,} snapshots, {served:,} requests", "all clean"], *rows]


def _large(megabytes: int, count: int) -> list[str]:
    progress(f"snapshots of {megabytes} MB")
    serving = _support("serving")
    with serving.serving(serving.native("fixed", _THREADS, megabytes), watch=[]) as server:
        began = time.monotonic()
        for _ in range(count):
            _clean_snapshot(server.pid)
        each = markdown.duration((time.monotonic() - began) / count)
        return [f"{count} snapshots of {_megabytes(server.pid)}", f"{each} each"]
