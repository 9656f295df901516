import numpy as np
import pytest
from onnx import TensorProto, helper
from support import downloads, models

from ortprobe.errors import UnsupportedError, UsageError
from ortprobe.inputs.feeds import example_inputs
from ortprobe.inputs.types import RawArray, ValueInfo


def tensor(name, element_type, *shape):
    return ValueInfo(name, "tensor", element_type, shape)


def generate(*inputs, dims=None, file=None):
    return example_inputs(inputs, dims or {}, file, "model m.onnx")


ENCODER = [
    tensor(name, "int64", "batch", "sequence") for name in ("input_ids", "attention_mask", "token_type_ids")
]


def test_an_encoder_gets_valid_tokens():
    feeds = generate(*ENCODER, dims={"batch": 2})
    assert {name: (array.shape, set(array.flat)) for name, array in feeds.items()} == {
        "input_ids": ((2, 8), {1}),
        "attention_mask": ((2, 8), {1}),
        "token_type_ids": ((2, 8), {0}),
    }


@pytest.mark.parametrize("total", ["total_sequence_length", "past_sequence_length + sequence_length"])
@pytest.mark.parametrize(
    ("dims", "past", "new"), [({}, 4, 1), ({"past_sequence_length": 0, "sequence_length": 3}, 0, 3)]
)
def test_a_decoders_mask_and_positions_follow_its_cache(total, dims, past, new):
    feeds = generate(
        tensor("attention_mask", "int64", "batch_size", total),
        tensor("position_ids", "int64", "batch_size", "sequence_length"),
        tensor("past_key_values.0.key", "float16", "batch_size", 2, "past_sequence_length", 16),
        dims=dims,
    )
    assert feeds["attention_mask"].shape == (1, past + new)
    assert feeds["position_ids"].tolist() == [list(range(past, past + new))]
    assert feeds["past_key_values.0.key"].shape == (1, 2, past, 16)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((), ()),
        ((None, None, None, None), (1, 3, 224, 224)),
        (("N", "unk__1", "unk__2", 3), (1, 224, 224, 3)),
        (("batch-size", "seq-len"), (1, 8)),
        (("batch", "num_samples"), (1, 16000)),
        (("n", "m", "2*m + 1", "m/0"), (1, 3, 7, 0)),
        ((1, "__import__('os')", "2**99"), (1, 8, 8)),
    ],
)
def test_open_dimensions(shape, expected):
    assert generate(tensor("x", "float32", *shape))["x"].shape == expected


def test_a_dimension_without_a_symbol_answers_to_its_place():
    assert generate(tensor("x", "float32", None, None), dims={"x:1": 5})["x"].shape == (1, 5)


def test_values_are_seeded_varied_and_positive():
    first, second = (generate(tensor("x", "float32", 30, 30))["x"] for _ in range(2))
    assert np.array_equal(first, second) and first.min() > 0 and first.std() > 0.1


@pytest.mark.parametrize("name", ["BFLOAT16", "FLOAT8E4M3FN", "INT4", "BOOL", "STRING", "UINT8", "UINT64"])
def test_a_model_runs_on_inputs_of_any_type(ort, name):
    node = helper.make_node(
        "Cast", ["x"], ["y"], to=TensorProto.STRING if name == "STRING" else TensorProto.FLOAT
    )
    x = models.tensor("x", ["n", 3], getattr(TensorProto, name))
    graph = helper.make_graph([node], "g", [x], [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    with ort.session(model.SerializeToString()) as session:
        assert session.run(session.example_inputs())[0].shape == (1, 3)


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ({"bacth": 1}, "m.onnx has no input dimension named 'bacth'.*\n.*batch, sequence"),
        ({"batch": -1}, "'batch' cannot be -1"),
        ({"batch": 10**12}, "'input_ids' of model m.onnx.* too large for memory.*\n.*--dim"),
        ({"batch": 0, "sequence": 10**30}, "too large for memory"),
    ],
)
def test_bad_dimensions(dims, cause):
    with pytest.raises(UsageError, match=cause):
        generate(*ENCODER, dims=dims)


def test_a_sparse_input_cannot_be_generated():
    with pytest.raises(UnsupportedError, match="sparse input 'x'"):
        generate(ValueInfo("x", "sparse", "float32", (2,)))


def test_a_file_replaces_some_inputs_and_sizes_the_others(tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=np.array([[101, 7, 102]]))
    feeds = generate(*ENCODER, file=tmp_path / "in.npz")
    assert feeds["input_ids"].tolist() == [[101, 7, 102]]
    assert feeds["attention_mask"].shape == (1, 3)


def test_a_file_holds_strings_sequences_and_raw_bits(tmp_path):
    np.savez(tmp_path / "in.npz", s=["a"], rows=np.ones((3, 2), np.float32), b=np.array([0x3F80], np.uint16))
    rows = ValueInfo("rows", "sequence", item=tensor("rows", "float32", 2))
    feeds = generate(tensor("s", "string", 1), rows, tensor("b", "bfloat16", 1), file=tmp_path / "in.npz")
    assert feeds["s"].tolist() == ["a"]
    assert [row.shape for row in feeds["rows"]] == [(2,)] * 3
    assert feeds["b"] == RawArray("bfloat16", (1,), b"\x80\x3f")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"y": np.ones((1, 4), np.float32)}, "'y', which is not an input of model m.onnx\n.*: x"),
        ({"x": np.ones((1, 5), np.float32)}, r"shape \[1, 5\], but model m.onnx takes \[n, 4\]"),
        ({"x": np.ones(4, np.float32)}, r"shape \[4\]"),
        ({"x": np.ones((1, 4))}, "type float64, but model m.onnx takes float32"),
        ({"x": np.array([print], object)}, "allow_pickle"),
        ({}, "does not hold numpy arrays"),
    ],
)
def test_a_file_that_does_not_fit(tmp_path, arrays, cause):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(UsageError, match=cause) as caught:
        generate(tensor("x", "float32", "n", 4), file=tmp_path / "in.npz")
    assert "in.npz" in caught.value.problem


def test_a_damaged_file_is_always_a_usage_error(tmp_path):
    path = tmp_path / "in.npz"
    np.savez_compressed(path, x=np.ones(4, np.float32))
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            assert generate(tensor("x", "float32", 4), file=path)["x"].tolist() == [1] * 4
        except UsageError as error:
            assert "in.npz" in error.problem


@pytest.mark.downloads
def test_a_real_encoder_runs(ort):
    with ort.session(downloads.minilm()) as session:
        (states,) = session.run(session.example_inputs({"batch_size": 2}))
    assert states.shape == (2, 8, 384) and np.isfinite(states).all()
