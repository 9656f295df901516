"""Findings, crashes and time-outs name their graph node, and frames in a stripped ORT their method."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import expect, node_models
from cases.workspace import INSTALLED, PROBES, builds
from support import build, cli, downloads, models

import ortprobe
from ortprobe.ledger.layout import MOST_NODES
from ortprobe.report import messages

pytestmark = pytest.mark.slow

BAD = {"name": "bad", "op_type": "Act"}
# It has to stay text in every format.
AWKWARD = "<b>layer\x1b[31m 7/é&" + "x" * 100
MODELS = {
    **{does: node_models.one_bad(does) for does in ("nothing", "leak", "leak-status", "leak-at-creation")},
    **{does: node_models.one_bad(does) for does in ("release-twice", "crash", "hang")},
    "awkward": node_models.one_bad("leak", AWKWARD),
    "shared": node_models.acts(("a", "leak"), ("idle", "nothing"), ("b", "leak"), ("c", "leak")),
    "many": node_models.acts(*((f"n{index}", "leak") for index in range(40))),
    "unnamed": node_models.acts(("", "leak"), ("", "leak")),
    "branch": node_models.in_branch("leak"),
    "fused": node_models.fused_qgemm(),
}
ENDING = ["nothing", "leak*", "release-twice", "crash", "shared", "many", "unnamed", "branch"]
# The two kinds of std::string, with and without KernelInfo_GetNodeName.
VERSIONS = builds("1.10.0", "1.14.0", "1.20.1")
SAVED = Path(__file__).with_name("saved")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    for name, model in MODELS.items():
        models.save(model, folder / f"{name}.onnx")
    shutil.copy(build.compile_library("node_ops.c"), folder)
    return folder


def run(folder, *args, version=INSTALLED):
    library = [] if version == INSTALLED else ["--lib", downloads.runtime(version)]
    return cli.run_ortprobe(*args, *library, cwd=folder)


@pytest.fixture(scope="module", params=VERSIONS)
def probes(request, folder):
    only = [word for name in ENDING for word in ("--only", name)]
    return run(folder, "run", PROBES / "nodes.py", *only, version=request.param)


def functions(finding):
    return [frame["function"] for frame in finding["stack"]]


def test_the_twin_without_a_fault_is_clean_and_names_nothing(probes):
    result = probes.result("nothing")
    expect.clean(result)
    assert result["findings"] and not any(f["node"] or f["nodes"] for f in result["findings"])
    assert not any("onnxruntime::" in (name or "") for f in result["findings"] for name in functions(f))
    assert (result["model"], result["input_shapes"]) == ("nothing.onnx", {"x": [4]})


@pytest.mark.parametrize(
    ("probe", "kind"),
    [
        ("leak", "leak"),
        ("leak-status", "leak"),
        ("leak-at-creation", "leak"),
        ("release-twice", "double-release"),
        ("crash", "crash"),
    ],
)
def test_a_fault_in_one_node_names_it(probes, probe, kind):
    (finding,) = [finding for finding in probes.result(probe)["findings"] if finding["fails"]]
    assert (finding["kind"], finding["node"], finding["nodes"]) == (kind, BAD, [])


def test_the_stack_goes_on_through_the_kernel(probes):
    finding = expect.one_finding(probes.result("leak"))
    expect.starts_at(finding, "node_ops.c", "fault: leak")
    assert functions(finding)[1] == "onnxruntime::CustomOpKernel::Compute"
    assert finding["stack"][2]["module"].startswith("libonnxruntime") and finding["stack"][2]["offset"]


def test_a_fault_outside_any_node_has_none(probes):
    expect.one_finding(probes.result("leak-outside"), resource="OrtRunOptions", node=None, nodes=[])


def test_a_node_in_a_subgraph_is_named_itself(probes):
    expect.one_finding(probes.result("branch"), node={"name": "inner", "op_type": "Act"})


def test_a_kernel_that_nodes_share_is_one_finding_that_lists_them(probes):
    finding = expect.one_finding(probes.result("shared"), per_iteration=expect.rate(3, 300), node=None)
    assert [node["name"] for node in finding["nodes"]] == ["a", "b", "c"]
    assert "in code that 3 nodes share: a (Act), b (Act), c (Act)\n" in probes.stdout


def test_a_long_list_of_nodes_says_that_it_is_cut(probes):
    finding = expect.one_finding(probes.result("many"), per_iteration=expect.rate(40, 4000), node=None)
    assert len(finding["nodes"]) == MOST_NODES == messages.MOST_NODES
    assert f"in code that {MOST_NODES} or more nodes share" in probes.stdout


def test_unnamed_nodes_are_not_taken_for_one(probes):
    expect.one_finding(probes.result("unnamed"), node=None, nodes=[{"name": "", "op_type": "Act"}] * 2)


def test_check_shows_the_node_as_text_in_every_format(folder):
    outputs = ["--html", "page.html", "--junit", "junit.xml"]
    ops = ["--custom-ops", "./libnode_ops.so"]
    done = run(folder, "check", "awkward.onnx", *ops, "--only", "inference", *outputs)
    (result,) = done.results
    expect.one_finding(result, node={"name": AWKWARD, "op_type": "Act"})
    assert (result["model"], result["input_shapes"]) == ("awkward.onnx", {"x": [4]})
    assert "in node <b>layer\\x1b[31m 7/" in done.stdout
    for name in ("page.html", "junit.xml"):
        assert "in node &lt;b&gt;layer\\x1b[31m 7/é&amp;xxx" in (folder / name).read_text(encoding="utf-8")


PACKAGE_APP = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./libnode_ops.so")
session = onnxruntime.InferenceSession(sys.argv[1], options)
for _ in range(50):
    session.run(None, {"x": numpy.ones(4, "f")})
"""


