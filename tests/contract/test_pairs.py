import dataclasses
import json

import pytest

from ortprobe.contract import device_resources, read_pairs, vendor_pairs
from ortprobe.contract.pairs import Location, Pair
from ortprobe.errors import UsageError

FOO = {"resource": "foo_t", "create": "foo_new", "handle": "*arg0", "destroy": "foo_free"}


def write(folder, *changes):
    path = folder / "pairs.toml"
    tables = [{**FOO, **change} for change in changes]
    lines = [
        [f"{key} = {json.dumps(value)}" for key, value in each.items() if value is not None]
        for each in tables
    ]
    path.write_text("".join("[[pair]]\n" + "\n".join(each) + "\n" for each in lines))
    return path


def test_defaults(tmp_path):
    assert read_pairs(write(tmp_path, {})) == (
        Pair("foo_t", "foo_new", Location(0, True), ("foo_free",), Location(0)),
    )


def test_every_key(tmp_path):
    keys = {"create": "_ZN3foo4makeEi", "handle": "arg13", "destroy": ["a", "b"], "destroy_handle": "*arg1"}
    (pair,) = read_pairs(
        write(tmp_path, {**keys, "success": "always", "size": "arg2", "bits": 32, "counted": True})
    )
    assert pair == Pair(
        "foo_t",
        "_ZN3foo4makeEi",
        Location(13, False, 32),
        ("a", "b"),
        Location(1, True, 32),
        "always",
        2,
        True,
    )


def test_the_keys_for_device_memory(tmp_path):
    keys = {"size": "cudaMallocPitch", "device": True, "in_context": True, "destroy_size": "arg1"}
    first, second = read_pairs(write(tmp_path, {**keys, "create": ["foo_new", "foo_new_v2"]}))
    assert (first.create, second) == ("foo_new", dataclasses.replace(first, create="foo_new_v2"))
    assert first.size == "cudaMallocPitch"
    assert (first.device, first.in_context, first.destroy_size) == (True, True, 1)
    assert device_resources([first]) - device_resources() == {"foo_t"}


def test_a_resource_is_on_the_device_in_all_its_pairs_or_in_none():
    assert all(pair.device == (pair.resource in device_resources()) for pair in vendor_pairs())
    assert "cuda-device-memory" in device_resources()
    assert "cuda-pinned-memory" not in device_resources()


def test_the_built_in_pairs():
    pairs = {pair.create: pair for pair in vendor_pairs()}
    assert pairs["cudnnCreate"] == Pair(
        "cudnnHandle_t", "cudnnCreate", Location(0, True), ("cudnnDestroy",), Location(0)
    )
    assert pairs["createInferRuntime_INTERNAL"] == Pair(
        "nvinfer1::IRuntime", "createInferRuntime_INTERNAL", Location(None), (), None, "pointer"
    )
    assert pairs["cufftCreate"].handle.bits == pairs["cufftCreate"].destroy_handle.bits == 32
    assert pairs["nvrtcCreateProgram"].destroy_handle.indirect
    assert pairs["cuDevicePrimaryCtxRetain"].counted
    assert pairs["cudaMalloc"].size == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"destory": "x"}, "unknown key 'destory'\n  did you mean destroy?"),
        ({"create": None}, "create is missing"),
        ({"destroy": None}, "destroy is missing"),
        ({"resource": ""}, "resource cannot be ''"),
        ({"resource": "heap"}, "resource cannot be 'heap'"),
        ({"create": "foo::make(int)"}, "mangled"),
        ({"destroy": [1]}, "destroy cannot be 1"),
        ({"destroy": "foo_new"}, "other than create"),
        ({"handle": "arg14"}, '"arg0" to "arg13"'),
        ({"handle": 0}, "handle cannot be 0"),
        ({"destroy_handle": "return"}, "destroy_handle cannot be 'return'"),
        ({"destroy": [], "destroy_handle": "arg0"}, "no destroy function"),
        ({"success": 0}, "success cannot be 0"),
        ({"handle": "return", "success": "zero"}, "where the handle is the return value"),
        ({"handle": "return", "bits": 32}, 'success = "always"'),
        ({"size": "arg0"}, "size cannot be 'arg0'"),
        ({"size": "*arg1"}, "size cannot be '*arg1'"),
        ({"size": []}, "size cannot be []"),
        ({"create": []}, "at least one function"),
        ({"create": ["a", "foo_free"]}, "other than create"),
        ({"destroy_size": "arg0"}, "destroy_size cannot be 'arg0'"),
        ({"destroy_size": "arg1", "destroy": []}, "destroy_size does not go with"),
        ({"in_context": True, "counted": True}, "in_context does not go with"),
        ({"device": 1}, "true or false"),
        ({"bits": 16}, "bits cannot be 16"),
        ({"counted": "yes"}, "true or false"),
    ],
)
def test_a_bad_value_is_named(tmp_path, change, message):
    path = write(tmp_path, change)
    with pytest.raises(UsageError) as caught:
        read_pairs(path)
    assert str(caught.value).startswith(f"{path}: pair 1: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({}, "foo_new is the create function of an earlier pair"),
        ({"create": "bar_new", "resource": "bar_t"}, "foo_free also destroys foo_t"),
        ({"create": "foo_free", "destroy": "x"}, "foo_free is named both as create and as destroy"),
    ],
)
def test_pairs_must_agree(tmp_path, second, message):
    with pytest.raises(UsageError, match=f"pair 2: {message}"):
        read_pairs(write(tmp_path, {}, second))


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "has no"), ("[pair]\ncreate = 'a'", "has no"), ("pair = [1]", "has no"), ("[[pairs]]", "'pairs'")],
)
def test_a_file_without_pairs_is_refused(tmp_path, text, message):
    (tmp_path / "pairs.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_pairs(tmp_path / "pairs.toml")
