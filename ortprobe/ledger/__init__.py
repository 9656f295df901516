"""The C tracer's one Python face: attach to this process, preload into another, read the ledger."""

from ortprobe.ledger.file import LedgerFile, ledger_files
from ortprobe.ledger.in_process import Tracer, attach
from ortprobe.ledger.library import preload_environment
from ortprobe.ledger.reader import Ledger

__all__ = ["Ledger", "LedgerFile", "Tracer", "attach", "ledger_files", "preload_environment"]
