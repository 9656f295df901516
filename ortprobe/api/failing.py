"""Expecting a call to fail."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ortprobe.errors import InconclusiveError, OrtError, UsageError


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
    if not isinstance(code, int | None):
        raise UsageError(f"must_fail's code cannot be {code!r}", "pass a constant such as ort.api.ORT_FAIL")
    try:
        pattern = re.compile(match or "")
    except re.error as error:
        raise UsageError(f"must_fail's match is no regular expression: {error}", "use re.escape") from None
    failure = Failure()
    try:
        yield failure
    except OrtError as error:
        failure.error = error
        if code not in (None, error.code) or not pattern.search(error.message):
            raise InconclusiveError(
                f"{what} failed in another way than expected, with code {error.code}: {error.message}"
            ) from error
        return
    raise InconclusiveError(f"{what} did not fail, so its error path was not probed")
