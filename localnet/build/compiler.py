"""C to a BPF object file, through the clang inside the `ziglang` package."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from localnet.errors import LocalnetError

FLAGS = (
    "--target=bpfel",
    "-mcpu=v2",  # v3 has 32-bit jumps, which Solana's VM lacks
    "-fno-pic",  # position-independent code needs a relocation that Solana's loader lacks
    "-mllvm",
    "-bpf-stack-size=4096",  # Solana's frame; a function that needs more fails to compile
    "-std=c23",
    "-O2",
    "-ffreestanding",
    "-nostdinc",
    "-fno-strict-aliasing",  # structs are laid over the accounts' bytes
    "-Wall",
    "-Wextra",
    "-Wconversion",
    "-Wshadow",
    "-Werror",
)


def compile_object(source: Path, include: Path) -> bytes:
    if importlib.util.find_spec("ziglang") is None:
        raise LocalnetError("Building the programs needs a C compiler: `pip install ziglang==0.15.2`.")
    clang = [sys.executable, "-m", "ziglang", "clang"]
    result = subprocess.run(
        [*clang, *FLAGS, "-I", str(include), "-c", str(source), "-o", "-"], capture_output=True, check=False
    )
    if result.returncode != 0:
        raise LocalnetError(f"{source} does not compile:\n{result.stderr.decode(errors='replace')}")
    return result.stdout
