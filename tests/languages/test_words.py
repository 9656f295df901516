"""The table of bindings, and the words that it gives to findings."""

import pytest
from support import build
from support.languages import FIXTURES
from support.watching import assert_clean, installed_runtime, link_flags, only_fault, watch

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.report import languages, messages
from ortprobe.report.data import Finding, Frame
from ortprobe.report.hints import with_hint


def test_the_table_names_only_types_that_exist_and_gives_each_one_role():
    header = (build.CDEFS / "ort_api.h").read_text()
    for binding in languages.BINDINGS:
        assert binding.internal.isdisjoint(binding.releases), binding.language
        names = {*binding.releases, *binding.internal} - {ALLOCATOR_BLOCK}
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


def interpreter(library):
    source = FIXTURES / "interpreter.c"
    ffi = build.compile_library(source, defines=["FFI"], name=library)
    return build.compile_program(source, flags=[ffi, *link_flags(installed_runtime())])


@pytest.mark.parametrize(
    ("library", "words"),
    [
        ("libruby-3.1.so.3.1", "in Ruby, drop"),
        ("libcoreclr.so", "in C#, call `Dispose()`"),
        ("libother.so", ""),
    ],
)
def test_a_caller_without_frames_is_known_by_its_interpreters_library(library, words):
    hint = only_fault(watch(interpreter(library), "faulty"), resource="OrtSession")["hint"]
    assert hint.startswith(words) if words else hint is None


def test_the_same_caller_is_clean_when_it_releases():
    assert_clean(watch(interpreter("libcoreclr.so"), "fixed"))
