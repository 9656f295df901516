"""Published programs that use ONNX Runtime, and the interpreters that their wheels need."""

import hashlib
import json
import os
import shutil

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support import cache, downloads, models


def merged(names):
    """One folder with the contents of several pinned archives, as an installer would lay them out."""
    parts = [downloads.unpack(name) for name in names]

    def link(source, target):
        if not os.path.lexists(target):
            os.link(source, target)

    def fill(folder):
        for part in parts:
            shutil.copytree(part, folder, symlinks=True, copy_function=link, dirs_exist_ok=True)

    return cache.entry(f"merged/{names[0]}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}", fill)


def python(version):
    """conda-forge's CPython, "3.10" to "3.13". It has ctypes and zlib, no packages and no ortprobe."""
    return merged([f"python-{version}", "python-libffi", "python-libzlib"]) / "bin" / f"python{version}"


def packages(version, *names):
    """The environment in which a Python of `version` imports numpy and the pinned wheels `names`."""
    return {
        "PYTHONPATH": str(merged([*names, f"numpy-for-{version}"])),
        "PYTHONNOUSERSITE": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def node_modules():
    """The environment in which Node.js finds onnxruntime-node. Its install script is never run."""
    parts = {name: downloads.unpack(name) / "package" for name in ("onnxruntime-node", "onnxruntime-common")}

    def fill(folder):
        for name, part in parts.items():
            (folder / name).symlink_to(part)

    key = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return {"NODE_PATH": str(cache.entry(f"merged/node-modules-{key}", fill))}


def upper_case_model():
    """One StringUpper node of onnxruntime-extensions."""
    node = helper.make_node("StringUpper", ["x"], ["y"], domain="ai.onnx.contrib")
    x, y = (models.tensor(name, [1], TensorProto.STRING) for name in "xy")
    return models.serialize([node], [x], [y], domains=["ai.onnx.contrib"])


def speech_model():
    """A model with the interface of Silero VAD 4, for sherpa-onnx. Speech is whatever is loud."""
    state = [2, 1, 64]
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["output"]),
        helper.make_node("Identity", ["h"], ["hn"]),
        helper.make_node("Identity", ["c"], ["cn"]),
    ]
    inputs = [models.tensor("input", [1, "samples"]), models.tensor("sr", [1], TensorProto.INT64)]
    inputs += [models.tensor("h", state), models.tensor("c", state)]
    outputs = [models.tensor("output", [1, 1]), models.tensor("hn", state), models.tensor("cn", state)]
    return models.serialize(nodes, inputs, outputs)


def counting_model(folder, vocabulary=16):
    """Write a language model for onnxruntime-genai in which token n + 1 always follows token n."""
    successors = numpy_helper.from_array(np.roll(np.eye(vocabulary, dtype=np.float32), 1, axis=1), "next")
    nodes = [helper.make_node("Gather", ["next", "input_ids"], ["logits"])]
    inputs = [models.tensor("input_ids", ["batch", "length"], TensorProto.INT64)]
    outputs = [models.tensor("logits", ["batch", "length", vocabulary])]
    models.save(models.serialize(nodes, inputs, outputs, [successors]), folder / "model.onnx")
    sizes = {"head_size": 1, "hidden_size": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = {
        "type": "llama",
        "vocab_size": vocabulary,
        "context_length": 32,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": 0,
        "decoder": {"filename": "model.onnx", "num_hidden_layers": 0, **sizes},
    }
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": {}}))
    return folder
