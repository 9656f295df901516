"""How a process ended."""

from __future__ import annotations

import signal
from dataclasses import dataclass

# How servers are stopped.
STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})


@dataclass(frozen=True)
class Ending:
    """`error` is the runner's own reason why the result is inconclusive, such as a time-out."""

    exit_code: int | None = None
    signal: int | None = None
    error: str | None = None
