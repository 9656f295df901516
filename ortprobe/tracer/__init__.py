"""The C tracer's one Python face: attach to this process, preload into another, read the ledger."""

from ortprobe.tracer.in_process import Tracer, attach
from ortprobe.tracer.ledger.file import LedgerFile, ledger_files
from ortprobe.tracer.ledger.reader import Ledger
from ortprobe.tracer.library import preload_environment

__all__ = ["Ledger", "LedgerFile", "Tracer", "attach", "ledger_files", "preload_environment"]
