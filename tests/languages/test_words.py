"""The table of bindings, and the words that it gives to findings."""

import pytest
from support import build
from support.languages import FIXTURES
from support.watching import assert_clean, installed_runtime, link_flags, only_fault, watch

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.report import languages, messages
from ortprobe.report.data import Finding, Frame


def test_the_table_names_only_types_that_exist_and_gives_each_one_role():
    header = (build.CDEFS / "ort_api.h").read_text()
    for binding in languages.BINDINGS:
        assert binding.internal.isdisjoint(binding.releases), binding.language
        if binding is not languages.PYTHON:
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

    def lines(hint):
        finding = Finding("leak", "OrtValue", release_with="ReleaseValue", hint=hint, stack=stack)
        return [(line.role, line.text) for line in messages.body(finding)]

    users = languages.users_hint(languages.RUST, languages.RUST.releases["OrtValue"])
    assert lines(users) == [("fact", "created at /app/main.rs:12 in app::serve"), ("fix", users)]
    theirs = languages.bindings_hint(languages.RUST, "which forgets it")
    assert lines(theirs) == [
        ("fact", "created at /ort-2.0.0/src/value.rs:7 in ort::value::Value::new"),
        ("fact", "called from /app/main.rs:12 in app::serve"),
        ("fix", theirs),
    ]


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
