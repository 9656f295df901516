"""Makes a model's inputs: reads those in the user's .npz file, and generates the rest.

Generated values follow from the model's types, shapes and names, and are the same on every run.
"""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortprobe.errors import UnsupportedError, UsageError
from ortprobe.inputs.dimensions import Dimensions
from ortprobe.inputs.files import SAVE_INPUTS, check_inputs_file
from ortprobe.inputs.types import STRING, ElementType, RawArray, ValueInfo, element_type
from ortprobe.system.linux import available_memory

_ITEMS = 2  # in a generated sequence or map
_WORDS = ("the quick brown fox", "jumps", "over the lazy dog")
_ONES = re.compile(r"mask|scales|^depth$")
_INDICES = re.compile(r"type|segment|ind(ex|ices)|idx|axis|start|offset|label|target|pads|speaker|sid")
_SAMPLE_RATE = re.compile(r"^sr$|sampl(e|ing)_?rate")
_MAX_RANK = 32  # numpy's limit before 2.0
_UNREADABLE = (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


def example_inputs(
    inputs: Sequence[ValueInfo], dims: Mapping[str, int], file: Path | None, model: str
) -> dict[str, Any]:
    """Makes a value for every input: from `file` if it has one, else generated. `model` is for messages."""
    dimensions = Dimensions(inputs, dims, model)
    given = read_inputs(file, inputs, dimensions, model) if file else {}
    _check_memory([info for info in inputs if info.name not in given], dimensions, model)
    return {
        info.name: given[info.name] if info.name in given else _generate(info, dimensions, model)
        for info in inputs
    }


def _generate(info: ValueInfo, dimensions: Dimensions, model: str) -> Any:
    if info.kind == "tensor":
        return _tensor(info.name.lower(), element_type(info.element_type), dimensions.shape(info), dimensions)
    if info.kind == "sequence" and info.item:
        return [_generate(info.item, dimensions, model) for _ in range(_ITEMS)]
    if info.kind == "map" and info.item and info.item.kind == "tensor":
        keys = _WORDS[:_ITEMS] if info.element_type == "string" else range(_ITEMS)
        items = _tensor("", element_type(info.item.element_type), (_ITEMS,), dimensions)
        return dict(zip(keys, items.tolist(), strict=True))
    if info.kind in ("optional", "unknown"):
        return _generate(info.item, dimensions, model) if info.item else None
    raise UnsupportedError(
        f"cannot generate the {info.kind} input {info.name!r} of {model}", "feed it from a probe script"
    )


def _tensor(name: str, kind: ElementType, shape: tuple[int, ...], dimensions: Dimensions) -> Any:
    if kind.dtype is None:
        return RawArray(kind.name, shape, bytes(kind.size(shape)))
    if kind is STRING:
        return np.resize(np.array(_WORDS, object), shape)
    if _ONES.search(name) or kind.name == "bool":
        return np.ones(shape, kind.dtype)
    if kind.dtype.kind in "iu" and kind.bits > 8:
        return np.full(shape, _integers(name, shape, dimensions), kind.dtype)
    # A short pattern, repeated, needs no temporary array of the full size. It is positive, which suits
    # divisors, scales and logarithms; bytes are taken for quantised data.
    random = np.random.default_rng(0)
    pattern = random.integers(1, 100, 251) if kind.dtype.kind in "iu" else random.uniform(0.1, 1, 251)
    return np.resize(pattern.astype(kind.dtype), shape)


def _integers(name: str, shape: tuple[int, ...], dimensions: Dimensions) -> Any:
    """Chooses an integer input's values. They index, count and divide, so they must be valid, not varied."""
    if "position" in name and shape:
        return np.arange(shape[-1]) + dimensions.past
    if "axes" in name and shape:
        return np.arange(shape[-1])
    if _SAMPLE_RATE.search(name):
        return 16000
    if _INDICES.search(name):
        return 0
    return 1  # also a token id, since every vocabulary has it


def _check_memory(inputs: Sequence[ValueInfo], dimensions: Dimensions, model: str) -> None:
    total, available = 0, available_memory()
    for info in inputs:
        tensor = info.innermost()
        if tensor.kind != "tensor":
            continue
        shape = dimensions.shape(tensor)
        if len(shape) > _MAX_RANK:
            raise UnsupportedError(f"input {info.name!r} of {model} has more axes than numpy allows")
        # Counting an empty axis as 1 also refuses sizes that overflow although nothing would be stored.
        size = element_type(tensor.element_type).size(tuple(max(extent, 1) for extent in shape))
        total += 2 * size * (_ITEMS if info.kind == "sequence" else 1)  # numpy's copy and the runtime's
        if total > available:
            raise UsageError(
                f"input {info.name!r} of {model}, with shape {list(shape)}, is too large for memory: "
                f"the inputs need {total >> 20:,} MiB and {available >> 20:,} MiB are available",
                "choose smaller sizes with --dim NAME=N",
            )


def read_inputs(
    path: Path, inputs: Sequence[ValueInfo], dimensions: Dimensions, model: str
) -> dict[str, Any]:
    """Reads the file's arrays and checks them against the model. Their shapes fix symbols in `dimensions`."""
    declared = {info.name: info for info in inputs}
    feeds = {}
    for name, array in _load(path).items():
        if name not in declared:
            raise UsageError(
                f"{path} holds {name!r}, which is not an input of {model}",
                f"its inputs are: {', '.join(declared) or 'none'}",
            )
        feeds[name] = _checked_feed(f"{name!r} in {path}", array, declared[name], dimensions, model)
    return feeds


def _load(path: Path) -> dict[str, Any]:
    check_inputs_file(path)
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except _UNREADABLE as error:
        raise UsageError(f"cannot read inputs file {path}: {error}", SAVE_INPUTS) from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"inputs file {path} does not hold numpy arrays", SAVE_INPUTS)
    return arrays


