"""Lines that stay at the foot of a terminal and are redrawn in place, while a program prints above them.

Redrawing by moving the cursor up, as rich does, would erase whatever the program has printed meanwhile. So
the terminal is told to scroll only the rows above these lines.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortprobe.report.formats.screen import Screen

if TYPE_CHECKING:
    from rich.text import Text

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_DOWN, _UP = "\x1bD", "\x1bM"  # these keep the column, and scroll where they have to
_SCROLL_ALL, _ERASE_BELOW = "\x1b[r", "\x1b[J"
# Fewer rows than this leave no room for both the program and a table.
_FEWEST_ROWS = 8


class Footer:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._shown = False

    @property
    def possible(self) -> bool:
        screen = self._screen
        return screen.is_terminal and not screen.console.is_dumb_terminal and screen.size()[1] >= _FEWEST_ROWS

    def show(self, lines: list[Text]) -> None:
        """They take half of the terminal at most."""
        from rich.text import Text

        columns, rows = self._screen.size()
        if len(lines) > rows // 2:
            kept = rows // 2 - 1
            lines = [*lines[:kept], Text(f"and {len(lines) - kept:,} more lines", "dim")]
        above = rows - len(lines)
        make_room = _DOWN * len(lines) + _UP * len(lines)
        drawn = "".join(
            f"\x1b[{row};1H{self._screen.styled(line, columns - 1)}"
            for row, line in enumerate(lines, above + 1)
        )
        # One write, so that the program's output cannot come in between.
        self._screen.write(
            f"{self._erased()}{make_room}{_SAVE_CURSOR}\x1b[1;{above}r{drawn}{_RESTORE_CURSOR}"
        )
        self._shown = True

    def _erased(self) -> str:
        return _SAVE_CURSOR + _SCROLL_ALL + _RESTORE_CURSOR + _ERASE_BELOW if self._shown else ""

    def close(self) -> None:
        if self._shown:
            self._screen.write(self._erased())
        self._shown = False
