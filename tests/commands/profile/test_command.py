"""`ortprobe profile`, as a user runs it."""

import json
import shlex
from html.parser import HTMLParser

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import build, downloads, models, providers
from support.cli import run_ortprobe
from support.models import tensor

from ortprobe.commands import main

pytestmark = pytest.mark.slow

node = helper.make_node
NASTY = '</title><script>"\x1b[31m'
ROWS = [tensor("x", ["n", 64])]


def constants(**values):
    return [numpy_helper.from_array(np.asarray(value), name) for name, value in values.items()]


def spread(name="spread", output="y"):
    """One tensor is 100 times the input. Needs the constant `times`."""
    return [node("Tile", ["x", "times"], ["wide"], name), node("ReduceMax", ["wide"], [output], axes=[1])]


def loop(trips):
    flag = TensorProto.BOOL
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), *spread("inner", "top")],
        "body",
        [tensor("i", [], TensorProto.INT64), tensor("go", [], flag)],
        [tensor("again", [], flag), tensor("top", None)],
    )
    length = [node("Shape", ["x"], ["shape"]), node("Gather", ["shape", "zero"], ["n"])]
    return [*length, node("Loop", [trips, ""], ["y"], "loop", body=body)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shared = constants(
        times=[1, 100], zero=0, three=3, pairs=[-1, 128], half=np.float32(0.5), odd=[-1, 7, 11]
    )
    attention = [
        node("Transpose", ["x"], ["t"], perm=[0, 2, 1]),
        node("MatMul", ["x", "t"], ["s"], "scores"),
        node("Softmax", ["s"], ["p"], "softmax", axis=2),
        node("MatMul", ["p", "x"], ["c"]),
        node("ReduceMean", ["c"], ["y"], axes=[1]),
    ]
    selected = [node("Greater", ["x", "half"], ["mask"]), node("NonZero", ["mask"], ["where"], "select")]
    graphs = {
        "attention": (attention, [tensor("x", ["batch", "length", 8])]),
        "spread": ([node("Tanh", ["in"], ["x"]), *spread()], [tensor("in", ["n", 64])]),
        "nasty": (spread(NASTY), ROWS),
        "fixed": (spread(), [tensor("x", [20000, 64])]),
        "three": (loop("three"), ROWS),
        "many": (loop("n"), ROWS),
        "select": ([*selected, node("Cast", ["where"], ["y"], to=TensorProto.FLOAT)], ROWS),
        "even": ([node("Reshape", ["x", "pairs"], ["y"])], ROWS),
        "never": ([node("Reshape", ["x", "odd"], ["y"])], ROWS),
        "custom": ([node("Sum", ["x"], ["y"], "sum", domain="test.scratch")], ROWS),
        "pair": ([node("Concat", ["x", "z"], ["y"], axis=1)], [tensor(name, [None, 64]) for name in "xz"]),
    }
    for name, (nodes, inputs) in graphs.items():
        model = models.serialize(nodes, inputs, [tensor("y", None)], shared, domains=["test.scratch"])
        models.save(model, folder / f"{name}.onnx")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def profile(arguments, *more, status=0, env=None):
    """The JSON, and the words."""
    done = run_ortprobe("profile", *shlex.split(arguments), *more, "--threads", 1, "--json", "-", env=env)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("setting", ["default", "no-arena"])
def test_it_names_the_node_and_the_tensor(setting):
    found, said = profile(f"spread.onnx --dim n=4000 --apply {setting}")
    run, maker, wide = found["run"], {"name": "spread", "op_type": "Tile"}, 4000 * 6400 * 4
    assert (run["dims"], run["predicted"], run["node"]) == ({"n": 4000}, False, maker)
    assert run["tensors"][0] == {
        "node": maker,
        "element_type": "float32",
        "shape": [4000, 6400],
        "bytes": wide,
    }
    assert run["tensor_bytes"] == sum(each["bytes"] for each in run["tensors"]) == wide * 101 // 100
    assert wide < run["added_rss"] < 1.2 * wide
    assert found["load"]["peak_rss"] >= found["load"]["rss"] > 0
    assert "102 MB  float32 [4000, 6400]  from spread (Tile)" in said


def test_a_shape_that_no_machine_holds_is_predicted_exactly():
    found, said = profile("attention.onnx --dim batch=4096 --dim length=4096")
    run = found["run"]
    assert (run["predicted"], run["grows_with"]) == (True, {"batch": 1, "length": 2})
    assert (run["tensors"][0]["shape"], run["tensors"][0]["bytes"]) == ([4096] * 3, 4 * 4096**3)
    assert run["predicted_from_bytes"] < 256e6
    assert "grows with batch x length^2" in said
    assert "with memory patterns off" in said


@pytest.mark.parametrize(
    "flags", ["", "--apply no-patterns", "--apply shrinkage,same-as-requested", "--apply no-arena"]
)
def test_a_prediction_agrees_with_a_real_run(flags):
    arguments = f"attention.onnx --dim batch=40 --dim length=777 {flags}"
    real, guess = (profile(arguments, "--max-memory", limit)[0]["run"] for limit in ("2GB", "150MB"))
    assert (real["predicted"], guess["predicted"]) == (False, True)
    assert guess["tensors"][0] == real["tensors"][0]
    assert guess["tensor_bytes"] == pytest.approx(real["tensor_bytes"], rel=0.001)
    assert guess["added_rss"] == pytest.approx(real["added_rss"], rel=0.05)
    assert guess["first_run_added_rss"] == pytest.approx(real["first_run_added_rss"], rel=0.05)


def test_the_size_that_fits_is_safe_and_not_timid_even_with_runs_at_once():
    arguments = "attention.onnx --dim length=500 --dim batch="
    found, said = profile(f"{arguments}1..9999 --fit 300MB --max-memory 150MB")
    size = found["fits"]["batch"]
    real, _ = profile(f"{arguments}{size}")
    assert (found["run"]["predicted"], real["run"]["predicted"]) == (True, False)
    assert 240e6 < real["load"]["rss"] + real["run"]["added_rss"] < 300e6
    assert f"batch={size} fits in 300 MB" in said
    together, _ = profile(f"{arguments}1..9999 --fit 300MB --concurrency 4")
    scores = 4 * together["fits"]["batch"] * 500 * 500 * 4
    assert 0.4 < scores / (300e6 - together["load"]["rss"]) < 1


def test_nothing_fits_in_less_than_loading_takes():
    found, said = profile("spread.onnx --dim n=5..100 --fit 20MB")
    assert (found["fits"], found["run"]["dims"]) == ({"n": 0}, {"n": 5})
    assert "no n fits" in said


def test_sizes_that_depend_on_data_are_measured_but_never_predicted():
    doubt = {"cause": "data", "node": {"name": "select", "op_type": "NonZero"}}
    small, _ = profile("select.onnx --dim n=3000")
    assert (small["run"]["unpredictable"], small["run"]["predicted"]) == (doubt, False)
    assert small["run"]["tensor_bytes"] > 0
    for flags in ("--dim n=3000000 --max-memory 200MB", "--dim n=1..3000 --fit 2GB"):
        large, said = profile(f"select.onnx {flags}", status=3)
        assert (large["run"]["unpredictable"], large["run"]["added_rss"]) == (doubt, None)
        assert "fits" not in large
        assert "sizes depend on the data, first at select (NonZero)" in said


def test_a_subgraph_has_its_own_nodes_and_a_loop_that_grows_is_predicted_whole():
    largest = profile("three.onnx --dim n=1000000")[0]["run"]["tensors"][0]
    assert (largest["node"]["name"], largest["shape"]) == ("inner", [1000000, 6400])
    run = profile("many.onnx --dim n=50000 --max-memory 100MB")[0]["run"]
    assert (run["node"]["name"], run["tensors"][0]["shape"]) == ("loop", [50000, 50000, 1])


def test_a_custom_operators_malloc_counts_and_a_workspace_that_it_keeps_stops_prediction():
    freeing, keeping = (
        build.compile_library("scratch_op.c", defines=["SCRATCH=50", *d]) for d in ([], ["KEEP"])
    )
    run = profile("custom.onnx --dim n=1000000 --custom-ops", freeing)[0]["run"]
    scratch = {"node": run["node"], "element_type": None, "shape": None, "bytes": 50 * 256 * 10**6}
    assert (run["node"]["name"], run["predicted"], run["tensors"][0]) == ("sum", True, scratch)
    assert run["added_rss"] == pytest.approx(51 * 256 * 10**6, rel=0.01)
    run = profile("custom.onnx --dim n=1000000 --max-memory 1GB --custom-ops", keeping, status=3)[0]["run"]
    assert run["unpredictable"]["cause"] == "history"


def test_sizes_that_must_be_even_or_equal_are_found():
    assert profile("even.onnx --dim n=100000000")[0]["run"]["tensors"][0]["shape"] == [50000000, 128]
    run = profile("pair.onnx --dim x:0=100000000 --dim z:0=100000000")[0]["run"]
    assert run["tensors"][0]["shape"] == [100000000, 128]


def assert_agrees_with_the_runtime(model, flags, feeds, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern, options.intra_op_num_threads, options.log_severity_level = False, 1, 3
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(model, options)
    session.run(None, feeds)
    with open(session.end_profiling()) as file:
        theirs = [event["args"] for event in json.load(file) if event["cat"] == "Node"]
    weights = int(theirs[0]["mem_bytes_requested_in_use"]) - int(theirs[0]["mem_requested_in_use_delta"])
    ours = profile(flags, model)[0]["run"]["nodes"]
    assert [(each["node"]["op_type"], each["bytes_in_use"]) for each in ours] == [
        (each["op_name"], int(each["mem_bytes_requested_in_use"]) - weights) for each in theirs
    ]


def test_bytes_in_use_agree_with_the_runtimes_own_profile(tmp_path):
    assert_agrees_with_the_runtime("many.onnx", "--dim n=5", {"x": np.ones((5, 64), "f")}, tmp_path)


@pytest.mark.downloads
def test_they_agree_for_a_real_model_too(tmp_path):
    feeds = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((2, 50), np.int64))
    flags = "--dim batch_size=2 --dim sequence_length=50"
    assert_agrees_with_the_runtime(str(downloads.minilm()), flags, feeds, tmp_path)


@pytest.mark.downloads
def test_two_builds_are_compared_node_by_node():
    """ORT 1.32 fuses each Add and Gelu into a kernel that has scratch as large as its output."""
    libraries = [f"--lib={downloads.runtime(version)}" for version in ("1.10.0", "1.32.0")]
    found, said = profile("--dim batch_size=1 --dim sequence_length=100", downloads.minilm(), *libraries)
    assert [each["runtime"]["version"] for each in found["builds"]] == ["1.10.0", "1.32.0"]
    change = found["builds"][1]["changes"][0]
    assert (change["node"]["op_type"], change["before"], change["after"]) == ("BiasGelu", None, 1228800)
    assert "(BiasGelu): no such node -> 1.2 MB" in said


@pytest.mark.downloads
def test_nothing_is_predicted_for_a_provider_that_keeps_its_own_buffers():
    provider = providers.openvino()
    arguments = "attention.onnx --dim batch=4096 --dim length=4096 --max-memory 500MB"
    found, _ = profile(arguments, *provider.arguments, env=provider.env, status=3)
    assert found["run"]["added_rss"] is None


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_nodes_name_stays_text_in_the_page(tmp_path):
    found, said = profile("nasty.onnx --dim n=100 --html", tmp_path / "page.html")
    page, shown = Page((tmp_path / "page.html").read_text()), NASTY.replace("\x1b", "\\x1b") + " (Tile)"
    assert found["run"]["tensors"][0]["node"]["name"] == NASTY
    assert shown in said
    assert {shown, f"2.6 MB, float32 [100, 6400], from {shown}", "peak 2.6 MB"} <= set(page.texts)
    assert [tag for tag, more in page.tags if tag == "script" or "src" in more] == []
    colours = [more["class"] for tag, more in page.tags if tag == "polygon"]
    assert ("span", {"class": f"swatch {colours[0]}"}) in page.tags


def test_the_trace_has_nested_slices_a_counter_and_paired_lives(tmp_path):
    run = profile("three.onnx --dim n=100 --trace", tmp_path / "trace.json")[0]["run"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert all({"ph", "name", "ts", "pid", "tid"} <= event.keys() for event in events)
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    of = {phase: [event for event in events if event["ph"] == phase] for phase in "MXCbe"}
    assert sum(map(len, of.values())) == len(events)

    open_ends = []
    for event in of["X"]:
        open_ends = [end for end in open_ends if end > event["ts"]]
        assert all(event["ts"] < event["ts"] + event["dur"] <= end for end in open_ends)
        assert len(open_ends) == 2 or event["name"] != "inner (Tile)"
        open_ends.append(event["ts"] + event["dur"])
    assert [event["name"] for event in of["X"]].count("inner (Tile)") == 3

    ends = {event["id"]: event["ts"] for event in of["e"]}
    assert sorted(event["id"] for event in of["b"]) == sorted(ends)
    for counter in of["C"]:
        alive = [each["args"]["bytes"] for each in of["b"] if each["ts"] <= counter["ts"] < ends[each["id"]]]
        assert sum(alive) == counter["args"]["bytes"]
    assert max(counter["args"]["bytes"] for counter in of["C"]) == run["tensor_bytes"]


BAD = {
    "gone.onnx": ["gone.onnx", "does not exist"],
    "even.onnx --dim m=4": ["'m'", "it has: n"],
    "even.onnx --dim n=9": ["n=9", "Reshape", ":STEP"],
    "never.onnx --dim n=4": ["never.onnx failed at n=4", "--inputs"],
    "even.onnx --dim n=4 --fit 1GB": ["--fit", "LOW..HIGH"],
    "attention.onnx --dim batch=1..4 --dim length=1..4 --fit 1GB": ["exactly one"],
    "even.onnx --apply no-arenas": ["'no-arenas'", "no-arena,"],
    "even.onnx --apply no-arena --apply shrinkage": ["one of them"],
    "even.onnx --html out --trace out": ["both name"],
    "even.onnx --trace even.onnx": ["overwrite"],
    "even.onnx --provider Nope": ["no provider Nope"],
    "attention.onnx --dim batch,length=9999999": ["64 bits", "--dim"],
    "fixed.onnx --max-memory 200MB": ["does not fit in memory", "--max-memory"],
}


@pytest.mark.parametrize("arguments", BAD)
def test_bad_input_gets_a_cause_and_a_next_step(arguments, capsys):
    assert main(["profile", *shlex.split(arguments)]) == 2
    out, error = capsys.readouterr()
    assert (out, error[:7], len(error.splitlines())) == ("", "error: ", 2)
    assert [word for word in BAD[arguments] if word not in error] == []
