"""Graph nodes in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ortprobe.text import printable

if TYPE_CHECKING:
    from ortprobe.report.data import Node

# The tracer lists no more for one site. A test checks that the two numbers agree.
MOST_LISTED = 16
_MOST_NAMED = 3


def _one(node: Node) -> str:
    return f"{node.name or 'unnamed'} ({node.op_type})"


def in_node(node: Node) -> str:
    return printable(f"in node {_one(node)}" if node.name else f"in an unnamed {node.op_type} node")


def in_any_of(nodes: Sequence[Node]) -> str:
    """The ledger knows which nodes ran the code, and not which of them left something behind."""
    number = f"{len(nodes)}{' or more' if len(nodes) >= MOST_LISTED else ''}"
    names = [*map(_one, nodes[:_MOST_NAMED]), *["..."] * (len(nodes) > _MOST_NAMED)]
    return printable(f"in code that {number} nodes share: {', '.join(names)}")
