"""Every built-in pair is counted, released and left out when it fails; users can add their own."""

import functools

import pytest
from support import build, standins
from support.cli import run_ortprobe, run_python
from support.watching import assert_clean, faults, marked, place

from ortprobe import contract

pytestmark = pytest.mark.slow

TIMES = 3
WIDGETS = "../providers/widget_provider.c"
PAIRS = build.FIXTURES / "providers" / "widgets.toml"


@functools.cache
def every_call(by_dlsym):
    """A provider that makes each call of `standins.CALLS` in a function of its own."""

    def invoke(call, name, arguments):
        function = f'find("lib{call.library}.so.1", "{name}")' if by_dlsym else name
        words = [f"(word)({argument})" for argument in arguments.split(", ")] + ["0"] * 8
        return f"((Function*){function})({', '.join(words[:8])})"

    text = [
        '#include "providers/entry.h"',
        "void* find(const char* soname, const char* name) {",
        "void *library = dlopen(soname, RTLD_NOW), *found = dlsym(library, name);",
        "return dlclose(library), found; }",
        f"#define SIZE {standins.SIZE}",
        "typedef long word;\ntypedef word Function(word, word, word, word, word, word, word, word);",
        "static word ZEROS[8];",
        "static char* own_memory(long call) {",
        'return (char*)0x10000000 + SIZE * (call * 100 + atol(getenv("SERIAL"))); }',
    ]
    for number, call in enumerate(standins.CALLS):
        create = invoke(call, call.create, call.arguments)
        if call.style == "object":
            body = f"word h = {create}; if (h >= 4096 && !faulty) (*(void (**)(word))h)(h);"
        else:
            handles = {"small": "int h = -1", "given": f"char* h = own_memory({number})"}
            handle = handles.get(call.style, "void* h = 0")
            body = f"{handle}; if ({create} == 0 && !faulty) {invoke(call, call.destroy, call.undo)};"
        text.append(f"Function {call.create}{', ' + call.destroy if call.destroy else ''};")
        text.append(f"static void call_{call.create}(bool faulty) {{ {body} }}")
    # The library's own variables start afresh at each load.
    serial = 'char next[9]; sprintf(next, "%d", atoi(getenv("SERIAL")) + 1); strcpy(getenv("SERIAL"), next);'
    calls = "".join(f"call_{call.create}(faulty);" for call in standins.CALLS)
    text.append(f"static void work(bool faulty) {{ {serial} {calls} }}\n")
    flags = ["-Wl,--no-as-needed", *standins.linking(*standins.every_pair().values())]
    return build.compile_library(standins.source_file("every_call.c", "\n".join(text)), flags=flags)


@pytest.fixture(params=["import", "dlsym"])
def run_every_call(request, load):
    def run(faulty, **env):
        return load(
            every_call(request.param == "dlsym"), faulty=faulty, times=TIMES, env={"SERIAL": 0, **env}
        )

    return run


def test_the_stand_ins_cover_every_pair():
    assert sorted(call.create for call in standins.CALLS) == sorted(p.create for p in contract.vendor_pairs())
    destroys = {destroy for pair in contract.vendor_pairs() for destroy in pair.destroy}
    # The one create of its resource is called with the later spelling.
    assert destroys - {call.destroy for call in standins.CALLS} == {"cuDevicePrimaryCtxRelease"}


def test_every_pair_is_counted(run_every_call):
    pairs = {pair.create: pair for pair in contract.vendor_pairs()}
    found = faults(run_every_call(faulty=True))
    assert sorted(finding["created_by"] or finding["resource"] for finding in found) == sorted(pairs)
    for finding in found:
        pair = pairs[finding["created_by"]]
        assert (finding["kind"], finding["resource"], finding["count"]) == ("leak", pair.resource, TIMES)
        assert finding["release_with"] in pair.destroy or not pair.destroy
        assert (finding["owner"], finding["stack"][0]["function"]) == (
            "libevery_call.so",
            f"call_{pair.create}",
        )


def test_every_pair_is_released(run_every_call):
    done = run_every_call(faulty=False)
    assert_clean(done)
    resources = [pair.resource for pair in contract.vendor_pairs()]
    for resource in resources:
        counts = done.results[0]["counts"][resource]
        assert counts["created"] == counts["released"] == TIMES * resources.count(resource), resource


def test_no_failed_create_is_counted(run_every_call):
    done = run_every_call(faulty=True, STANDIN_FAIL=1)
    assert_clean(done)
    assert not done.results[0]["counts"].keys() & {pair.resource for pair in contract.vendor_pairs()}


@pytest.fixture(scope="module")
def widgets():
    library = build.compile_library("providers/widgets.c", flags=["-Wl,-z,nodelete"])
    return build.compile_library("providers/widget_provider.c", flags=standins.linking(library))


def test_a_users_pairs_under_watch(load, widgets):
    assert_clean(load(widgets, faulty=True))
    assert_clean(load(widgets, options=["--pairs", PAIRS]))
    found = faults(load(widgets, faulty=True, options=["--pairs", PAIRS]))
    assert {(f["resource"], f["count"], f["release_with"], place(f["stack"])) for f in found} == {
        ("widget", TIMES, "widget_close", marked(WIDGETS, "widget")),
        ("ticket", TIMES, "ticket_return", marked(WIDGETS, "ticket")),
    }
    assert [finding["bytes"] for finding in found if finding["resource"] == "widget"] == [100 * TIMES]


def test_a_users_pairs_under_check(widgets):
    command = ["check", "--only", "custom-ops", "--custom-ops", widgets, "--pairs", PAIRS]
    assert_clean(run_ortprobe(*command))
    found = faults(run_ortprobe(*command, env={"PROVIDER_FAULTY": 1}))
    assert {(f["resource"], f["per_iteration"]["count"]) for f in found} == {("widget", 1), ("ticket", 1)}


def test_a_users_pairs_in_process_also_cover_a_library_that_is_loaded_already(widgets):
    code = """if True:
        import sys, ortprobe
        ort = ortprobe.load()
        options = ort.api.CreateSessionOptions()
        ort.api.RegisterCustomOpsLibrary_V2(options, sys.argv[1])
        ortprobe.add_pairs(sys.argv[2])
        with ort.track() as tracker:
            ort.api.RegisterCustomOpsLibrary_V2(options, sys.argv[1])
        print(sorted(tracker.outstanding().items()))
    """
    assert run_python(code, widgets, PAIRS) == "[]\n"
    assert run_python(code, widgets, PAIRS, env={"PROVIDER_FAULTY": 1}) == "[('ticket', 1), ('widget', 1)]\n"


def test_a_users_pair_may_share_a_destroy_function_with_a_built_in_one(load, tmp_path):
    """A file for an earlier release may describe a function that is now built in, under a name of its own."""
    keys = {"resource": "managed", "create": "cudaMallocManaged", "handle": "*arg0", "destroy": "cudaFree"}
    (tmp_path / "pairs.toml").write_text("[[pair]]\n" + "".join(f'{k} = "{v}"\n' for k, v in keys.items()))
    done = load(
        every_call(False), times=TIMES, env={"SERIAL": 0}, options=["--pairs", tmp_path / "pairs.toml"]
    )
    assert_clean(done)
    assert done.results[0]["counts"]["managed"]["released"] == TIMES
