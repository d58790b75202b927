import json
import random

import pytest

from chain_client.swarm import files
from chain_client.swarm.transport import PeerError

PIECE = 1000


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_SIZE", PIECE)
    for name in ("source", "copy"):
        (tmp_path / name).mkdir()
    for name, size in {"config.json": 10, "merges.txt": 0, "model.safetensors": 20 * PIECE + 1}.items():
        (tmp_path / "source" / name).write_bytes(random.Random(size).randbytes(size))
    return tmp_path / "source", files.describe((tmp_path / "source").iterdir()), tmp_path / "copy"


def source_of(model, served, spoil=lambda data: data, limit=1000):
    async def answer(peer, request):
        if len(served) >= limit:
            raise PeerError("has died")
        served.append((request.file, request.piece))
        return spoil(files.read_piece(model[0], model[1][request.file], request.piece))

    return answer


async def test_three_bad_sources_and_one_good(listen, model):
    good = []
    spoilers = [lambda data: data[::-1] + b"!", lambda data: data[:-1], lambda data: bytes(len(data))]
    sources = [await listen(source_of(model, [], spoil)) for spoil in spoilers] + [
        await listen(source_of(model, good))
    ]
    assert await files.fetch_files((await listen()).peers, [s.key for s in sources], model[1], model[2], 8)
    assert files.describe(model[2].iterdir()) == model[1]
    assert len(good) == 22


async def test_the_work_is_shared_and_outlives_a_source_that_dies(listen, model):
    dying, lasting = [], []
    sources = [await listen(source_of(model, dying, limit=5)), await listen(source_of(model, lasting))]
    assert await files.fetch_files((await listen()).peers, [s.key for s in sources], model[1], model[2], 4)
    assert files.describe(model[2].iterdir()) == model[1]
    assert (len(dying), len(lasting)) == (5, 17)


async def test_a_download_resumes_with_the_good_pieces_it_has(listen, model):
    client, first, second = (await listen()).peers, [], []
    assert not await files.fetch_files(
        client, [(await listen(source_of(model, first, limit=9))).key], *model[1:], 1
    )
    with (model[2] / "model.safetensors").open("r+b") as file:
        file.write(b"damage")
    (model[2] / "left-over.json").touch()
    source, seen, total = await listen(source_of(model, second)), [], sum(file.size for file in model[1])
    assert await files.fetch_files(client, [source.key], *model[1:], 1, lambda *now: seen.append(now))
    assert seen == sorted(seen) and len(seen) == len(second) and seen[-1] == (total, total)
    assert files.describe(model[2].iterdir()) == model[1]
    assert set(first) & set(second) == {(2, 0)}


@pytest.mark.parametrize(
    "change",
    [{"name": "../config.json"}, {"name": "run.py"}, {"name": "Merges.txt"}, {"size": 10**15}, {"size": -1}],
    ids=str,
)
async def test_a_hostile_file_list_is_refused_even_under_its_own_hash(listen, model, change):
    hostile = (model[1][0].model_copy(update=change), *model[1][1:])
    reply = files.encode_list(model[1])

    async def answer(peer, request):
        return reply

    source, client = await listen(answer), (await listen()).peers
    assert await files.fetch_list(client, source.key, files.weights_hash(model[1])) == model[1]
    with pytest.raises(PeerError, match="other weights"):
        await files.fetch_list(client, source.key, bytes(32))
    reply = json.dumps([file.model_dump() for file in hostile]).encode()
    with pytest.raises(PeerError):
        await files.fetch_list(client, source.key, files.weights_hash(hostile))