@pytest.mark.parametrize("does", ["leak", pytest.param("crash", marks=pytest.mark.downloads)])
def test_watch_names_the_node_in_a_session_of_the_python_package(folder, does):
    done = cli.run_ortprobe("watch", "--", sys.executable, "-c", PACKAGE_APP, f"{does}.onnx", cwd=folder)
    (finding,) = done.failing
    assert (finding["kind"], finding["node"]) == (does, BAD)
    assert "onnxruntime::CustomOpKernel::Compute" in functions(finding)
    assert done.results[0]["model"] == f"{does}.onnx"
    assert does == "crash" or done.results[0]["input_shapes"] == {"x": [4]}


IN_PROCESS = """
import json, numpy, ortprobe
ort, found = ortprobe.load(), []
for model in ("leak.onnx", "awkward.onnx"):
    with ort.session(model, custom_ops=["./libnode_ops.so"]) as session:
        (finding,) = ortprobe.probe(lambda: session.run({"x": numpy.ones(4, "f")})).findings
    assert isinstance(finding.node, ortprobe.Node), finding
    found.append(finding.node.name)
print(json.dumps(found))
"""


def test_probe_names_the_node_and_not_that_of_an_earlier_probe(folder):
    assert json.loads(cli.run_python(IN_PROCESS, cwd=folder)) == ["bad", AWKWARD]


def test_an_operator_in_python_has_its_node(tmp_path):
    ort = ortprobe.load()
    model = models.save(models.custom_op(), tmp_path / "model.onnx")
    made = []

    def compute(context):
        made.append(ort.api.CreateRunOptions())
        ort.api.KernelContext_GetOutput(context, 0, [4])

    with ort.custom_op("test.ops", "Copy", compute) as op, ort.session(model, custom_ops=[op]) as session:
        with ort.track() as tracker:
            session.run({"x": np.ones(4, np.float32)})
        ort.api.ReleaseRunOptions(*made)
    (finding,) = tracker.report.findings
    assert finding.node == ortprobe.Node("", "Copy")
    assert "in an unnamed Copy node" in str(finding)


@pytest.mark.parametrize("version", builds("1.14.0"))
def test_a_time_out_shows_where_each_thread_stood(folder, version):
    outputs = ["--html", "hang.html", "--junit", "hang.xml", "--json", "hang.json"]
    for timeout in (2, 10, 50):  # a busy machine needs a longer one to reach the hang
        arguments = ["--only", "hang", "--timeout", timeout, *outputs]
        done = run(folder, "run", PROBES / "nodes.py", *arguments, version=version)
        if "output:\nhanging" in done.results[0]["notes"]:
            break
    (result,) = done.results
    assert (result["verdict"], result["error"]) == ("inconclusive", f"timed out after {timeout} s during Run")
    stuck, *others = result["threads"]
    assert (stuck["count"], stuck["during"], stuck["node"]) == (1, "Run", BAD)
    expect.starts_at(stuck, "node_ops.c", "fault: hang")
    assert {"onnxruntime::CustomOpKernel::Compute", "Run", "<lambda>"} <= set(functions(stuck))
    helpers = [threads for threads in others if "_waits" in functions(threads)]
    assert sum(threads["count"] for threads in helpers) == 2
    assert not any(threads["node"] or threads["during"] for threads in others)
    for text in (done.stdout, *((folder / name).read_text() for name in ("hang.html", "hang.xml"))):
        assert "1 thread during Run, in node bad (Act)" in text
        assert f"nodes.py:{build.line_of(PROBES / 'nodes.py', 'stands: helper')}" in text
    assert ortprobe.Report.load(folder / "hang.json").to_dict() == done.report


@pytest.mark.downloads
def test_check_names_a_fused_node_and_its_kernel_on_a_build_without_symbols(folder):
    done = run(folder, "check", "fused.onnx", "--only", "inference*", version="1.14.0")
    assert [finding["kind"] for finding in done.failing] == ["growth", "leak"]
    for finding in done.failing:
        assert finding["node"] == {"name": "middle/Gemm", "op_type": "QGemm"}
        assert "onnxruntime::contrib::QGemm::Compute" in functions(finding)
    assert "in node middle/Gemm (QGemm)" in done.stdout
    assert done.stdout.count("in onnxruntime::contrib::QGemm::Compute") == 2


def check_again(folder, *options):
    """As release 0.1 was run, which wrote the files in saved/. It had no names for ORT's frames."""
    done = run(folder, "check", "fused.onnx", "--only", "inference-no-arena", *options, version="1.14.0")
    (leak,) = [finding for finding in done.findings if finding["kind"] == "leak"]
    assert done.returncode == 0 and "onnxruntime::contrib::QGemm::Compute" in functions(leak), done.output
    return leak


@pytest.mark.downloads
def test_a_baseline_without_names_still_matches_and_no_frame_has_moved(folder):
    leak = check_again(folder, "--baseline", SAVED / "qgemm-unnamed.json")
    assert leak["baseline"] == "known"
    saved = ortprobe.Report.load(SAVED / "qgemm-unnamed.json").findings[0]
    offsets = [frame["offset"] for frame in leak["stack"] if frame["offset"]]
    assert offsets == [frame.offset for frame in saved.stack if frame.offset]


@pytest.mark.downloads
def test_a_suppression_without_names_still_matches(folder):
    assert check_again(folder, "--suppress", SAVED / "qgemm-unnamed.toml")["suppressed"]
