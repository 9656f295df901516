"""Inputs that the user supplies, as an .npz file."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortprobe.api.path_checks import SAVE_INPUTS, check_inputs_file
from ortprobe.api.values.element_types import STRING, RawArray, element_type
from ortprobe.api.values.value_info import ValueInfo
from ortprobe.errors import UsageError
from ortprobe.inputs.dimensions import Dimensions


def read_inputs(
    path: Path, inputs: Sequence[ValueInfo], dimensions: Dimensions, model: str
) -> dict[str, Any]:
    """The file's arrays, checked against the model. Their shapes fix the symbols in `dimensions`."""
    declared = {info.name: info for info in inputs}
    feeds = {}
    for name, array in _load(path).items():
        if name not in declared:
            raise UsageError(
                f"{path} holds {name!r}, which is not an input of {model}",
                f"its inputs are: {', '.join(declared) or 'none'}",
            )
        feeds[name] = _fit(f"{name!r} in {path}", array, declared[name], dimensions, model)
    return feeds


def _load(path: Path) -> dict[str, Any]:
    check_inputs_file(path)
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise UsageError(f"cannot read inputs file {path}: {error}", SAVE_INPUTS) from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"inputs file {path} does not hold numpy arrays", SAVE_INPUTS)
    return arrays


def _fit(what: str, array: Any, info: ValueInfo, dimensions: Dimensions, model: str) -> Any:
    if info.kind == "optional" and info.item:
        return _fit(what, array, info.item, dimensions, model)
    if info.kind == "sequence" and info.item and array.ndim > 0 and len(array) > 0:
        return [_fit(what, np.asarray(part), info.item, dimensions, model) for part in array]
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
