"""Reads the graph nodes of sites, and the threads of a process that ran out of time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ortprobe.judge.evidence import Site
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.sites import DamagedError, Log
from ortprobe.report.data import Node


class StoppedThread(NamedTuple):
    """`site` is shaped as a heap block's: native code that ran while a call was in progress."""

    id: int
    site: Site
    node: Node | None


def _linked(log: Log, newest: int, kind: int, shape: Any) -> Iterator[Any]:
    while newest:
        record = log.record(newest, kind, shape)
        yield record
        if record["previous"] >= newest:
            raise DamagedError(f"entry {newest} refers to a later one")
        newest = int(record["previous"])


def _node(log: Log, use: Any) -> Node:
    return Node(log.text(int(use["name"])) or "", log.text(int(use["op_type"])) or "")


def node_at(log: Log, id_: int) -> Node | None:
    return _node(log, log.record(id_, layout.ENTRY_NODE, layout.NODE_USE)) if id_ else None


def nodes_of(log: Log, site: int, since: int) -> dict[int, Node]:
    """The nodes in which a site was used from the epoch `since` on, by their hashes, in order of first use.

    Empty if it was also used elsewhere, or if that cannot be told.
    """
    key = log.identity(site)
    state = log.state(key.call if key.kind == layout.SITE_HANDLE else site)
    uses = list(_linked(log, int(state["nodes"]), layout.ENTRY_NODE, layout.NODE_USE))[::-1]
    recent = [use for use in uses if use["epoch"] >= since]
    # A full list is no longer kept up to date.
    if state["outside_nodes"] or (len(uses) >= layout.MOST_NODES and len(recent) < len(uses)):
        return {}
    return {int(use["hash"]): _node(log, use) for use in recent}


def crashed_node(ledger: Ledger) -> Node | None:
    return node_at(ledger.log, int(ledger.header["crash_node"]))


def stopped_threads(ledger: Ledger) -> list[StoppedThread]:
    log = ledger.log
    found = []
    for record in _linked(
        log, int(ledger.header["last_stopped"]), layout.ENTRY_STOPPED, layout.STOPPED_THREAD
    ):
        native = log.frames(record["frames"][: record["depth"]].tolist())
        site = Site("heap", None, call=log.call(int(record["call"])), native=native)
        found.append(StoppedThread(int(record["thread"]), site, node_at(log, int(record["node"]))))
    return sorted(found, key=lambda thread: thread.id)
