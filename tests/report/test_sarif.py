"""SARIF: its schema, what GitHub asks for besides, and the line that a finding is put on."""

import json
import random
import re
import zlib
from dataclasses import replace
from urllib.parse import unquote_to_bytes

import jsonschema
import pytest
from support import downloads, reports

from ortprobe.report.data import Finding, Frame, Kind, Report, Result
from ortprobe.report.formats import sarif
from ortprobe.report.policy import apply_policy
from ortprobe.report.suppressions import load_suppressions
from ortprobe.text import printable

NAMES = reports.AWKWARD_NAMES | reports.MARKUP_NAMES
FILES = (
    "src/main.c",
    "src/my ops#1.cc",
    "app.py",
    "models/model.onnx",
    "java/src/main/java/com/example/App.java",
    "one/util.c",
    "two/util.c",
    ".venv/lib/wrapper.py",
    "env/lib/site-packages/app.py",
    "build/_deps/helper/helper.c",
)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A repository, in whose build folder the tests run."""
    root = tmp_path / "checkout"
    for name in (*FILES, ".git"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "build" / "link.c").symlink_to("../src/main.c")
    monkeypatch.chdir(root / "build")
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    return root


def run(report):
    (only,) = json.loads(sarif.render(report))["runs"]
    return only


def results(*findings, **fields):
    return run(Report([reports.result("p", *findings, **fields)]))["results"]


def place(location):
    physical = location["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]["startLine"]


def at(*frames, **changes):
    """A leak with frames of (file, line)."""
    return reports.domain_leak(
        stack=tuple(Frame("app", "f", str(file), line) for file, line in frames), **changes
    )


def fingerprints(*findings):
    return [result["partialFingerprints"]["ortprobe/v1"] for result in results(*findings)]


def judged():
    """A finding of each standing."""
    old = [at(("a.c", 1), resource="Known"), at(("a.c", 2), resource="Worse", per_iteration=None, count=1)]
    now = [old[0], replace(old[1], count=9), *(at(("a.c", 3), resource=name) for name in ("New", "Excused"))]
    return apply_policy(
        Report([reports.result("p", *now, reports.kept_outputs())]),
        suppressions=load_suppressions({"resource": "Excused", "reason": "it is fixed upstream"}),
        baseline=Report([reports.result("p", *old)]),
    )


def samples():
    flow = at(("../src/main.c", 3), ("../app.py", 9))
    yield from (reports.mixed(), reports.compared(), reports.explained(), judged(), Report([]))
    yield Report([reports.result("p", flow, *(Finding(kind, None) for kind in Kind.__args__))])
    yield from map(reports.named, NAMES.values())


def values(document, key):
    if isinstance(document, dict):
        yield from [document[key]] if key in document else []
    if isinstance(document, dict | list):
        for each in document.values() if isinstance(document, dict) else document:
            yield from values(each, key)


@pytest.mark.downloads
def test_it_is_valid_by_the_schema():
    schema = json.loads(downloads.find("sarif-schema", "sarif-2.1.0*.json").read_text())
    validator = jsonschema.validators.validator_for(schema)(schema)
    for report in samples():
        validator.validate(log := json.loads(sarif.render(report)))
    log["runs"][0]["results"][0]["level"] = "fatal"
    assert not validator.is_valid(log)


def test_it_has_what_github_requires():
    for found in map(run, samples()):
        rules = {rule["id"]: rule for rule in found["tool"]["driver"]["rules"]}
        for result in found["results"]:
            rule = rules[result["ruleId"]]
            assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
            assert result["message"]["text"]
            (location,) = result["locations"]
            assert place(location)[1] >= 1
            in_checkout = any(values(location, "uriBaseId"))
            assert in_checkout or result["partialFingerprints"]["primaryLocationLineHash"]
        assert all(
            re.fullmatch(r"(file://)?([\w./~-]|%[0-9A-F]{2})+", uri, re.A) for uri in values(found, "uri")
        )
        prints = list(values(found, "ortprobe/v1"))
        assert len(set(prints)) == len(found["results"])


@pytest.mark.parametrize(
    ("files", "uri"),
    [
        (["{root}/src/main.c"], "src/main.c"),
        (["{root}/build/../src/my ops#1.cc"], "src/my%20ops%231.cc"),
        (["../app.py"], "app.py"),
        (["./src/main.c"], "src/main.c"),
        (["link.c"], "src/main.c"),
        (["/built/in/a/container/src/main.c"], "src/main.c"),
        (["com/example/App.java"], "java/src/main/java/com/example/App.java"),
        (["{root}/.venv/lib/wrapper.py", "{root}/env/lib/site-packages/app.py", "{root}/app.py"], "app.py"),
        (["/gone/site-packages/app.py", "_deps/helper/helper.c", "{root}/one/util.c"], "one/util.c"),
        ([__file__, "/onnxruntime_src/core/main.c", "{root}/two/util.c"], "two/util.c"),
    ],
)
def test_a_finding_is_on_the_first_line_that_is_the_users_own(files, uri, checkout):
    frames = [(file.format(root=checkout), line) for line, file in enumerate(files, 1)]
    found = run(Report([reports.result("p", at(*frames))]))
    (location,) = found["results"][0]["locations"]
    assert place(location) == (uri, len(files))
    (base,) = values(location, "uriBaseId")
    assert found["originalUriBaseIds"][base]["uri"] == checkout.as_uri() + "/"


@pytest.mark.parametrize(("file", "uri"), [("util.c", "util.c"), ("/other/main.c", "file:///other/main.c")])
def test_a_file_that_is_not_surely_in_the_checkout_keeps_its_name(file, uri):
    (result,) = results(at((file, 7)))
    assert result["locations"][0]["physicalLocation"]["artifactLocation"] == {"uri": uri}


def test_a_build_outside_the_checkout_finds_it_in_a_github_job(checkout, monkeypatch):
    monkeypatch.chdir(checkout.parent)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(checkout))
    assert place(results(at((checkout / "app.py", 2)))[0]["locations"][0]) == ("app.py", 2)


def test_a_finding_without_a_line_is_put_on_the_model_or_the_library():
    leak = reports.heap_leak(stack=reports.heap_leak().stack[:2])
    assert place(results(leak, model="model.onnx")[0]["locations"][0]) == ("models/model.onnx", 1)
    assert place(results(leak)[0]["locations"][0]) == ("libonnxruntime", 1)


def test_stacks_and_the_other_place_of_a_misuse_are_there():
    stack = (Frame("libc.so.6", offset=16), *at(("../src/main.c", 31), ("../app.py", 4)).stack)
    (result,) = results(reports.double_release(stack=stack))
    assert [len(each["frames"]) for each in result["stacks"]] == [3, 1]
    assert result["stacks"][0]["frames"][0]["location"] == {"message": {"text": "libc.so.6+0x10"}}
    assert list(map(place, values(result["codeFlows"], "location"))) == [("app.py", 4), ("src/main.c", 31)]
    (other,) = result["relatedLocations"]
    assert (place(other), other["message"]["text"]) == (
        ("src/main.c", 12),
        "stack where it was first released",
    )


def test_fingerprints_survive_an_edit_a_rebuild_and_other_amounts():
    before = fingerprints(at(("/a/x.c", 5), bytes=9000), at(("/a/x.c", 8)), reports.heap_leak("1.14.0", 0x10))
    heap = reports.heap_leak("1.15.1", 0x20, kind="growth", during="RunWithBinding")
    after = fingerprints(at(("/b/x.c", 15)), at(("/b/x.c", 18), bytes=9000), heap)
    assert after == [before[0], before[2], before[1]]
    assert not {*before} & {*fingerprints(at(("/a/y.c", 5)), at(("/a/x.c", 5), resource="OrtValue"))}


def test_the_upload_is_left_to_hash_a_line_unless_findings_share_it():
    found = results(at(("../app.py", 1)), at(("../app.py", 2)), at(("../app.py", 2), resource="OrtValue"))
    alone, one, other = (result["partialFingerprints"].get("primaryLocationLineHash") for result in found)
    assert alone is None
    assert None is not one != other is not None


def test_suppressions_and_the_baseline_decide_the_level():
    found = {each["message"]["text"].split()[2].strip(","): each for each in run(judged())["results"]}
    assert {name: (each["level"], each["baselineState"]) for name, each in found.items()} == {
        "New": ("error", "new"),
        "Worse": ("error", "updated"),
        "Known": ("note", "unchanged"),
        "Excused": ("note", "unchanged"),
        "output-array": ("warning", "unchanged"),
    }
    assert [name for name, each in found.items() if each["suppressions"]] == ["Excused"]
    assert found["Excused"]["suppressions"][0]["justification"] == "it is fixed upstream"
    assert "baselineState" not in results(reports.domain_leak())[0]


def test_a_clean_run_has_no_result_and_memory_is_a_note():
    cache = reports.heap_leak(kind="retained", fails=False)
    found = run(Report([reports.server(cache, reports.open_session(), memory=reports.memory())]))
    assert (found["results"], found["invocations"][0]["executionSuccessful"]) == ([], True)
    assert any("648 MB" in text for text in values(found["invocations"], "text"))


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        (Report([]), "nothing was checked"),
        (Report([reports.result("p", skipped=True)]), "every probe was skipped"),
        (Report([reports.result("p")], error="the watcher died"), "the watcher died"),
        (reports.mixed(), "slow: timed out"),
    ],
)
def test_an_inconclusive_run_does_not_look_clean(report, reason):
    found = run(report)
    (invocation,) = found["invocations"]
    assert (invocation["executionSuccessful"], found["results"][0]["ruleId"]) == (False, "inconclusive")
    for each in (found["results"][0], invocation["toolExecutionNotifications"][0]):
        assert (each["level"], reason in each["message"]["text"]) == ("error", True)


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_names_stay_text(name):
    found = run(reports.named(name))
    shown = []
    for text in values(found, "text"):
        assert not re.search(r"[\0-\t\v-\x1f\x7f-\x9f]", text)
        assert not re.search(r"\]\(", re.sub(r"\\.", "", text)), "a link"
        # This fails on a placeholder, and on a brace that is not doubled.
        shown.append(re.sub(r"\\([\\\[\]])", r"\1", text.format()) if "](" in text else text.format())
    assert any(text.startswith(f"leak: 1 {printable(name)}.\n") for text in shown)
    assert all(text.format() for text in values(found, "markdown"))
    uris = {unquote_to_bytes(uri).decode(errors="surrogateescape") for uri in values(found, "uri")}
    assert name + ".c" in uris or "/" in name


@pytest.mark.parametrize(("limit", "value"), [("MOST_RESULTS", 20), ("MOST_COMPRESSED_BYTES", 9000)])
def test_past_githubs_limits_the_smallest_findings_are_left_out_and_counted(limit, value, monkeypatch):
    assert (sarif.MOST_RESULTS, sarif.MOST_COMPRESSED_BYTES < 10**7) == (5000, True)
    monkeypatch.setattr(sarif, limit, value)
    leaks = [at((random.Random(line).randbytes(100).hex(), line), bytes=line) for line in range(1, 101)]
    text = sarif.render(Report([Result("p", leaks)]))
    (found,) = json.loads(text)["runs"]
    lines = [place(result["locations"][0])[1] for result in found["results"]]
    assert 10 < len(lines) <= sarif.MOST_RESULTS
    assert len(zlib.compress(text.encode())) <= sarif.MOST_COMPRESSED_BYTES
    assert lines == list(range(100, 100 - len(lines), -1))
    assert f"and {100 - len(lines)} more findings" in text
