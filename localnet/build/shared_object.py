"""Writes a linked program as the ELF shared object that Solana's loader accepts (sBPF version 0)."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT_HEADER = struct.Struct("<IIQQQQQQ")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QII")
DYNAMIC_ENTRY = struct.Struct("<QQ")

ALIGNMENT = 8
SEGMENT_COUNT = 3
TEXT_START = FILE_HEADER.size + SEGMENT_COUNT * SEGMENT_HEADER.size

# Numbers from the ELF standard, under its names.
IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
ET_DYN, EM_BPF, EV_CURRENT = 3, 247, 1
PT_LOAD, PT_DYNAMIC = 1, 2
PF_X, PF_W, PF_R = 1, 2, 4
SHT_PROGBITS, SHT_STRTAB, SHT_DYNAMIC, SHT_REL, SHT_DYNSYM = 1, 3, 6, 9, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
DT_NULL, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_REL, DT_RELSZ, DT_RELENT = 0, 5, 6, 10, 11, 17, 18, 19
GLOBAL_SYMBOL = 0x10
R_BPF_64_RELATIVE, R_BPF_64_32 = 8, 10


@dataclass
class Image:
    """A program in memory. An address is an offset in `memory`, and later in the file."""

    memory: bytearray  # room for the headers, code from TEXT_START, then constants
    rodata_start: int
    entrypoint: int
    addresses: list[int] = field(default_factory=list)  # places that hold an address
    syscalls: dict[int, str] = field(default_factory=dict)  # the syscall that each place calls


class Section(NamedTuple):
    kind: int
    flags: int
    link: str = ""
    entry_size: int = 0


SECTIONS = {
    ".text": Section(SHT_PROGBITS, SHF_ALLOC | SHF_EXECINSTR),
    ".rodata": Section(SHT_PROGBITS, SHF_ALLOC),
    ".dynsym": Section(SHT_DYNSYM, SHF_ALLOC, ".dynstr", SYMBOL.size),
    ".dynstr": Section(SHT_STRTAB, SHF_ALLOC),
    ".rel.dyn": Section(SHT_REL, SHF_ALLOC, ".dynsym", RELOCATION.size),
    ".dynamic": Section(SHT_DYNAMIC, SHF_ALLOC | SHF_WRITE, ".dynstr", DYNAMIC_ENTRY.size),
    ".shstrtab": Section(SHT_STRTAB, 0),
}
SECTION_INDEX = {name: index for index, name in enumerate(["", *SECTIONS])}


def padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % ALIGNMENT)


def write_shared_object(image: Image) -> bytes:
    file = bytearray(image.memory)
    spans = {".text": range(TEXT_START, image.rodata_start), ".rodata": range(image.rodata_start, len(file))}

    def append(name: str, data: bytes) -> None:
        start = len(file)
        file.extend(padded(data))
        spans[name] = range(start, len(file))

    syscalls = sorted(set(image.syscalls.values()))
    syscall_names, syscall_name_at = _string_table(syscalls)
    section_names, section_name_at = _string_table(list(SECTIONS))
    symbols = [SYMBOL.pack(syscall_name_at[name], GLOBAL_SYMBOL, 0, 0, 0, 0) for name in syscalls]
    append(".dynsym", bytes(SYMBOL.size) + b"".join(symbols))
    append(".dynstr", syscall_names)
    append(".rel.dyn", _relocations(image, syscalls))
    append(".dynamic", _dynamic_table(spans))
    append(".shstrtab", section_names)

    file[:TEXT_START] = _file_header(image.entrypoint, section_headers_at=len(file)) + _segment_headers(spans)
    return bytes(file) + _section_headers(spans, section_name_at)


def _string_table(names: list[str]) -> tuple[bytes, dict[str, int]]:
    table, offsets = b"\0", {}
    for name in names:
        offsets[name] = len(table)
        table += name.encode() + b"\0"
    return table, offsets


def _relocations(image: Image, syscalls: list[str]) -> bytes:
    entries = [(at, R_BPF_64_RELATIVE, 0) for at in image.addresses]
    entries += [(at, R_BPF_64_32, 1 + syscalls.index(name)) for at, name in image.syscalls.items()]
    return b"".join(RELOCATION.pack(*entry) for entry in sorted(entries))


def _dynamic_table(spans: dict[str, range]) -> bytes:
    entries = {
        DT_REL: spans[".rel.dyn"].start,
        DT_RELSZ: len(spans[".rel.dyn"]),
        DT_RELENT: RELOCATION.size,
        DT_SYMTAB: spans[".dynsym"].start,
        DT_SYMENT: SYMBOL.size,
        DT_STRTAB: spans[".dynstr"].start,
        DT_STRSZ: len(spans[".dynstr"]),
        DT_NULL: 0,
    }
    return b"".join(DYNAMIC_ENTRY.pack(*entry) for entry in entries.items())


def _file_header(entrypoint: int, section_headers_at: int) -> bytes:
    return FILE_HEADER.pack(
        IDENTITY,
        ET_DYN,
        EM_BPF,
        EV_CURRENT,
        entrypoint,
        FILE_HEADER.size,  # where the segment headers are
        section_headers_at,
        0,  # flags: the sBPF version
        FILE_HEADER.size,
        SEGMENT_HEADER.size,
        SEGMENT_COUNT,
        SECTION_HEADER.size,
        len(SECTION_INDEX),
        SECTION_INDEX[".shstrtab"],
    )


def _segment_headers(spans: dict[str, range]) -> bytes:
    segments = [
        (PT_LOAD, PF_R | PF_X, spans[".text"]),
        (PT_LOAD, PF_R, range(spans[".rodata"].start, spans[".rel.dyn"].stop)),
        (PT_DYNAMIC, PF_R | PF_W, spans[".dynamic"]),
    ]
    return b"".join(
        SEGMENT_HEADER.pack(kind, flags, span.start, span.start, span.start, len(span), len(span), ALIGNMENT)
        for kind, flags, span in segments
    )


def _section_headers(spans: dict[str, range], name_at: dict[str, int]) -> bytes:
    headers = bytes(SECTION_HEADER.size)
    for name, (kind, flags, link, entry_size) in SECTIONS.items():
        span = spans[name]
        address = span.start if flags & SHF_ALLOC else 0
        place = (address, span.start, len(span))
        headers += SECTION_HEADER.pack(
            name_at[name], kind, flags, *place, SECTION_INDEX[link], 0, ALIGNMENT, entry_size
        )
    return headers
