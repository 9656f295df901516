"""Which providers took a model's nodes. ONNX Runtime falls back to the CPU without saying so."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.api.session.options import Keywords
from ortprobe.api.session.session import Session
from ortprobe.api.values.value_info import take_string
from ortprobe.system.temporary import needing_room

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library

_PROVIDER = re.compile(rb'"provider"\s*:\s*"([^"]+)"')  # node names are not escaped, so it may not be JSON


def providers_in_use(
    library: Library, model: Path, keywords: Keywords, run: Callable[[Session], object]
) -> set[str]:
    """Their names, from a session of its own. Builds before 1.24 tell only in the profile of a `run`."""
    api = library.api
    keywords = keywords.copy()
    if library.has("Session_GetEpGraphAssignmentInfo"):
        keywords["config"] = {**(keywords.get("config") or {}), "session.record_ep_graph_assignment_info": 1}
        with Session(library, model, **keywords) as session:
            parts = api.Session_GetEpGraphAssignmentInfo(session.handle)
            return {api.EpAssignedSubgraph_GetEpName(part) for part in parts}
    with needing_room(), tempfile.TemporaryDirectory(prefix="ortprobe-") as folder:
        keywords["profiling"] = Path(folder, "profile")
        with Session(library, model, **keywords) as session:
            run(session)
            profile = Path(take_string(library, api.SessionEndProfiling, session.handle))
        return {name.decode() for name in _PROVIDER.findall(profile.read_bytes())}
