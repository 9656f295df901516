"""Reads cdefs/: the functions of the C API, their parameters, and who owns and keeps what."""

from ortprobe.contract.c_api import (
    cdefs_directory,
    declarations,
    functions,
    release_functions,
    session_makers,
    tables,
)
from ortprobe.contract.pairs import device_resources, read_pairs, vendor_pairs

__all__ = [
    "cdefs_directory",
    "declarations",
    "device_resources",
    "functions",
    "read_pairs",
    "release_functions",
    "session_makers",
    "tables",
    "vendor_pairs",
]
