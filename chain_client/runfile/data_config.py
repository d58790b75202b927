"""Reading a data.toml, which says what a data server serves."""

from dataclasses import dataclass
from pathlib import Path

from chain_client.idl.document import defined, read
from chain_client.protocol.model import TokenSize
from chain_client.runfile.findings import Finding, RunFileError
from chain_client.runfile.reader import read_toml
from chain_client.runfile.schema import SchemaChecker

_FIELDS = [
    {"name": "dir", "type": "string"},
    {"name": "token_size", "type": defined("TokenSize")},
    {"name": "seq_len", "type": "u32"},
    {"name": "shuffle_seed", "type": {"array": ["u8", 32]}},
]


@dataclass(frozen=True)
class DataConfig:
    folder: Path
    token_size: TokenSize
    seq_len: int
    shuffle_seed: bytes


def read_data_config(path: Path) -> DataConfig:
    """Raises a `RunFileError` that lists every error."""
    content, checker = read_toml(path), SchemaChecker(read("coordinator"))
    if content.keys() & {"config", "model"}:
        raise RunFileError(path, [Finding("", "this configures a run, not its data; use a data.toml")])
    plain = checker.table(_FIELDS, content, "")
    if "\0" in (plain["dir"] or ""):
        checker.errors.append(Finding("dir", "has a zero byte, which no path can; remove it"))
    if checker.errors:
        raise RunFileError(path, checker.errors)
    folder, size = path.parent / plain["dir"].strip(), TokenSize[plain["token_size"]]
    return DataConfig(folder, size, plain["seq_len"], bytes(plain["shuffle_seed"]))
