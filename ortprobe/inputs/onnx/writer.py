"""Just enough of ONNX's protobuf encoding to write small models.

The numbers are field numbers in onnx.proto.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

FLOAT, INT64, STRING = 1, 7, 8

# Old enough for ONNX Runtime 1.10.
_IR_VERSION = 7
_OPSET = 13

Shape = Sequence[int | str | None]


def model(
    nodes: Sequence[bytes],
    inputs: Mapping[str, bytes],
    outputs: Mapping[str, bytes],
    weights: Sequence[bytes] = (),
    domains: Sequence[str] = (),
) -> bytes:
    """`inputs` and `outputs` map names to types. Each of `domains` is imported at version 1."""
    graph = _field(1, *nodes) + _field(2, "probe") + _field(5, *weights)
    for number, values in ((11, inputs), (12, outputs)):
        graph += _field(number, *(_field(1, name) + _field(2, kind) for name, kind in values.items()))
    opsets = [_field(2, _OPSET), *(_field(1, domain) + _field(2, 1) for domain in domains)]
    metadata = _field(14, _entry("purpose", "probing"))
    return _field(1, _IR_VERSION) + _field(2, "ortprobe") + _field(7, graph) + _field(8, *opsets) + metadata


def node(
    operator: str, inputs: Sequence[str], output: str, domain: str = "", **texts: Sequence[str]
) -> bytes:
    """`texts` are attributes that hold lists of strings."""
    attributes = (_field(1, name) + _field(9, *values) + _field(20, 8) for name, values in texts.items())
    return (
        _field(1, *inputs)
        + _field(2, output)
        + _field(4, operator)
        + _field(5, *attributes)
        + _field(7, domain)
    )


def tensor_type(element_type: int, shape: Shape) -> bytes:
    axes = (b"" if size is None else _field(1 if isinstance(size, int) else 2, size) for size in shape)
    return _field(1, _field(1, element_type) + _field(2, _field(1, *axes)))


def sequence_type(item: bytes) -> bytes:
    return _field(4, _field(1, item))


def map_type(key: int, item: bytes) -> bytes:
    return _field(5, _field(1, key) + _field(2, item))


def optional_type(item: bytes) -> bytes:
    return _field(9, _field(1, item))


def weight(name: str, shape: Sequence[int], data: bytes, external_file: str | None = None) -> bytes:
    """A float initializer. With `external_file`, `data` is what the caller writes to that file."""
    head = _field(1, *shape) + _field(2, FLOAT) + _field(8, name)
    if external_file is None:
        return head + _field(9, data)
    return (
        head + _field(13, _entry("location", external_file), _entry("length", str(len(data)))) + _field(14, 1)
    )


def _entry(key: str, value: str) -> bytes:
    return _field(1, key) + _field(2, value)


def _field(number: int, *values: int | str | bytes) -> bytes:
    encoded = b""
    for value in values:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
