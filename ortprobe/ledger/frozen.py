"""A ledger as it was at one moment, which can be judged while its process goes on."""

from __future__ import annotations

from ortprobe.ledger import layout
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.tables import TABLES


class FrozenLedger(LedgerFile):
    """Make it while the process stands still. It copies bytes, and decodes nothing until it is asked."""

    def __init__(self, live: LedgerFile) -> None:
        self.path, self.pid = live.path, live.pid
        with open(live.path, "rb") as file:
            Ledger.__init__(self, file.read(int(live.header["log_used"]) * layout.LOG_UNIT))
            self._shards = {
                table: [live._slots(file.fileno(), table, index) for index in range(len(live.header[table]))]
                for table in TABLES
            }

    def _slots(self, fd: int, table: str, index: int) -> bytes:
        return self._shards[table][index]
