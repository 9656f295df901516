"""The table of bindings, and the words that it gives to findings."""

import pytest
from support import build

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge.evidence import Call, Module, Site
from ortprobe.judge.stacks import Stacks
from ortprobe.ledger.places import read_place
from ortprobe.report import languages, messages
from ortprobe.report.data import Finding, Frame
from ortprobe.report.hints import with_hint


def test_the_table_names_only_types_that_exist_and_gives_each_one_role():
    header = (build.CDEFS / "ort_api.h").read_text()
    for binding in languages.BINDINGS:
        assert binding.internal.isdisjoint(binding.releases), binding.language
        names = {*binding.releases, *binding.internal, *binding.own} - {ALLOCATOR_BLOCK}
        assert [name for name in names if f"struct {name} " not in header] == [], binding.language


@pytest.mark.parametrize(
    ("frame", "binding"),
    [
        (Frame("app", "ort::session::builder::SessionBuilder::commit_from_file"), languages.RUST),
        (Frame("app", "commit", "/cargo/registry/src/index/ort-2.0.0/src/session/mod.rs", 9), languages.RUST),
        (Frame("app", "github.com/yalue/onnxruntime_go.NewTensor[...]"), languages.GO),
        (Frame("app", "Ort::Session::Session"), languages.CXX),
        (Frame("app", "sort::by_score", "/src/sort-1.0/src/lib.rs", 3), None),
        (Frame("app", "main.main", "/src/onnxruntime_go_examples/main.go", 3), None),
    ],
)
def test_a_binding_is_known_by_its_frames_and_lookalikes_are_not(frame, binding):
    assert languages.binding_of([frame]) is binding


def test_the_users_line_leads_unless_the_fault_is_the_bindings():
    stack = (
        Frame("app", "ort::value::Value::new", "/ort-2.0.0/src/value.rs", 7),
        Frame("app", "app::serve", "/app/main.rs", 12),
    )

    def lines(at_fault, diagnosis, resource):
        facts = {"language": "rust", "at_fault": at_fault, "diagnosis": diagnosis}
        finding = with_hint(Finding("leak", resource, release_with="ReleaseIt", stack=stack, **facts))
        return [(line.role, line.text) for line in messages.body(finding)]

    assert lines("caller", "not-released-in-binding", "OrtValue") == [
        ("fact", "created at /app/main.rs:12 in app::serve"),
        ("fix", "in Rust, " + languages.RUST.releases["OrtValue"].advice),
    ]
    assert lines("binding", "binding-never-releases", "OrtStatus") == [
        ("fact", "created at /ort-2.0.0/src/value.rs:7 in ort::value::Value::new"),
        ("fact", "called from /app/main.rs:12 in app::serve"),
        (
            "fix",
            "the fault is in the ort crate, which should call ReleaseIt; try another version, or report it "
            "upstream",
        ),
    ]


@pytest.mark.parametrize(
    ("stack", "language"),
    [
        ([Frame("app", "make", "/src/a.c", 3)], "c"),
        ([Frame("app", "make", "/src/a.cc", 3)], "c++"),
        ([Frame("app", "Server::make(int)", offset=3)], "c++"),
        ([Frame("app", "create", "/src/glue.c", 3), Frame("app", "main.serve", "/src/main.go", 9)], "go"),
        ([Frame("app", "app::serve", "/app/main.rs", 12)], "rust"),
        ([Frame("libffi.so", offset=3), Frame("a.py", "serve", "/src/a.py", 3)], "python"),
        ([Frame("onnxruntime_binding.node", offset=3)], "javascript"),
        ([Frame("libonnxruntime4j_jni.so", offset=3)], "java"),
        ([Frame("app", offset=3)], None),
    ],
)
def test_the_callers_language(stack, language):
    assert languages.language_of(stack) == language


def csharp_site(*methods):
    """A site with the trace that .NET gives. Each method's line is the length of its name."""
    lines = [f"   at App.{name}(Int32 n) in /my src/App.cs:line {len(name)}" for name in methods]
    trace = [
        "c#",
        "   at Microsoft.ML.OnnxRuntime.InferenceSession.Run[T](T x)",
        *lines,
        "   at System.Task.Run()",
    ]
    frames, language = read_place("\n".join(trace))
    return Site("OrtValue", "Run", call=Call("Run", 1, python=frames, language=language))


@pytest.mark.parametrize(
    ("others", "shown"),
    [
        ([], ["Handle", "Main"]),
        ([("Infer", "Handle", "Main")], ["Infer", "Handle", "Main"]),
        ([("Infer", "Handle", "Main"), ("Embed", "Handle", "Main")], ["Handle", "Main"]),
        ([("Infer", "Main")], ["Handle", "Main"]),
    ],
    ids=["alone", "inlined", "either of two", "another caller"],
)
def test_a_csharp_stack_gets_back_the_methods_that_were_inlined(others, shown):
    stacks, site = Stacks(lambda addresses: {}), csharp_site("Handle", "Main")
    stacks.prepare([site, *(csharp_site(*other) for other in others)])
    expected = tuple(Frame("App.cs", f"App.{name}", "/my src/App.cs", len(name)) for name in shown)
    assert stacks.source_place(site) == expected


def test_a_go_program_whose_frames_cannot_be_read_is_told_so():
    names = {
        ("/app", 1): (Frame("app", "create", "/src/glue.c", 3),),
        ("/app", 2): (Frame("app", "runtime.asmcgocall"),),
    }
    stacks = Stacks(lambda addresses: {address: names[address] for address in addresses})
    site = Site("OrtValue", "Run", call=Call("Run", 1, ((Module("/app"), 1), (Module("/app"), 2))))
    finding = Finding("leak", "OrtValue", stack=stacks.whole(site), language=stacks.language(site))
    assert with_hint(finding).hint.startswith("no line of yours is known: Go's frames could not be read")
