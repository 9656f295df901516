"""The C tracer's one Python face: attach to this process, preload into another, read the ledger."""

from ortprobe.tracer.files import LedgerFile, ledger_files
from ortprobe.tracer.ledger import Ledger
from ortprobe.tracer.local import Tracer, attach
from ortprobe.tracer.native import preload_environment

__all__ = ["Ledger", "LedgerFile", "Tracer", "attach", "ledger_files", "preload_environment"]
