"""Puts off the watcher's real work until a process uses ONNX Runtime, as most tests of a suite never do.

Importing numpy and the judge takes longer than such a test. Nothing that decides a verdict is lost meanwhile:
the tracer records by itself, and a process waits for its scan or has a keeper.
"""

from __future__ import annotations

import select
from pathlib import Path

from ortprobe.commands.watch.descendants import Descendants
from ortprobe.commands.watch.watcher_process import SupervisorLink
from ortprobe.ledger.bell import Bell
from ortprobe.ledger.folder import is_unused, ledger_files, pid_of
from ortprobe.ledger.requests import Requests

# Each takes over 1 MB, and only the judge deletes those of ended processes.
MOST_UNUSED_LEDGERS = 16
# The bell rings for all that is urgent. This is for descendants that have no tracer to ring it.
_LOOK_MILLISECONDS = 50


def wait_for_use(
    supervisor: SupervisorLink, directory: Path, bell: Bell, requests: Requests, descendants: Descendants
) -> bool:
    """Returns True once there is something to judge or to answer, or False if the watch ends before that."""
    poller = select.poll()
    for descriptor in (bell.descriptor, *requests.descriptors):
        poller.register(descriptor, select.POLLIN)
    is_asked = False
    while True:
        # In this order: each process whose end is in the news has its ledger by then.
        news = supervisor.news()
        ledgers = ledger_files(directory)
        if (
            is_asked
            or descendants.unseen
            or ledgers[MOST_UNUSED_LEDGERS:]
            or not all(map(is_unused, ledgers))
        ):
            supervisor.put_back(news)
            return True
        if news.is_over:
            return False
        descendants.look_if_due({pid_of(path) for path in ledgers})
        is_asked = any(descriptor != bell.descriptor for descriptor, _ in poller.poll(_LOOK_MILLISECONDS))
        bell.has_rung()
