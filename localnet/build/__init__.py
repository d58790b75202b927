"""Builds the on-chain programs from C, with nothing that pip cannot install."""

from pathlib import Path

from localnet.build.compiler import compile_object
from localnet.catalog import BINARIES, PROGRAM_IDS
from localnet.errors import LocalnetError

SOURCES = Path(__file__).parents[1] / "programs"


def build_program(source: Path) -> bytes:
    """Compile and link one translation unit, which may include anything under `SOURCES`."""
    try:
        from localnet.build.linker import link
    except ModuleNotFoundError as error:
        raise LocalnetError("Building the programs needs pyelftools: `pip install pyelftools`.") from error
    return link(compile_object(source, include=SOURCES))


def build_all(folder: Path = BINARIES) -> list[Path]:
    """Write every program into `folder`. Each file appears whole or not at all."""
    folder.mkdir(exist_ok=True)
    built = []
    for name in PROGRAM_IDS:
        partial = folder / f"{name}.partial"
        partial.write_bytes(build_program(SOURCES / name / "program.c"))
        built.append(partial.replace(folder / f"{name}.so"))
    return built
