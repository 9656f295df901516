"""A model with its inputs and settings, in memory and as files."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from ortprobe.commands.check.bug_report.folder import MODEL, WEIGHTS
from ortprobe.inputs.types import RawArray, element_type
from ortprobe.probes.settings import Settings

M = TypeVar("M")

# Runtimes map external weights from page boundaries.
_ALIGNMENT = 4096


@dataclass(frozen=True)
class Case:
    """`settings` name no model and no inputs.

    A weight that is stored outside the model has an absolute path, or its bytes in `raw_data`.
    """

    model: ModelProto
    feeds: dict[str, Any]
    settings: Settings

    @property
    def size(self) -> int:
        """The nodes, with those in subgraphs and functions."""
        return sum(1 for _ in walk(self.model, onnx.NodeProto))

    def copy(self) -> Case:
        model = ModelProto()
        model.CopyFrom(self.model)
        return Case(model, dict(self.feeds), self.settings)


def walk(message: Any, kind: type[M]) -> Iterator[M]:
    """Every message of a kind in and under `message`, always in the same order."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            single = isinstance(value, Message)
            for part in [value] * message.HasField(field.name) if single else value:
                yield from walk(part, kind)


def external_weights(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in walk(model, TensorProto) if tensor.data_location == TensorProto.EXTERNAL]


def load_model(path: Path) -> ModelProto | None:
    """Leaves external weights in their files. None if the file is not ONNX, as an .ort model is not."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return None
    _make_names_text(model)
    for tensor in external_weights(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(path.absolute().parent / entry.value)
    return model if model.HasField("graph") else None


def as_text(name: str | bytes) -> str:
    data = name if isinstance(name, bytes) else name.encode("utf-8", "surrogateescape")
    return data.decode("utf-8", "backslashreplace")


def _make_names_text(model: ModelProto) -> None:
    """The runtime takes names that are not UTF-8. Protobuf reads them as bytes, and will not write them."""
    for message in walk(model, Message):
        if isinstance(getattr(message, "name", None), bytes):
            message.name = as_text(message.name)
        if isinstance(message, onnx.NodeProto):
            for names in (message.input, message.output):
                names[:] = [as_text(name) for name in names]


def external_bytes(tensor: TensorProto) -> bytes:
    if tensor.HasField("raw_data"):
        return tensor.raw_data
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with open(entries["location"], "rb") as file:
        file.seek(int(entries.get("offset", 0)))
        return file.read(element_type(tensor.data_type).size(tuple(tensor.dims)))


def save_model(case: Case, folder: Path) -> Path:
    model = case.model
    if external_weights(model):
        model = case.copy().model
        with (folder / WEIGHTS).open("wb") as file:
            for tensor in external_weights(model):
                offset = file.seek(-file.tell() % _ALIGNMENT, 1)
                length = file.write(external_bytes(tensor))
                tensor.ClearField("raw_data")
                tensor.ClearField("external_data")
                for key, value in {"location": WEIGHTS, "offset": offset, "length": length}.items():
                    tensor.external_data.add(key=key, value=str(value))
    (folder / MODEL).write_bytes(model.SerializeToString())
    return folder / MODEL


def save(case: Case, folder: Path) -> Settings:
    """Writes the case, and gives the settings with which a probe runs it."""
    arrays = {name: array for name, value in case.feeds.items() if (array := _storable(value)) is not None}
    inputs = folder / "inputs.npz"
    with zipfile.ZipFile(inputs, "w") as archive:  # numpy.savez would take some names for its own arguments
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    return replace(case.settings, models=(save_model(case, folder),), inputs=inputs if arrays else None)


def _storable(value: Any) -> Any:
    """The value as --inputs takes it. None for a map and the like, which the probe then generates."""
    if isinstance(value, RawArray):
        bits = element_type(value.element_type).bits
        return np.frombuffer(value.data, f"uint{bits}").reshape(value.shape) if bits >= 8 else None
    if isinstance(value, list):
        parts = [_storable(part) for part in value]
        alike = all(part is not None for part in parts) and len({part.shape for part in parts}) == 1
        return np.stack(parts) if alike else None
    if isinstance(value, np.ndarray):
        return value.astype(str) if value.dtype == object else value
    return None
