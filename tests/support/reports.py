"""Synthetic reports, for testing what judges and renders them."""

from ortprobe.report.data import Counts, Finding, Frame, Point, Rate, Report, Result, RuntimeInfo
from ortprobe.report.memory import PARTS, Memory, SessionMemory, Usage

AWKWARD_NAMES = {
    "html": "<script>alert(1)</script><b x='1'>&amp;",
    "rich-markup": "[bold red]x[/] [/nothing] :smile:",
    "cdata": "]]><!-- --></testcase>",
    "quotes": "a\"b'c\\d",
    "glob": "op[1]*?",
    "escapes": "\x1b[31mred\x1b]0;title\x07\x9b2J",
    "controls": "a\x00b\x08c\rd\x7f\ufffe\u202e",
    "spaces": "my  model (v2) .onnx",
    "non-ascii": "modèle-模型-🙂",
    "not-utf8": "caf\udce9",
}
# What Markdown, GitHub or a SARIF viewer would act on.
MARKUP_NAMES = {
    "backticks": "`a`` ``` b`",
    "fence": "x\n```\n# heading\n~~~\n</details>",
    "pipes": "a|b \\| c \\\\| |",
    "tags": "<img src=x> <!-- </summary> &lt; &#64;",
    "links": "[a](http://example.com) ![b](c) [d](0) <mailto:e@example.com> [^1] [x]: y",
    "autolinks": "www.example.com https://example.com/a me@example.com",
    "mentions": "@octocat @org/team #1 GH-2 org/repo#3 :smile: $x$ a5c3785ed8d6",
    "emphasis": "*a* __init__ ~~b~~ \\*",
    "list": "1. [x] - + > ---",
    "placeholders": "{0} {{1}} {virtual#3}",
}


def domain_leak(**changes):
    fields = {
        "kind": "leak",
        "resource": "OrtCustomOpDomain",
        "count": 10,
        "bytes": 3120,
        "per_iteration": Rate(1, 312),
        "created_by": "CreateCustomOpDomain",
        "release_with": "ReleaseCustomOpDomain",
        "during": "RegisterCustomOpsLibrary",
        "owner": "libmyops.so",
        "stack": (Frame("libmyops.so", "RegisterCustomOps", "/src/ops.cc", 41, 0x1200),),
    }
    return Finding(**fields | changes)


def heap_leak(version="1.14.0", offset=0x7A1B2C, iterations=8, each=8192, **changes):
    library = f"libonnxruntime.so.{version}"
    fields = {
        "kind": "leak",
        "resource": "heap",
        "count": iterations,
        "bytes": iterations * each,
        "per_iteration": Rate(1, each),
        "created_by": "posix_memalign",
        "release_with": "free",
        "during": "Run",
        "owner": library,
        "stack": (
            Frame(library, offset=offset),
            Frame(library, "OrtApi::Run", offset=offset + 0x1000),
            Frame("app", "main", "/src/main.c", 20, 0x11F0),
        ),
    }
    return Finding(**fields | changes)


def double_release(**changes):
    fields = {
        "kind": "double-release",
        "resource": "OrtValue",
        "misused_by": "ReleaseValue",
        "owner": "app",
        "stack": (Frame("app", "finish", "/src/main.c", 31),),
        "other_action": "first released",
        "other_stack": (Frame("app", "step", "/src/main.c", 12),),
    }
    return Finding(**fields | changes)


def timeline(handles=0, each=0):
    """Three steps of warm-up and eight measured, each adding `handles` and `each` bytes."""
    phases = ["set-up"] + ["warm-up"] * 3 + ["run"] * 8
    points = [
        Point(at, phase, 3 + at * handles, 2_400_000 + at * each, 61_000_000 + min(at, 3) * 900_000)
        for at, phase in enumerate(phases)
    ]
    left = (11 * handles, 11 * each + 40_000)
    return [*points, Point(11, "teardown", *left, 62_500_000), Point(11, "exit", *left)]


def result(name, *findings, version="1.32.0", path=None, **fields):
    runtime = RuntimeInfo(path or f"/opt/ort/{version}/libonnxruntime.so", version)
    return Result(name, list(findings), **{"iterations": 8, "exit_code": 0, "runtimes": [runtime]} | fields)


def mixed():
    """A result of every verdict."""
    cache = heap_leak("1.32.0", kind="retained", fails=False, per_iteration=None, during="CreateEnv")
    return Report(
        [
            result(
                "environment", cache, notes=["glibc keeps freed pages"], timeline=timeline(), seconds=0.25
            ),
            result(
                "custom-ops",
                domain_leak(),
                counts={"OrtCustomOpDomain": Counts(11, 1), "OrtEnv": Counts(1, 1)},
                timeline=timeline(1, 312),
            ),
            result("values", double_release()),
            result("run-async", skipped=True, iterations=None, notes=["RunAsync needs ONNX Runtime 1.16"]),
            result("slow", error="timed out after 5 s during Run", exit_code=None, signal=9),
        ]
    )


