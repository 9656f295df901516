"""How busy other programs kept this process's CPUs, which decides how far latencies can be trusted."""

from __future__ import annotations

import os
import time

import psutil


class OtherLoad:
    """Counts from its creation. Only children that have been waited for are taken as our own."""

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0)
        self._started, self._others = time.monotonic(), self._others_seconds()

    def share(self) -> float:
        """From 0 to 1."""
        capacity = (time.monotonic() - self._started) * len(self._cpus)
        return min(max((self._others_seconds() - self._others) / capacity, 0), 1)

    def _others_seconds(self) -> float:
        cpus = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        return sum(each.user + each.nice + each.system + each.steal for each in cpus) - sum(os.times()[:4])
