"""Write, as a C array, the .NET assembly through which the tracer reads a managed stack.

Usage: generate_assembly.py OUTPUT_FILE

The build runs this, so that it needs no C# compiler. The format is that of ECMA-335, partition II. In C#:

    public static class Stacks {
        public static int Write(IntPtr text, int unused) { try { Trace(text); } catch {} return 0; }
        public static void Trace(IntPtr text) {
            *(IntPtr*)text = Marshal.StringToCoTaskMemUTF8(Environment.StackTrace);
        }
    }

Where a program was trimmed, compiling `Trace` may throw. That is why it is a method of its own.
"""

from __future__ import annotations

import sys
from pathlib import Path
from struct import pack

# The file is one section, which starts with the CLI header.
FILE_ALIGNMENT, SECTION_ALIGNMENT, CLI_HEADER_SIZE = 0x200, 0x2000, 72
MODULE, TYPE_REF, TYPE_DEF, METHOD_DEF, MEMBER_REF, ASSEMBLY, ASSEMBLY_REF = 0, 1, 2, 6, 10, 32, 35
VOID, INT32, STRING, INT_PTR = 0x01, 0x08, 0x0E, 0x18
LDARG_0, LDC_I4_0, POP, CALL, RET, LEAVE_S, STIND_I = 0x02, 0x16, 0x26, 0x28, 0x2A, 0xDE, 0xDF
PUBLIC_STATIC_CLASS, PUBLIC_STATIC_METHOD, NO_INLINING = 0x181, 0x96, 0x08


class Heap(bytearray):
    """The strings or the blobs, to which rows refer by offset."""

    def add(self, entry: bytes) -> int:
        self.extend(entry)
        return len(self) - len(entry)


def padded(data: bytes, multiple: int = 4) -> bytes:
    return bytes(data) + bytes(-len(data) % multiple)


def call(table: int, row: int) -> bytes:
    return pack("<BI", CALL, table << 24 | row)


def method_bodies() -> tuple[bytes, bytes]:
    """Those of `Write` and `Trace`. The rows that they name are in `metadata`."""
    handler = bytes([POP, LEAVE_S, 0])
    attempt = bytes([LDARG_0]) + call(METHOD_DEF, 2) + bytes([LEAVE_S, len(handler)])
    code = attempt + handler + bytes([LDC_I4_0, RET])
    fat_header = pack("<HHII", 0x300B, 1, len(code), 0)
    catch = pack("<HHBHBI", 0, 0, len(attempt), len(attempt), len(handler), TYPE_REF << 24 | 1)
    write = padded(fat_header + code) + pack("<BBH", 1, 4 + len(catch), 0) + catch

    code = bytes([LDARG_0]) + call(MEMBER_REF, 1) + call(MEMBER_REF, 2) + bytes([STIND_I, RET])
    tiny_header = bytes([len(code) << 2 | 2])
    return write, padded(tiny_header + code)


def metadata(write_at: int, trace_at: int) -> bytes:
    strings, blobs = Heap(1), Heap(1)

    def name(text: str) -> int:
        return strings.add(text.encode() + b"\0")

    def signature(result: int, *parameters: int) -> int:
        return blobs.add(bytes([3 + len(parameters), 0, len(parameters), result, *parameters]))

    def core_type(namespace: str, type_name: str) -> bytes:
        return pack("<3H", 1 << 2 | 2, name(type_name), name(namespace))

    def method(at: int, method_name: str, *types: int) -> bytes:
        return pack("<I5H", at, NO_INLINING, PUBLIC_STATIC_METHOD, name(method_name), signature(*types), 1)

    def member(type_row: int, member_name: str, *types: int) -> bytes:
        return pack("<3H", type_row << 3 | 1, name(member_name), signature(*types))

    tables = {
        MODULE: [pack("<5H", 0, name("ortprobe.dll"), 1, 0, 0)],
        TYPE_REF: [
            core_type("System", "Object"),
            core_type("System", "Environment"),
            core_type("System.Runtime.InteropServices", "Marshal"),
        ],
        TYPE_DEF: [
            pack("<I5H", 0, name("<Module>"), 0, 0, 1, 1),
            pack("<I5H", PUBLIC_STATIC_CLASS, name("Stacks"), 0, 1 << 2 | 1, 1, 1),
        ],
        METHOD_DEF: [
            method(write_at, "Write", INT32, INT_PTR, INT32),
            method(trace_at, "Trace", VOID, INT_PTR),
        ],
        MEMBER_REF: [
            member(2, "get_StackTrace", STRING),
            member(3, "StringToCoTaskMemUTF8", INT_PTR, STRING),
        ],
        ASSEMBLY: [pack("<I4HI3H", 0, 1, 0, 0, 0, 0, 0, name("ortprobe"), 0)],
        ASSEMBLY_REF: [pack("<4HI4H", 0, 0, 0, 0, 0, 0, name("System.Private.CoreLib"), 0, 0)],
    }
    table_stream = pack("<I4BQQ", 0, 2, 0, 0, 1, sum(1 << number for number in tables), 0)
    table_stream += b"".join(pack("<I", len(rows)) for rows in tables.values())
    table_stream += b"".join(row for rows in tables.values() for row in rows)
    streams = {
        padded(b"#~\0"): padded(table_stream),
        padded(b"#Strings\0"): padded(bytes(strings)),
        padded(b"#Blob\0"): padded(bytes(blobs)),
        padded(b"#GUID\0"): b"ortprobe.stacks.",
    }
    root = pack("<4sHHII12sHH", b"BSJB", 1, 1, 0, 12, b"v4.0.30319", 0, len(streams))
    offset = len(root) + sum(8 + len(title) for title in streams)
    for title, stream in streams.items():
        root += pack("<II", offset, len(stream)) + title
        offset += len(stream)
    return root + b"".join(streams.values())


def portable_executable(section: bytes) -> bytes:
    """A 32-bit DLL of IL alone, which runs on any processor."""
    size, flags = len(section), 0x60000020
    headers = pack("<2s58xI", b"MZ", 64) + pack("<4sHH12xHH", b"PE", 0x14C, 1, 224, 0x2102)
    headers += pack("<H2xI12xI4x", 0x10B, size, SECTION_ALIGNMENT)
    headers += pack("<3I6H4x", 0x10000000, SECTION_ALIGNMENT, FILE_ALIGNMENT, 4, 0, 0, 0, 4, 0)
    headers += pack("<2I4x2H", 2 * SECTION_ALIGNMENT, FILE_ALIGNMENT, 3, 0x8540)
    headers += pack("<6I", 0x100000, 0x1000, 0x100000, 0x1000, 0, 16)
    headers += pack("<112x2I8x", SECTION_ALIGNMENT, CLI_HEADER_SIZE)
    headers += pack("<8s4I12xI", b".text", size, SECTION_ALIGNMENT, size, FILE_ALIGNMENT, flags)
    return padded(headers, FILE_ALIGNMENT) + section


def assembly() -> bytes:
    write, trace = method_bodies()
    write_at = SECTION_ALIGNMENT + CLI_HEADER_SIZE
    trace_at = write_at + len(write)
    tables = metadata(write_at, trace_at)
    il_only = 1
    header = pack("<IHH3I52x", CLI_HEADER_SIZE, 2, 5, trace_at + len(trace), len(tables), il_only)
    return portable_executable(padded(header + write + trace + tables, FILE_ALIGNMENT))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(
        "#include <stddef.h>\n"
        f"const unsigned char dotnet_assembly[] = {{{', '.join(map(str, assembly()))}}};\n"
        "const size_t dotnet_assembly_size = sizeof dotnet_assembly;\n"
    )
