"""The types of `ort.api`, for annotations: `Api`, `Pointer`, and one for each C struct, such as `OrtValue`.

Type checkers read them from cdefs/_ortprobe_api.pyi. At run time they are only names, as every handle is a
CFFI pointer.
"""

import re
from typing import TYPE_CHECKING, Generic, NewType, TypeVar

from ortprobe.contract import cdefs_directory

if TYPE_CHECKING:
    from _ortprobe_api import *  # noqa: F403
else:

    class Pointer(Generic[TypeVar("T")]):
        """A CFFI pointer to a block, to data or to an array."""

    def __getattr__(name: str) -> NewType:
        header = (cdefs_directory() / "ort_api.h").read_text(encoding="utf-8")
        if name != "Api" and not re.search(rf"(struct|}}) {name}\b", header):
            raise AttributeError(f"the C API has no type named {name}")
        return globals().setdefault(name, NewType(name, object))