def compared():
    """A leak that ends at 1.15.1, with the builds out of order."""
    results = []
    for version, offset in (("1.14.0", 0x7A1B2C), ("1.32.0", None), ("1.12.1", 0x6F0010), ("1.15.1", None)):
        leaks = [heap_leak(version, offset)] if offset else []
        results.append(result("inference", *leaks, version=version, timeline=timeline(0, 8192 * len(leaks))))
        results.append(result("session", version=version, timeline=timeline()))
    return Report(results)


def named(name):
    """A report with `name` in every string that a user or their program can supply."""
    stack = (Frame(name, name, name + ".c", 3), Frame(name, offset=16))
    texts = ("resource", "created_by", "release_with", "during", "held_until", "owner", "detail", "hint")
    leak = Finding("leak", **dict.fromkeys(texts, name), stack=stack)
    misuse = double_release(misused_by=name, other_action=name, other_stack=stack)
    excused = domain_leak(fails=False, suppressed=True, suppression_reason=name)
    session = SessionMemory(name, stack, largest_input=name, largest_run=stack)
    sentences = {key: [name] for key in ("explanation", "advice", "notes")}
    grown = memory(sessions=[session], end=Usage(648_000_000, {name: 648_000_000}), **sentences)
    rising, left_open = kept_outputs(resource=name), open_session(resource=name, stack=stack)
    return Report(
        [
            result(
                name, leak, misuse, excused, version=f"0 {name}", notes=[name], counts={name: Counts(2, 1)}
            ),
            result(name, error=name, path=name),
            result(name + "2", skipped=True, notes=[name]),
            result(name, Finding("crash", None, detail=name, during=name), pid=7, error=name),
            result(name + "3", rising, left_open, pid=8, memory=grown, model=name, input_shapes={name: [1]}),
        ],
        [name],
    )


def open_session(line=12, **changes):
    """A handle that a server still had when it was stopped."""
    fields = {
        "kind": "retained",
        "resource": "OrtSession",
        "bytes": 91_000_000,
        "fails": False,
        "evidence": "outstanding",
        "created_by": "CreateSession",
        "release_with": "ReleaseSession",
        "owner": "server",
        "stack": (Frame("server", "main", "/src/server.c", line),),
    }
    return Finding(**fields | changes)


def kept_outputs(**changes):
    fields = {
        "kind": "growth",
        "resource": "output-array",
        "count": 300,
        "bytes": 314_572_800,
        "fails": False,
        "evidence": "rising",
        "per_iteration": Rate(1, 1_048_576),
        "created_by": "InferenceSession.run",
        "owner": "service.py",
        "diagnosis": "python-object",
        "hint": "drop the arrays that run returns, or keep a copy of the part that you need",
        "stack": (Frame(None, "predict", "service.py", 31),),
    }
    return Finding(**fields | changes)


def usage(arena_free, at=0):
    """170 MB, and the arena's free space in MB."""
    amounts = (90, 1, arena_free, 9, 18, 24, 24, 4)
    names = [part for part in PARTS if part not in ("managed-heap", "shared-memory")]
    parts = {part: round(amount * 1e6) for part, amount in zip(names, amounts, strict=True)}
    return Usage(sum(parts.values()), parts, at)


def memory(*arena_free, **changes):
    """An arena whose free space is each of these, in MB, a second apart. By default it climbs to 478 MB."""
    points = [usage(free, at) for at, free in enumerate(arena_free or (0, 0, 120, 120, 478, 478))]
    session = SessionMemory(
        model="model.onnx",
        stack=(Frame(None, "<module>", "service.py", 12),),
        weights=90_000_000,
        arena_used=1_000_000,
        arena_free=points[-1].parts["arena-free"],
        largest_input="input_ids [16, 384]",
        largest_run=(Frame(None, "predict", "service.py", 31),),
        distinct_shapes=14,
        most_runs=2,
    )
    fields = {
        "start": points[0],
        "peak": max(points, key=lambda point: point.rss),
        "end": points[-1],
        "cause": "larger-input",
        "explanation": ["it is free space in the arena", "it grew for input_ids [16, 384]"],
        "advice": ["shrink the arena after each run"],
        "sessions": [session],
        "timeline": points,
    }
    return Memory(**fields | changes)


def flat_memory():
    return memory(0, 1, 1, cause=None, explanation=[], advice=[])


def server(*findings, **fields):
    """A watched process that was stopped by SIGTERM."""
    ending = {"pid": 42, "exit_code": None, "signal": 15, "iterations": None}
    return result("python service.py", *findings, **ending | fields)


def explained():
    """A result with every field that came after the first release."""
    fields = {"memory": memory(0, 478), "model": "model.onnx", "input_shapes": {"input_ids": [16, 384]}}
    return Report([server(kept_outputs(), open_session(), **fields)])
