"""Places one BPF object file's code and constants, and resolves the references between them.

No stock linker writes the ELF that Solana's loader reads. With one translation unit a program and no
writable globals, little is left to do: every address is its offset in the file, the loader adds its
base to those that we list, and every undefined symbol is a syscall.
"""

import io
import struct

from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import Symbol, SymbolTableSection

from localnet.build.shared_object import TEXT_START, Image, padded, write_shared_object
from localnet.errors import LocalnetError

# clang's relocation types
LOAD_ADDRESS = 1  # R_BPF_64_64: an instruction that loads a 64-bit address
POINTER = 2  # R_BPF_64_ABS64: an address stored among the constants
CALL = 10  # R_BPF_64_32

INSTRUCTION_SIZE = 8
IMMEDIATE = 4  # the operand's offset within an instruction


def link(object_file: bytes) -> bytes:
    elf = ELFFile(io.BytesIO(object_file))
    symbols = elf.get_section_by_name(".symtab")
    assert isinstance(symbols, SymbolTableSection)

    memory = bytearray(TEXT_START)
    starts = _place_sections(elf, ".text", memory)
    rodata_start = len(memory)
    starts |= _place_sections(elf, ".rodata", memory)

    entrypoints = symbols.get_symbol_by_name("entrypoint")
    if not entrypoints:
        raise LocalnetError("The program has no `entrypoint`: include runtime/entrypoint.h.")
    image = Image(memory, rodata_start, entrypoint=_address(entrypoints[0], starts))

    for table in elf.iter_sections():
        if isinstance(table, RelocationSection) and table["sh_info"] in starts:
            for entry in table.iter_relocations():
                at = starts[table["sh_info"]] + entry["r_offset"]
                kind, symbol = entry["r_info_type"], symbols.get_symbol(entry["r_info_sym"])
                if kind == CALL and symbol["st_shndx"] == "SHN_UNDEF":
                    image.syscalls[at] = _syscall_name(symbol)
                else:
                    _relocate(image, at, kind, _address(symbol, starts))
    return write_shared_object(image)


def _place_sections(elf: ELFFile, prefix: str, memory: bytearray) -> dict[int, int]:
    """Append the matching sections to `memory`. Returns where each starts, by section index."""
    starts = {}
    for index, section in enumerate(elf.iter_sections()):
        if section.name.startswith(prefix):
            starts[index] = len(memory)
            memory += padded(section.data())
    return starts


def _address(symbol: Symbol, starts: dict[int, int]) -> int:
    if symbol["st_shndx"] not in starts:
        name = symbol.name or "A static variable"
        raise LocalnetError(f"{name} is neither code nor a constant: a program has no writable globals.")
    return starts[symbol["st_shndx"]] + int(symbol["st_value"])


def _syscall_name(symbol: Symbol) -> str:
    name = str(symbol.name)
    if not name.startswith("sol_") and name != "abort":
        raise LocalnetError(f"{name} is not defined and is not a syscall: a program has no C library.")
    return name


def _relocate(image: Image, at: int, kind: int, target: int) -> None:
    memory = image.memory
    if kind == CALL:
        (addend,) = struct.unpack_from("<i", memory, at + IMMEDIATE)
        struct.pack_into("<i", memory, at + IMMEDIATE, (target - at) // INSTRUCTION_SIZE + addend)
    elif kind == LOAD_ADDRESS:
        (addend,) = struct.unpack_from("<i", memory, at + IMMEDIATE)
        struct.pack_into("<I", memory, at + IMMEDIATE, target + addend)
        image.addresses.append(at)
    elif kind == POINTER:
        (addend,) = struct.unpack_from("<Q", memory, at)
        struct.pack_into("<II", memory, at, 0, target + addend)  # the loader reads the upper half
        image.addresses.append(at)
    else:
        raise LocalnetError(f"Solana's loader has no counterpart to relocation type {kind}.")
