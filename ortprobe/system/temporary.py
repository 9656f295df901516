"""What to say when temporary files find no room."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from ortprobe.errors import UsageError

MAKE_ROOM = "make room there, or set TMPDIR to a folder that has some"


def remedy(number: int | None) -> str | None:
    """The next step after an errno that means a lack of room, or None after any other."""
    if number == errno.EFBIG:
        return "raise the limit on file sizes: ulimit -f unlimited"
    return MAKE_ROOM if number in (errno.ENOSPC, errno.EDQUOT) else None


@contextmanager
def needing_room() -> Iterator[None]:
    """Goes around work that writes temporary files, and no others."""
    try:
        yield
    except OSError as error:
        # Python tries each of the usual folders, and raises this if none takes a file.
        none_usable = (error.strerror or "").startswith("No usable temporary directory")
        if step := MAKE_ROOM if none_usable else remedy(error.errno):
            raise UsageError(f"cannot write to the temporary folder: {error.strerror}", step) from None
        raise
