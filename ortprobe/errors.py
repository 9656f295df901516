"""The errors that ortprobe raises."""

from __future__ import annotations


class UsageError(Exception):
    """Bad input or set-up. Says what happened and what to do next; commands exit with status 2."""

    def __init__(self, problem: str, remedy: str | None = None) -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}\n  {self.remedy}" if self.remedy else self.problem


class UnsupportedError(UsageError):
    """This runtime lacks a function or a feature. A probe that raises it is shown as skipped."""


class OrtError(RuntimeError):
    """A failing `OrtStatus`, already released."""

    def __init__(self, function: str, code: int, message: str) -> None:
        super().__init__(function, code, message)
        self.function = function
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.function}: {self.message}"


class InconclusiveError(RuntimeError):
    """A probe did not test what was asked, as when a provider fell back to the CPU."""
