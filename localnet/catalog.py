"""The on-chain programs that this package includes."""

from pathlib import Path

from localnet.errors import LocalnetError

# Psyche's own addresses. Each program refuses to run under any other.
PROGRAM_IDS: dict[str, str] = {
    "coordinator": "4SHugWqSXwKE5fqDchkJcPEqnoZE22VYKtSTVm7axbT7",
    "authorizer": "PsyAUmhpmiUouWsnJdNGFSX8vZ6rWjXjgDPHsgqPGyw",
    "mining_pool": "CQy5JKR2Lrm16pqSY5nkMaMYSazRk2aYx99pJDNGupR7",
    "treasurer": "EnU7DRx5az5YWxaxgqEGbXSYtudcfnjXewyBRRZCjJPw",
}

BINARIES = Path(__file__).parent / "binaries"


def program_path(name: str) -> Path:
    """The compiled sBPF program, ready for LiteSVM or `solana-test-validator --bpf-program`."""
    if name not in PROGRAM_IDS:
        raise LocalnetError(f"There is no program named {name!r}: choose from {', '.join(PROGRAM_IDS)}.")
    path = BINARIES / f"{name}.so"
    if not path.is_file():
        raise LocalnetError(
            f"The {name} program is not built: run `pip install .` in chain-client's checkout."
        )
    return path