def _checked_feed(what: str, array: Any, info: ValueInfo, dimensions: Dimensions, model: str) -> Any:
    if info.kind == "optional" and info.item:
        return _checked_feed(what, array, info.item, dimensions, model)
    if info.kind == "sequence" and info.item and array.ndim > 0 and len(array) > 0:
        return [_checked_feed(what, np.asarray(part), info.item, dimensions, model) for part in array]
    if info.kind in ("unknown", "optional"):
        return array
    if info.kind != "tensor":
        raise UsageError(
            f"{what} cannot stand for the {info.kind} that {model} takes",
            "stack a sequence's tensors along a new first axis; feed other values from a probe script",
        )
    _check_shape(what, array.shape, info, dimensions, model)
    wanted = element_type(info.element_type)
    if wanted.dtype is None and array.dtype.kind in "uV" and array.dtype.itemsize * 8 == wanted.bits:
        return RawArray(wanted.name, array.shape, array.tobytes())
    if array.dtype.name == wanted.name or (wanted is STRING and array.dtype.kind in "US"):
        return array
    if wanted.dtype is not None:
        remedy = f"convert it with .astype({'str' if wanted is STRING else repr(wanted.name)})"
    elif wanted.bits >= 8:
        remedy = f"store its bits as uint{wanted.bits}"
    else:
        remedy = "leave it out to have it generated, or feed a RawArray from a probe script"
    raise UsageError(f"{what} has type {array.dtype}, but {model} takes {wanted.name}", remedy)


def _check_shape(
    what: str, shape: tuple[int, ...], info: ValueInfo, dimensions: Dimensions, model: str
) -> None:
    if not info.shape:  # ONNX Runtime shows an unknown rank as it does a scalar
        return
    pairs = list(zip(info.shape, shape, strict=False))
    if len(shape) != len(info.shape) or any(isinstance(want, int) and want != got for want, got in pairs):
        wanted = ", ".join("?" if size is None else str(size) for size in info.shape)
        raise UsageError(
            f"{what} has shape {list(shape)}, but {model} takes [{wanted}]", "save it in that shape"
        )
    for symbol, size in pairs:
        if isinstance(symbol, str):
            dimensions.fix(symbol, size)
