"""The ledger's format, as c/layout.h defines it."""

from __future__ import annotations

import struct

import numpy as np

MAGIC = b"ortldge1"
LOG_UNIT = 16
LOG_END = 1 << 28
PAGE = 4096
OFFSET_BITS = 40

ENTRY_TEXT, ENTRY_MODULE, ENTRY_SITE = 1, 2, 3

MODULE_SYSTEM, MODULE_INTERPRETER, MODULE_FFI, MODULE_EXTENSION = 1, 2, 4, 8
MODULE_RUNTIME, MODULE_OWNED, MODULE_PROGRAM = 16, 32, 128

SITE_CALL, SITE_HANDLE, SITE_HEAP, SITE_ARENA, SITE_MAPPING, SITE_FD, SITE_THREAD, SITE_LIBRARY = range(1, 9)
SITE_FREE, SITE_DOUBLE_RELEASE, SITE_WRONG_RELEASE, SITE_BORROWED_RELEASE = range(9, 13)
SITE_USE_AFTER_RELEASE, SITE_RELEASE_ORDER, SITE_MISMATCHED_FREE = range(13, 16)

TRAIT_PROFILING, TRAIT_NO_MEM_PATTERN, TRAIT_MUTATES, TRAIT_HELPER, TRAIT_HARMLESS = 1, 2, 4, 8, 16
TRAIT_DEFERRED, TRAIT_ONCE, TRAIT_LENT = 64, 256, 512

HANDLE_LIVE = 1
HANDLE_BACKED, HANDLE_RETURNED, HANDLE_EXCUSED = 1, 4, 8

STATUS_FULL, STATUS_UNHOOKED, STATUS_SANITIZER, STATUS_FINISHED, STATUS_UNFOLLOWED = 1, 2, 4, 16, 32

ENTRY = struct.Struct("<HHI")
# ticks, clock, origin, previous, tickers, active_at; then the late batch
SITE_STATE = struct.Struct("<III4xIII12x" + "Q8xQQIIIIHH4x")
# kind, depth, traits, function, type, runtime, call, subject, place
SITE_KEY = struct.Struct("<BBHIIIIII4x")
# The same fields by name, from the start of a site's entry, for reading many sites at once.
_KEY_START = ENTRY.size + SITE_STATE.size
SITE_COLUMNS = np.dtype(
    {
        "names": ["ticks", "clock", "kind", "traits", "call", "owner"],
        "formats": ["<u4", "<u4", "u1", "<u2", "<u4", "<u4"],
        "offsets": [ENTRY.size, ENTRY.size + 4, *(_KEY_START + at for at in (0, 2, 16, 28))],
    }
)

BLOCK = np.dtype([("key", "<u8"), ("packed", "<u8"), ("epoch", "<u4"), ("tick", "<u4")])
BLOCK_SIZE_BITS, BLOCK_IS_HANDLE, BLOCK_SITE_SHIFT = 37, 1 << 39, 40

HANDLE = np.dtype(
    [
        ("key", "<u8"),
        ("packed", "<u8"),
        *[(name, "<u4") for name in ("site", "epoch", "tick", "packed_ids", "serial")],
        *[(name, "u1") for name in ("type", "state", "flags", "needs")],
    ]
)
HANDLE_SIZE_BITS = 48

SYSTEM = np.dtype(
    [
        *[(name, "<u8") for name in ("key", "size", "extra")],
        *[(name, "<u4") for name in ("site", "epoch", "tick", "step")],
        ("path", "S472"),
    ]
)
SYSTEM_KIND_SHIFT = 56

TABLES = {"blocks": BLOCK, "handles": HANDLE, "system": SYSTEM}

PENDING_DUE = 1 << 24

_SHARD = np.dtype([("region", "<u8"), ("weight", "<u8"), ("private", "V48")])
_THREAD = np.dtype([("taken", "<u4"), ("function", "<u4"), ("pending", "<u4", (16, 2)), ("padding", "V56")])
_WORDS = "pid status log_used epoch any_call unmodelled unmodelled_calls last_counted"

HEADER = np.dtype(
    [
        ("magic", "S8"),
        *[(name, "<u4") for name in _WORDS.split()],
        *[(name, "<u4") for name in ("crash_signal", "crash_call", "crash_depth", "full_because")],
        ("unused", "<u4", 2),
        ("crash_frames", "<u8", 32),
        ("command", "S256"),
        ("samples", "<u8", (32, 4)),
        ("runtimes", "<u4", (32, 4)),
        ("types", "<u4", (256, 2)),
        *[(name, _SHARD, 256) for name in ("blocks", "handles", "links")],
        ("system", _SHARD, (1,)),
        ("threads", _THREAD, 512),
        ("young", [("record", BLOCK), ("padding", "V8")], (256, 128)),
    ]
)
