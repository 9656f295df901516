"""Expecting a call to fail."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ortprobe.util.errors import InconclusiveError, OrtError


@dataclass
class Failure:
    """Has the error once the block has ended."""

    error: OrtError | None = None


@contextmanager
def must_fail(
    what: str = "the call", *, code: int | None = None, match: str | None = None
) -> Iterator[Failure]:
    """Goes around a call whose failure is the thing probed. A success, or another failure, is inconclusive.

    `code` is the `OrtErrorCode` to expect, and `match` a regular expression to find in the message.
    """
    failure = Failure()
    try:
        yield failure
    except OrtError as error:
        failure.error = error
        if code not in (None, error.code) or not re.search(match or "", error.message):
            raise InconclusiveError(
                f"{what} failed in another way than expected, with code {error.code}: {error.message}"
            ) from error
        return
    raise InconclusiveError(f"{what} did not fail, so its error path was not probed")
