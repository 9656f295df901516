"""Assertions on results in their JSON form."""

import json

from support import build

# A probe whose answer is exact stops early.
EXACT_ITERATIONS = 12


def clean(result):
    """Nothing but one-time memory."""
    assert result["verdict"] == "clean", _show(result)
    assert {finding["kind"] for finding in result["findings"]} <= {"retained"}, _show(result)


def skipped(result):
    assert result["verdict"] == "skipped", _show(result)
    assert result["notes"], "a skipped probe must say why"


def one_finding(result, **fields):
    """The only finding other than one-time memory, which must have these fields."""
    findings = [finding for finding in result["findings"] if finding["kind"] != "retained"]
    assert len(findings) == 1, _show(result)
    assert result["verdict"] == "failed" and result["error"] is None, _show(result)
    assert {name: findings[0][name] for name in fields} == fields, _show(result)
    return findings[0]


def rate(count, size):
    return {"count": count, "bytes": size}


def starts_at(finding, source, marker):
    """The stack's first frame with a source file of the caller's is the line that holds `marker`."""
    frame = next(frame for frame in finding["stack"] if not (frame["module"] or "").startswith("libc."))
    assert (frame["file"] or "").endswith((build.FIXTURES / source).name), finding["stack"]
    assert frame["line"] == build.line_of(source, marker), finding["stack"]


def _show(result):
    findings = [
        {name: value for name, value in finding.items() if value} | {"stack": finding["stack"][:3]}
        for finding in result["findings"]
        if finding["kind"] != "retained"
    ]
    head = {name: result[name] for name in ("name", "verdict", "iterations", "error", "notes")}
    return "\n".join(json.dumps(part) for part in [head, *findings[:8]])
