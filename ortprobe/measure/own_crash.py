"""Words for a crash in the tracer's own code: see native/hooks/own_crash.h."""

from __future__ import annotations

from ortprobe.ledger import Ledger, layout
from ortprobe.measure.scope import name_addresses
from ortprobe.text import signal_name


def own_crash(ledger: Ledger) -> str | None:
    """Why such a process gets no verdict. Its tables may be half changed, so nothing else is read."""
    if not ledger.has(layout.STATUS_OWN_CRASH):
        return None
    where = ""
    for module, offset in ledger.crash_site().native:
        function = name_addresses([(module.path, offset)])[module.path, offset][0].function
        where = f" at {module.name}+{offset:#x}" + (f" ({function})" if function else "")
    return (
        f"ortprobe's own tracer crashed with {signal_name(int(ledger.header['crash_signal']))}{where}\n"
        "this is a bug in ortprobe; please report it, unless the program also crashes without ortprobe"
    )
