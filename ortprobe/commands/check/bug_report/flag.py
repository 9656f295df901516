"""`check --bug-report`. It writes to standard error only, and never changes the exit status."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ortprobe.commands import argument_types
from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.text import paragraph

if TYPE_CHECKING:
    from ortprobe.commands.probe_flags import Afterwards
    from ortprobe.probes.runner.run import Options
    from ortprobe.probes.runner.tasks import Probe
    from ortprobe.report.data import Report


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bug-report",
        metavar="FOLDER",
        type=argument_types.path,
        help="for the first failing finding, write a cut-down model.onnx, reproduce.c and issue.md",
    )


def prepare(args: argparse.Namespace) -> Afterwards:
    """Refuses a mistake now, before it costs a run. Gives what to do once the report is out."""
    if args.bug_report is None:
        return lambda report, probes, options: None
    if not args.files:
        raise UsageError("--bug-report cuts down a model, and no model is named", "add the model's path")
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise UsageError("--bug-report needs the onnx package", "install it: pip install onnx") from None
    from ortprobe.commands.check.bug_report.folder import check_folder
    from ortprobe.commands.check.bug_report.make import make_bug_report

    check_folder(args.bug_report)

    def write(report: Report, probes: Sequence[Probe], options: Options) -> None:
        try:
            make_bug_report(report, probes, options, args.bug_report, _say)
        except (UsageError, InconclusiveError, OSError) as error:
            _say(f"no bug report was written: {error}")
        except Exception:
            _say(f"{traceback.format_exc()}no bug report was written; this is a bug in ortprobe")

    return write


def _say(text: str) -> None:
    with suppress(OSError):
        print("\n".join(paragraph(text)), file=sys.stderr, flush=True)
