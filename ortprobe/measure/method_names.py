"""Names the frames of a stripped ORT, in findings that are complete.

It comes last, so that the names change no grouping, and so that a clean result reads no library for them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ortprobe.judge.snapshot import MEMORY, Site
from ortprobe.report.data import Finding, Frame


class MethodNames:
    """For stacks that were made from `sites`, which say what file each frame is in."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._paths: dict[tuple[str | None, int | None], set[str]] = defaultdict(set)
        for site in sites:
            for native in (site.native, *(call.native for call in site.chain)):
                for module, offset in native:
                    if module.runtime or (module.owned and not module.vendor):
                        self._paths[module.name, offset].add(module.path)

    def _frame(self, frame: Frame) -> Frame:
        paths = self._paths.get((frame.module, frame.offset), ())
        if frame.function or frame.offset is None or len(paths) != 1:
            return frame
        # Imported late, as the other names are.
        from ortprobe.system.symbols import method_name

        return replace(frame, function=method_name(next(iter(paths)), frame.offset))

    def stack(self, stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
        return tuple(map(self._frame, stack))

    def finding(self, finding: Finding) -> Finding:
        """One-time memory is in every result, and is left as it is."""
        if finding.kind == "retained" and finding.resource in MEMORY:
            return finding
        return replace(finding, stack=self.stack(finding.stack), other_stack=self.stack(finding.other_stack))
