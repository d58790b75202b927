"""A model's files as hashed pieces, so that they can come from many peers and each piece be checked alone."""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from chain_client.concurrency import background
from chain_client.swarm.messages import GetFileList, GetPiece
from chain_client.swarm.peers import Peers
from chain_client.swarm.transport import PeerError

PIECE_SIZE = 4 << 20
MAX_LIST_SIZE = 16 << 20  # of the list of hashes: enough for 1 TB of weights
_MAX_FAILURES = 3  # in a row, after which a source is no longer asked
_SAFE_NAME = re.compile(r"\w[\w.-]{0,99}\.(safetensors|json|txt|model|jinja)", re.ASCII)


class ModelFile(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    name: str
    size: Annotated[int, Field(ge=0)]
    pieces: tuple[Annotated[str, Field(pattern="^[0-9a-f]{64}$")], ...]  # SHA-256

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not _SAFE_NAME.fullmatch(self.name) or len(self.pieces) != -(-self.size // PIECE_SIZE):
            raise ValueError("not a model's file")
        return self


FileList = tuple[ModelFile, ...]
_FILE_LIST = TypeAdapter(FileList)


def describe(files: Iterable[Path]) -> FileList:
    """Reads every byte, so call it in a thread."""
    described = []
    for path in sorted(files):
        with path.open("rb") as file:
            pieces = tuple(sha256(piece).hexdigest() for piece in iter(lambda: file.read(PIECE_SIZE), b""))
            described.append(ModelFile.model_construct(name=path.name, size=file.tell(), pieces=pieces))
    return tuple(described)


def encode_list(files: FileList) -> bytes:
    return _FILE_LIST.dump_json(files)


def weights_hash(files: FileList) -> bytes:
    return sha256("".join(f"{f.name} {f.size} {' '.join(f.pieces)}\n" for f in files).encode()).digest()


def read_piece(folder: Path, file: ModelFile, piece: int) -> bytes:
    with (folder / file.name).open("rb") as opened:
        return os.pread(opened.fileno(), PIECE_SIZE, piece * PIECE_SIZE)


async def fetch_list(peers: Peers, source: bytes, wanted: bytes) -> FileList:
    reply = await peers.ask(source, GetFileList(wanted), MAX_LIST_SIZE)
    try:
        files = _FILE_LIST.validate_json(reply)
    except ValidationError as error:
        raise PeerError("sent a malformed file list") from error
    if weights_hash(files) != wanted or len({file.name.lower() for file in files}) != len(files):
        raise PeerError("sent the file list of other weights")
    return files


async def fetch_files(
    peers: Peers,
    sources: Sequence[bytes],
    files: FileList,
    folder: Path,
    concurrency: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> bool:
    """Fill `folder`, keeping the good pieces that it has. False if every source failed first."""
    wanted = weights_hash(files)
    missing = deque(await asyncio.to_thread(_missing_pieces, folder, files))
    in_turn, failures = deque(sources), dict.fromkeys(sources, 0)
    total = sum(file.size for file in files)
    done = total - sum(min(PIECE_SIZE, files[number].size - piece * PIECE_SIZE) for number, piece in missing)

    async def fetch_pieces() -> None:
        nonlocal done
        while missing and in_turn:
            in_turn.rotate()
            source, (number, piece) = in_turn[0], missing.popleft()
            try:
                data = await peers.ask(source, GetPiece(wanted, number, piece), PIECE_SIZE)
                await asyncio.to_thread(_write_piece, folder, files[number], piece, data)
                failures[source], done = 0, done + len(data)
                progress(done, total)
            except PeerError:
                missing.append((number, piece))
                failures[source] += 1
                if failures[source] >= _MAX_FAILURES and source in in_turn:
                    in_turn.remove(source)

    async with background() as tasks:
        await asyncio.wait([tasks.start(fetch_pieces()) for _ in range(concurrency)])
    return not missing


def _missing_pieces(folder: Path, files: FileList) -> list[tuple[int, int]]:
    for stray in {*folder.iterdir()} - {folder / file.name for file in files}:
        stray.unlink()
    missing = []
    for number, file in enumerate(files):
        with (folder / file.name).open("ab") as opened:
            had = opened.tell()
            opened.truncate(file.size)
        for piece, digest in enumerate(file.pieces):
            if piece * PIECE_SIZE >= had or sha256(read_piece(folder, file, piece)).hexdigest() != digest:
                missing.append((number, piece))
    return missing


def _write_piece(folder: Path, file: ModelFile, piece: int, data: bytes) -> None:
    if sha256(data).hexdigest() != file.pieces[piece]:
        raise PeerError("sent a damaged piece")
    with (folder / file.name).open("r+b") as opened:
        opened.seek(piece * PIECE_SIZE)
        opened.write(data)
